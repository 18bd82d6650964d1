#include "core/stream/tracked_queue.hpp"

#include "core/base/tuning.hpp"
#include "core/plan/planner.hpp"
#include "core/stream/file_transfer.hpp"
#include "core/stream/platform.hpp"
#include "core/stream/pooled_stream.hpp"

namespace devbuf {
namespace {

// Gives the planner device memory, or for the cpu pageable memory.
class allocated_temporaries final : public temporary_source {
 public:
  explicit allocated_temporaries(cancel_token& stop) noexcept : stop_(stop) {}

  region take(std::size_t size, int ordinal) override {
    const memory_kind kind = ordinal == cpu_ordinal ? memory_kind::pageable : memory_kind::device;
    auto [start, keep] = device_at(ordinal).allocate(kind, size, stop_);
    return {{start, start + size}, std::move(keep), 0, {static_cast<std::int16_t>(ordinal), kind}};
  }

 private:
  cancel_token& stop_;
};

void check_capturable(const plan& work) {
  if (!work.elsewhere.empty() || !work.crossings.empty()) {
    refuse_capture("memory of another GPU cannot be used", "capture on that GPU's stream");
  }
}

std::size_t bytes_into_gpu(const plan& work) noexcept {
  std::size_t bytes = 0;
  for (const file_piece& each : work.files) bytes += on_gpu(each.dst_at.kind) ? each.size : 0;
  return bytes;
}

}  // namespace

small_vector<intrusive_ptr<tracked_queue>, 16> tracked_queue::busy() {
  small_vector<intrusive_ptr<tracked_queue>, 16> queues;
  // No other class derives from pending_work.
  for (intrusive_ptr<pending_work>& each : busy_streams::snapshot()) {
    queues.push_back(
        intrusive_ptr<tracked_queue>::adopt(static_cast<tracked_queue*>(each.detach())));
  }
  return queues;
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
      source([](intrusive_ptr<ref_counted>&& keep, extent) { keep.detach(); });
    }
    throw;
  }
  after_holds(seen, fenced);
}

// The rare half of add_holds().
[[gnu::noinline]] void tracked_queue::collect_and_fence(position seen, bool fenced) {
  if (!enlisted()) busy_streams::enlist(*this);
  const bool due = seen >= next_collection_.load(std::memory_order_relaxed);
  if (due) {
    next_collection_.store(seen + tuning.holds_per_collection, std::memory_order_relaxed);
    holds_.collect();
  }
  if (!fenced && (due || is_external())) record_fence();
}

// Pageable regions and files need no hold, since the call has finished with them.
void tracked_queue::hold_operands(request& work, bool movable) {
  const std::size_t count = work.dsts.size() + work.srcs.size();
  // If there is no memory for the batch_hold, the regions are held one by one.
  auto batch = intrusive_ptr<batch_hold>::adopt(
      movable && count >= tuning.batch_hold_min ? new (std::nothrow) batch_hold : nullptr);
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
  add_holds((batch ? 1 : count) + work.temporaries.size(), [&](auto add) {
    if (batch) add(std::move(batch), hold::of_batch);
    work.for_each_region([&](region& part) {
      if (gpu_can_reach(part.at.kind)) add(std::move(part.keep), part.span);
    });
  });
}

bool tracked_queue::execute_with_files(const request& work, plan& pieces, const execution& how,
                                       manner way, device_queue* follower) {
  check_file_sizes(work, pieces);
  file_context with{work, *backend_, *this, how, way == manner::for_job, follower, {}};
  bool queued = false;
  try {
    if (pieces.first) transfer_files(with, *pieces.first);
    queued = backend_->execute(*this, pieces, how);
    queued = transfer_files(with, pieces) || queued;
  } catch (...) {
    if (!with.leases.empty()) keep(with.leases);
    throw;
  }
  if (queued && !with.leases.empty()) keep(with.leases);
  return queued;
}

// The driver's batched copy, which fills the bus best, refuses a default stream. So a long transfer
// for one runs on a pooled stream, with events before and after it.
bool tracked_queue::execute_with_files_aside(const request& work, plan& pieces,
                                             const execution& how) {
  const intrusive_ptr<pooled_stream> borrowed = pooled_stream::borrow(home);
  tracked_queue& aside = borrowed->queue();
  aside.backend().wait_event(*backend_->record_event(false));
  std::exception_ptr problem;
  try {
    aside.execute_with_files(work, pieces, how, manner::in_call, backend_.get());
  } catch (...) {
    problem = std::current_exception();
  }
  try {
    backend_->wait_event(*aside.backend().record_event(false));
  } catch (...) {
    // This queue will hold the operands, but is not behind the work.
    aside.backend().synchronize();
    throw;
  }
  keep(borrowed);
  if (problem) std::rethrow_exception(problem);
  return true;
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
    std::vector<intrusive_ptr<ref_counted>> held;
    work.for_each_region([&](region& part) {
      if (part.keep) held.push_back(std::move(part.keep));
    });
    backend_->keep_in_graph(std::move(held));
    backend_->execute(*this, pieces, how);
  } else {
    bool queued = true;
    try {
      if (!work.touches_file()) [[likely]] {
        queued = backend_->execute(*this, pieces, how);
      } else if (home.ordinal != cpu_ordinal && is_default(backend_->handle()) &&
                 bytes_into_gpu(pieces) > tuning.ring_bytes) {
        queued = execute_with_files_aside(work, pieces, how);
      } else {
        queued = execute_with_files(work, pieces, how, way);
      }
    } catch (...) {
      hold_operands(work, way != manner::for_job);
      throw;
    }
    if (queued) hold_operands(work, way != manner::for_job);
  }
}

[[gnu::noinline]] void tracked_queue::hold_direct(const direct_call& call, operand& dst,
                                                  operand* src, position seen,
                                                  intrusive_ptr<event> after) {
  const auto holds = [&](auto add) {
    add(std::move(dst.keep), {call.dst, call.dst + call.size});
    if (src) add(std::move(src->keep), {call.src, call.src + call.size});
  };
  add_holds(2, holds, seen, std::move(after));
}

void tracked_queue::run_prepared(prepared_plan& work, cancel_token& stop, bool captured) {
  const execution how{stop, observation::current(), captured};
  if (how.seen) [[unlikely]]
    how.seen->runs_on(home.ordinal).add(work.summary);
  const auto queue = [&] {
    if (work.recording) backend_->replay(*work.recording, how);
    for (const plan& each : work.plans) backend_->execute(*this, each, how);
  };
  intrusive_ptr<ref_counted> held = intrusive_ptr<prepared_plan>::retain(&work);
  if (captured) [[unlikely]] {
    keep(std::move(held), true);
    return queue();
  }
  const auto hold = [&] { add_holds(1, [&](auto add) { add(std::move(held), hold::of_batch); }); };
  try {
    queue();
  } catch (...) {
    hold();
    throw;
  }
  hold();
}

void tracked_queue::keep(std::span<intrusive_ptr<ref_counted>> objects, bool captured) {
  if (captured) return backend_->keep_in_graph({objects.begin(), objects.end()});
  add_holds(objects.size(), [&](auto add) {
    for (intrusive_ptr<ref_counted>& each : objects) add(std::move(each), {});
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
  // A call adds its holds and then reads the flag. Taking the hold queue's lock here means that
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
