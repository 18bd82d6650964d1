#include "core/base/waiting.hpp"

#include <algorithm>
#include <thread>

#include "core/base/process.hpp"

namespace devbuf {

using namespace std::chrono_literals;

void backoff::pause() {
  // The shortest sleep takes about 60 us, which would show in any wait under a millisecond.
  constexpr auto spin = 20us;
  constexpr auto stay_awake = 1ms;
  constexpr std::chrono::nanoseconds longest_sleep = 1ms;
  constexpr int overshoot = 256;  // a sleep adds at most 1/overshoot to the wait

  stop_.poll();
  const auto now = std::chrono::steady_clock::now();
  if (since_ == decltype(since_)()) since_ = now;
  const std::chrono::nanoseconds waited = now - since_;
  if (waited < spin) {
    relax_cpu();
  } else if (waited < stay_awake) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::min(waited / overshoot, longest_sleep));
  }
}

}  // namespace devbuf
