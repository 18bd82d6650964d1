#include "core/stream/hold_queue.hpp"

#include <ranges>

#include "core/base/error.hpp"

namespace devbuf {

void hold_queue::add_fence(intrusive_ptr<event> after, position upto) {
  const std::scoped_lock guard(lock_);
  if (upto <= (fences_.empty() ? holds_.first() : fences_[fences_.end() - 1].upto)) return;
  fences_.reserve_more(1);
  fences_.push({std::move(after), upto});
}

intrusive_ptr<event> hold_queue::covering(position upto) {
  const std::scoped_lock guard(lock_);
  if (upto <= holds_.first()) return {};
  const auto numbers = std::views::iota(fences_.first(), fences_.end());
  const auto found =
      std::ranges::partition_point(numbers, [&](position at) { return fences_[at].upto < upto; });
  return found == numbers.end() ? intrusive_ptr<event>() : fences_[*found].after;
}

position hold_queue::last_touching(const extent_set& bytes) {
  if (empty()) return 0;
  const std::scoped_lock guard(lock_);
  return index_.last_touching(bytes, holds_.first(), holds_.end(), [&](position at, auto test) {
    return holds_[at].any([&](const memory_owner*, extent held) { return test(held); });
  });
}

bool hold_queue::empty_under_lock() noexcept {
  const std::scoped_lock guard(lock_);
  return holds_.empty();
}

bool hold_queue::has_fences() {
  const std::scoped_lock guard(lock_);
  return !fences_.empty();
}

void hold_queue::retire(position upto) noexcept {
  if (upto <= retired_) return;
  const std::scoped_lock guard(lock_);
  while (holds_.first() < upto) holds_.pop();
  while (!fences_.empty() && fences_[fences_.first()].upto <= upto) fences_.pop();
  holds_.shrink();
  if (holds_.empty()) index_.clear();
  retired_.store(holds_.first(), std::memory_order_release);
}

void hold_queue::collect() noexcept {
  // A query costs as much as a small copy, so try the newest fence and then bisect.
  std::unique_lock guard(lock_);
  auto pending = fences_.end();
  for (bool newest = true; fences_.first() < pending; newest = false) {
    const auto at = newest ? pending - 1 : fences_.first() + (pending - fences_.first()) / 2;
    const fence probe = fences_[at];
    guard.unlock();
    try {
      if (probe.after->done()) {
        retire(probe.upto);
      } else {
        pending = at;
      }
    } catch (const error& problem) {
      if (problem.status().fatal) retire(end());
      return;
    } catch (const std::bad_alloc&) {
      return;
    }
    guard.lock();
  }
}

}  // namespace devbuf
