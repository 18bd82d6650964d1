#include "core/stream/tracked_queue.hpp"

#include "core/backend/platform.hpp"
#include "core/base/tuning.hpp"
#include "core/files/file_transfer.hpp"
#include "core/plan/planner.hpp"

namespace devbuf {
namespace {

class allocated_temporaries final : public temporary_source {
 public:
  explicit allocated_temporaries(cancel_token& stop) noexcept : stop_(stop) {}

  region take(std::size_t size, int ordinal) override {
    return allocate_temporary(size, ordinal, stop_);
  }

 private:
  cancel_token& stop_;
};

void check_capturable(const plan& work) {
  if (!work.elsewhere.empty() || !work.crossings.empty()) {
    refuse_capture("memory of another GPU cannot be used", "capture on that GPU's stream");
  }
}

}  // namespace

void busy_streams::enlist(tracked_queue& busy) noexcept {
  {
    const std::scoped_lock guard(lock_);
    if (busy.enlisted_.exchange(true)) return;
    if (!std::exchange(busy.listed_, true)) {
      busy.retain();
      list_.push_front(busy);
    }
  }
  if (!reaper::wake()) busy.enlisted_ = false;  // so that the stream's next call tries again
}

small_vector<intrusive_ptr<tracked_queue>, 16> busy_streams::snapshot() {
  small_vector<intrusive_ptr<tracked_queue>, 16> streams;
  const std::scoped_lock guard(lock_);
  for (tracked_queue& each : list_) {
    if (!each.idle()) streams.push_back(intrusive_ptr<tracked_queue>::retain(&each));
  }
  return streams;
}

bool busy_streams::all_idle() noexcept {
  const std::scoped_lock guard(lock_);
  for (const tracked_queue& each : list_) {
    if (!each.idle()) return false;
  }
  return true;
}

void busy_streams::collect() noexcept {
  if (empty()) return;
  try {
    for (const auto& each : snapshot()) each->collect();
  } catch (const std::bad_alloc&) {
    return;  // the reaper's next sweep tries again
  }
}

void busy_streams::sweep() noexcept {
  collect();
  const std::scoped_lock guard(lock_);
  list_.remove_if([](tracked_queue& each) {
    // A call adds its holds and then reads `enlisted_`; we clear that and then look for holds. Both
    // take the hold queue's lock in between, so either the call enlists again or we see its holds.
    each.enlisted_ = false;
    if (!each.holds_.empty_under_lock() || !each.idle()) {
      each.enlisted_ = true;
      return false;
    }
    each.listed_ = false;
    each.release();
    return true;
  });
}

void busy_streams::forget() noexcept {
  for (tracked_queue& each : list_) each.enlisted_ = each.listed_ = false;
  list_.clear();
}

// Takes at most `count` holds for work that is already queued. `source(add)` supplies them. `after`
// is null, or else an event behind that work which was recorded once the holds had reached `seen`.
template <class Source>
[[gnu::always_inline]] inline void tracked_queue::add_holds(std::size_t count, Source source,
                                                            position seen,
                                                            intrusive_ptr<event> after) {
  bool fenced = false;
  try {
    if (is_external() && !after) after = backend_->record_event(false);
    fenced = holds_.add(count, source, std::move(after), seen);
  } catch (...) {
    // Nothing tracks the queued work, so wait for it. If that fails too, leak its memory.
    if (!backend_->synchronize()) {
      source([](intrusive_ptr<memory_owner>&& owner, extent) { owner.detach(); });
    }
    throw;
  }
  after_holds(seen, fenced);
}

// The rare half of after_holds().
[[gnu::noinline]] void tracked_queue::collect_and_fence(position seen, bool fenced) {
  if (!enlisted_.load(std::memory_order_relaxed)) busy_streams::enlist(*this);
  const bool due = seen >= next_collection_.load(std::memory_order_relaxed);
  if (due) {
    next_collection_.store(seen + tuning.holds_per_collection, std::memory_order_relaxed);
    holds_.collect();
  }
  if (!fenced && (due || is_external())) record_fence();
}

// Pageable regions and files need no hold, since the call has finished with them.
void tracked_queue::hold_operands(request& work, bool may_take_lists, bool shares) {
  const std::size_t count = work.dsts.size() + work.srcs.size();
  // If there is no memory for the batch_hold, the regions are held one by one.
  auto batch = intrusive_ptr<batch_hold>::adopt(
      may_take_lists && count >= tuning.batch_hold_min ? new (std::nothrow) batch_hold : nullptr);
  if (batch) {
    batch->sides = {std::move(work.dsts), std::move(work.srcs)};
    for (region_list& side : batch->sides) {
      if (!work.touches_pageable() && !work.touches_file()) break;
      for (region& part : side) {
        if (!gpu_can_reach(part.at.kind)) part = {};
      }
    }
    // One position now stands for many regions, so counting positions would collect too rarely.
    next_collection_.store(0, std::memory_order_relaxed);
  }
  const auto take = [shares](auto& owner) { return shares ? owner : std::move(owner); };
  add_holds((batch ? 1 : count) + work.temporaries.size(), [&](auto add) {
    if (batch) add(std::move(batch), extent{});
    work.for_each_region([&](region& part) {
      if (gpu_can_reach(part.at.kind)) add(take(part.owner), part.span);
    });
  });
}

// Runs a plan that has files, and takes holds on the staging that it leased, after an error too.
bool tracked_queue::run_with_files(const request& work, plan& pieces, const execution& how,
                                   manner way) {
  intrusive_ptr<side_stream> side;
  if (suits_side_stream(*backend_, pieces)) side = side_stream::borrow(home);
  tracked_queue& on = side ? side->queue() : *this;
  file_context with{work, on.backend(), on, how, way == manner::for_job};
  const auto take_holds = [&] {
    if (!with.leases.empty()) on.hold(with.leases);
    if (side) hold(side);
  };
  bool queued = true;
  try {
    queued =
        side ? execute_with_files_aside(with, pieces, *backend_) : execute_with_files(with, pieces);
  } catch (...) {
    take_holds();
    throw;
  }
  if (queued) take_holds();
  if (work.writes_file) failed_work::note_rewrite(work);
  return queued;
}

void tracked_queue::run(request& work, cancel_token& stop, manner way) {
  const bool captured = way == manner::captured;
  plan pieces(home.ordinal);
  allocated_temporaries temporaries(stop);
  make_plan(work, pieces, temporaries);
  const execution how{stop, observation::current(), captured, work.warm};
  if (how.seen) [[unlikely]]
    how.seen->runs_on(home.ordinal).add(work);

  if (captured) [[unlikely]] {
    check_capturable(pieces);
    std::vector<intrusive_ptr<memory_owner>> held;
    work.for_each_region([&](region& part) {
      if (part.owner) held.push_back(std::move(part.owner));
    });
    backend_->hold_in_graph(std::move(held));
    backend_->executor.execute(*this, pieces, how);
  } else {
    bool queued = true;
    try {
      queued = work.touches_file() ? run_with_files(work, pieces, how, way)
                                   : backend_->executor.execute(*this, pieces, how);
    } catch (...) {
      // A job keeps its references too, since its memory must outlive the listing of its failure.
      hold_operands(work, way != manner::for_job, way == manner::for_job);
      throw;
    }
    if (queued) hold_operands(work, way != manner::for_job);
  }
}

[[gnu::noinline]] void tracked_queue::hold_direct(const direct_call& call, operand& dst,
                                                  operand* src, position seen,
                                                  intrusive_ptr<event> after) {
  const auto holds = [&](auto add) {
    add(std::move(dst.owner), {call.dst, call.dst + call.size});
    if (src) add(std::move(src->owner), {call.src, call.src + call.size});
  };
  add_holds(2, holds, seen, std::move(after));
}

void tracked_queue::run_prepared(prepared_plan& work, cancel_token& stop, bool captured) {
  const execution how{stop, observation::current(), captured};
  if (how.seen) [[unlikely]]
    how.seen->runs_on(home.ordinal).add(work.summary);
  const auto queue = [&] {
    if (work.recording) backend_->executor.replay(*work.recording, backend_->handle(), how);
    for (const plan& each : work.plans) backend_->executor.execute(*this, each, how);
  };
  intrusive_ptr<memory_owner> held = intrusive_ptr<prepared_plan>::retain(&work);
  if (captured) [[unlikely]] {
    hold(std::move(held), true);
    return queue();
  }
  const auto take_hold = [&] { add_holds(1, [&](auto add) { add(std::move(held), extent{}); }); };
  try {
    queue();
  } catch (...) {
    take_hold();
    throw;
  }
  take_hold();
}

void tracked_queue::hold(std::span<intrusive_ptr<memory_owner>> objects, bool captured) {
  if (captured) return backend_->hold_in_graph({objects.begin(), objects.end()});
  add_holds(objects.size(), [&](auto add) {
    for (intrusive_ptr<memory_owner>& each : objects) add(std::move(each), {});
  });
}

void tracked_queue::record_fence() {
  const position upto = holds_.end();
  try {
    holds_.add_fence(backend_->record_event(false), upto);
  } catch (...) {
    // Nobody may record on an external queue after this call, so its holds would stay for ever.
    if (is_external() && backend_->synchronize()) holds_.retire(upto);
    throw;
  }
}

void tracked_queue::make_external() {
  const std::scoped_lock guard(fencing_);
  external_ = true;
  // A call adds its holds and then reads `external_`. Taking the hold queue's lock here means that
  // either it sees the flag or we see its holds, however the processor orders memory.
  if (!holds_.empty_under_lock()) record_fence();
}

void tracked_queue::collect() noexcept {
  holds_.collect();
  // While an older fence is pending, the driver's queue may be full, and recording would block.
  if (holds_.empty() || is_external() || holds_.has_fences()) return;
  const std::unique_lock guard(fencing_, std::try_to_lock);
  if (!guard || is_external()) return;
  try {
    if (!retire_if(holds_.end(), [&] { return backend_->query(); })) record_fence();
  } catch (const std::exception&) {
    return;  // the next wait reports the error, and the reaper's next sweep tries again
  }
}

intrusive_ptr<event> tracked_queue::fence_for(position upto, cancel_token& stop) {
  for (backoff waiting(stop); holds_.retired() < upto; waiting.pause()) {
    if (intrusive_ptr<event> point = holds_.covering(upto)) return point;
    // On an external queue, the call that took these holds is about to record the fence itself.
    const std::scoped_lock guard(fencing_);
    if (!is_external()) record_fence();
  }
  return {};
}

bool tracked_queue::poll(event& point, position upto) {
  return retire_if(upto, [&] { return point.done(); });
}

void tracked_queue::wait_for(event& point, position upto, cancel_token& stop) {
  wait_until(stop, [&] { return poll(point, upto); });
}

void tracked_queue::drain(cancel_token& stop) {
  retire_if(holds_.end(), [&] {
    backend_->record_event(false)->synchronize(stop);
    return true;
  });
}

void tracked_queue::last_touching(const extent_set& bytes, dependencies& found,
                                  cancel_token& stop) {
  const position upto = holds_.last_touching(bytes);
  if (auto point = fence_for(upto, stop)) {
    found.push_back({intrusive_ptr<tracked_queue>::retain(this), std::move(point), upto});
  }
}

}  // namespace devbuf
