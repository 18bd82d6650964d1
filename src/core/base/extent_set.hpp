// A set of address ranges, for asking quickly whether another range meets any of them.
#pragma once

#include <algorithm>
#include <span>

#include "core/base/address.hpp"

namespace devbuf {

// The set borrows the caller's list, and sorts and merges it in place for binary searches.
class extent_set {
 public:
  explicit extent_set(std::span<extent> bytes) {
    std::ranges::sort(bytes, {}, &extent::low);
    std::size_t count = 0;
    for (const extent& each : bytes) {
      if (count != 0 && each.low <= bytes[count - 1].high) {
        bytes[count - 1].high = std::max(bytes[count - 1].high, each.high);
      } else if (each.size() != 0) {
        bytes[count++] = each;
      }
    }
    ranges_ = bytes.first(count);
  }

  bool overlaps(extent other) const noexcept {
    const auto next = std::ranges::upper_bound(ranges_, other.low, {}, &extent::high);
    return next != ranges_.end() && next->overlaps(other);
  }

  std::span<const extent> ranges() const noexcept { return ranges_; }

 private:
  std::span<const extent> ranges_;
};

}  // namespace devbuf
