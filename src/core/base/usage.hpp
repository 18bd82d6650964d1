// Counts the bytes that are in use, for Device.stats().
#pragma once

#include <atomic>
#include <cstddef>

#include "core/base/ref_counted.hpp"

namespace devbuf {

struct usage {
  std::size_t in_use = 0;
  std::size_t cached = 0;
  std::size_t peak = 0;  // the most that has been in use
};

// A lock-free count of bytes, which any thread may use.
class usage_meter : immovable {
 public:
  void add(std::size_t bytes) noexcept {
    const std::size_t now = in_use_.fetch_add(bytes, std::memory_order_relaxed) + bytes;
    std::size_t peak = peak_.load(std::memory_order_relaxed);
    while (peak < now && !peak_.compare_exchange_weak(peak, now)) {
    }
  }
  void remove(std::size_t bytes) noexcept { in_use_.fetch_sub(bytes, std::memory_order_relaxed); }

  usage read(std::size_t cached = 0) const noexcept {
    const std::size_t now = in_use_;
    return {now, cached, std::max<std::size_t>(now, peak_)};
  }

  // Reads the usage of a pool of `total` bytes, counting those that are not in use as cached.
  usage read_out_of(std::size_t total) const noexcept {
    usage found = read();
    found.cached = total - std::min(total, found.in_use);
    return found;
  }

 private:
  std::atomic<std::size_t> in_use_{0};
  std::atomic<std::size_t> peak_{0};
};

// Counts some bytes as in use for as long as this object lives.
class metered : immovable {
 public:
  metered(usage_meter& meter, std::size_t bytes) noexcept : meter_(meter), bytes_(bytes) {
    meter_.add(bytes_);
  }
  ~metered() { meter_.remove(bytes_); }

 private:
  usage_meter& meter_;
  const std::size_t bytes_;
};

}  // namespace devbuf
