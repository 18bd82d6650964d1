// The standard headers that most files come to include. tools/lint precompiles them, since parsing
// them is nearly half of what compiling each file by itself costs. No other build reads this file.

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
