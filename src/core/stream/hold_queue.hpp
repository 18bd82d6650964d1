// What a stream's queued work holds, and the events that tell when each hold may go.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>

#include "core/backend/event.hpp"
#include "core/base/process.hpp"
#include "core/base/ring.hpp"
#include "core/plan/plan.hpp"
#include "core/stream/address_index.hpp"

namespace devbuf {

// All the regions of a long batch as one hold, which saves moving them one by one.
struct batch_hold : typed_owner<owner_type::batch> {
  std::array<region_list, 2> sides;
};

// A reference that keeps some memory alive until the work that uses it is over.
struct hold {
  intrusive_ptr<memory_owner> owner;
  extent bytes;  // that the work touches; empty for a batch_hold, or if it touches none

  // Calls `test(owner or null, bytes)` for each thing held, until it returns true.
  template <class Test>
  bool any(Test test) const {
    const batch_hold* const batch = owner && bytes.high == 0 ? owner->as<batch_hold>() : nullptr;
    if (!batch) return test(owner.get(), bytes);
    return std::ranges::any_of(batch->sides, [&](const region_list& side) {
      return std::ranges::any_of(
          side, [&](const region& part) { return test(part.owner.get(), part.span); });
    });
  }
};

// One stream's holds, oldest first, and its fences. A *fence* is an event together with a position:
// once the event is done, the holds before that position can be *retired*, which drops them.
//
// Any thread may call. `lock_` guards the lists and the index, and is never held across a driver
// call.
class hold_queue : immovable {
 public:
  position end() const noexcept { return end_; }
  position retired() const noexcept { return retired_; }
  bool empty() const noexcept { return retired_ >= end_; }
  bool empty_under_lock() noexcept;

  // Adds at most `count` holds for work that is already queued. `source` is called once with a
  // function `add(owner, bytes)`, which it calls for each. To get a fence too, read end() into
  // `seen`, then record the event `after`. Returns whether that became a fence for the new end.
  template <class Source>
  [[gnu::always_inline]] bool add(std::size_t count, Source source, intrusive_ptr<event> after,
                                  position seen) {
    const std::scoped_lock guard(lock_);
    holds_.reserve_more(count);
    // If another thread has added holds meanwhile, their work may be behind the event.
    const bool covers = after && seen == holds_.end();
    if (covers) fences_.reserve_more(1);
    source([this](intrusive_ptr<memory_owner>&& owner, extent bytes) {
      // A prepared batch that is run again replaces its previous hold, so that a search looks
      // through its regions once however many runs are pending.
      if (bytes.high == 0 && owner && owner->type() == owner_type::batch && !holds_.empty()) {
        if (hold& last = holds_[holds_.end() - 1]; last.owner.get() == owner.get()) last = {};
      }
      holds_.push({std::move(owner), bytes});
    });
    if (covers && holds_.end() != seen) fences_.push({std::move(after), holds_.end()});
    end_.store(holds_.end(), std::memory_order_release);
    return covers;
  }

  // add() for a direct call on a private queue, which saves 7% of a small fill's instructions.
  // `src` may be null. Returns false, having done nothing, if the list would have to grow.
  [[gnu::always_inline]] bool try_add(const direct_call& call, intrusive_ptr<memory_owner>& dst,
                                      intrusive_ptr<memory_owner>* src) noexcept {
    const std::scoped_lock guard(lock_);
    if (!holds_.has_room(2)) [[unlikely]]
      return false;
    holds_.push({std::move(dst), {call.dst, call.dst + call.size}});
    if (src) holds_.push({std::move(*src), {call.src, call.src + call.size}});
    end_.store(holds_.end(), std::memory_order_release);
    return true;
  }

  // `after` must have been recorded once end() had reached `upto`.
  void add_fence(intrusive_ptr<event> after, position upto);

  // The event of the earliest fence at or after the position. Null if there is none, or if those
  // holds have been retired.
  intrusive_ptr<event> covering(position upto);
  bool has_fences();

  void retire(position upto) noexcept;

  // Queries the fences, and retires what is over. After a fatal error, that is everything.
  void collect() noexcept;

  // The position after the newest hold on any of the bytes, or else 0.
  position last_touching(const extent_set& bytes);

  // Calls `test(object or null, bytes)` under the lock for all that is held, newest first, until it
  // returns true. Gives the position after that hold, or else 0.
  template <class Test>
  position find_last(Test test) {
    const std::scoped_lock guard(lock_);
    for (position at = holds_.end(); at > holds_.first(); --at) {
      if (holds_[at - 1].any(test)) return at;
    }
    return 0;
  }

 private:
  struct fence {
    intrusive_ptr<event> after;
    position upto = 0;
  };

  spin_lock lock_;
  ring<hold> holds_;
  ring<fence> fences_;
  address_index index_;
  std::atomic<position> end_{0};
  std::atomic<position> retired_{0};
};

}  // namespace devbuf
