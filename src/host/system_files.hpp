// Reads the small text files under /proc and /sys.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace devbuf::host {

// The file's lines, or none if it cannot be read.
std::vector<std::string> lines_in(const std::string& path);

// The value of the first "name: value" line.
std::optional<std::string> field_in(const std::string& path, std::string_view name);

}  // namespace devbuf::host
