// Finds the newest item of a queue that touches some addresses, without scanning the whole queue.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "core/base/extent_set.hpp"
#include "core/base/tuning.hpp"

namespace devbuf {

// A queue's items are numbered in order. A position stands for all the items before that number.
using position = std::uint64_t;

// Queueing work must stay cheap, and most work is over before anyone searches for it. So the index
// is built by the searches: a long stretch of items is scanned once, and indexed if a second search
// still finds it there. The queue's own lock guards it.
class address_index {
 public:
  // The position after the newest item from `first` to `end` that touches the bytes, or else 0.
  // `any_extent(i, test)` calls `test(extent)` for each range of item i, until that returns true.
  template <class AnyExtent>
  position last_touching(const extent_set& bytes, position first, position end,
                         AnyExtent any_extent) {
    for (indexed_ = std::max(indexed_, first); indexed_ < due_; ++indexed_) {
      any_extent(indexed_, [&](extent range) {
        paint(range, indexed_ + 1);
        return false;
      });
    }
    std::size_t scanned = 0;
    const auto touches = [&](extent range) {
      if (++scanned == tuning.scanned_ranges_max) due_ = end;
      return bytes.overlaps(range);
    };
    for (position at = end; at > indexed_; --at) {
      if (any_extent(at - 1, touches)) return at;
    }
    return look_up(bytes, first);
  }

  // Call this when the queue has become empty.
  void clear() noexcept {
    if (intervals_.empty()) [[likely]]
      return;
    intervals_.clear();
    size_after_purge_ = 0;
  }

 private:
  struct interval {
    address high;
    position after;
  };

  void paint(extent range, position after);
  position look_up(const extent_set& bytes, position first) noexcept;

  // Disjoint ranges by their low address, each with the newest indexed item that touches it.
  std::map<address, interval> intervals_;
  std::size_t size_after_purge_ = 0;
  position indexed_ = 0;  // the items before this are in the index, or have left the queue
  position due_ = 0;      // the items before this are indexed at the next search
};

}  // namespace devbuf
