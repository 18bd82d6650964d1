#include "core/stream/address_index.hpp"

#include <iterator>

namespace devbuf {

// Maps the range to `after`. Running out of memory loses no range, and a repeat is harmless.
void address_index::paint(extent range, position after) {
  if (range.size() == 0) return;
  const auto split_at = [&](address edge) {
    const auto next = intervals_.lower_bound(edge);
    if (next == intervals_.begin() || std::prev(next)->second.high <= edge) return next;
    interval& cut = std::prev(next)->second;
    const auto rest = intervals_.emplace_hint(next, edge, cut);
    cut.high = edge;
    return rest;
  };
  const auto beyond = split_at(range.high);
  auto start = split_at(range.low);
  start = intervals_.insert_or_assign(start, range.low, interval{range.high, after});
  intervals_.erase(std::next(start), beyond);
}

position address_index::look_up(const extent_set& bytes, position first) noexcept {
  // Intervals of items that have left the queue are dropped whenever the index has doubled.
  if (intervals_.size() > 2 * size_after_purge_) {
    std::erase_if(intervals_, [&](const auto& each) { return each.second.after <= first; });
    size_after_purge_ = intervals_.size();
  }
  position newest = 0;
  for (const extent& range : bytes.ranges()) {
    for (auto each = std::make_reverse_iterator(intervals_.lower_bound(range.high));
         each != intervals_.rend() && each->second.high > range.low; ++each) {
      newest = std::max(newest, each->second.after);
    }
  }
  return newest > first ? newest : 0;
}

}  // namespace devbuf
