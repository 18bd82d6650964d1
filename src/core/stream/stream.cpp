#include "core/stream/stream.hpp"

#include <algorithm>
#include <chrono>

#include "core/backend/platform.hpp"
#include "core/plan/checks.hpp"

namespace devbuf {

void stream::submit(request& work, cancel_token& stop) {
  if (captured_now()) [[unlikely]] {
    if (work.touches_pageable()) {
      refuse_capture("pageable memory cannot be used", "use Buffer.pin or a pinned Buffer");
    }
    if (work.touches_file())
      refuse_capture("a file cannot be used", "read it into a pinned Buffer first");
    jobs_.wait_for_earlier(stop);
    return run(work, stop, manner::captured);
  }
  // The caller's later work will be on a stream that ours has no order with, so finish first.
  if (means_other_context()) [[unlikely]]
    return complete(work, stop);
  // Work that has reached a cpu queue is over on return, so there this thread does the waiting.
  if (!work.producers.empty() || interrupted_calls.load(std::memory_order_relaxed) != 0)
    order_after_producers(work, home.ordinal == cpu_ordinal ? &stop : nullptr);
  // Another library could overtake a job, so only a private stream leaves work to one.
  const bool needs_job = !jobs_.empty() || work.touches_file();
  const bool only_files = work.touches_file() && !work.reaches_gpu_memory;
  if (work.touches_pageable() || only_files ||
      (needs_job && (is_external() || !can_check_unmoved(work)))) {
    const deferred_error::count known = error_.acknowledged();
    const queue_ticket mine(jobs_, stop);
    // A call that writes pageable memory or a file before it returns is a wait on the stream.
    if (work.writes_pageable || work.writes_file) error_.raise_since(known);
    run(work, stop);
  } else if (!needs_job) [[likely]] {
    run(work, stop);
  } else {
    enqueue({.work = &work, .detached = true});
  }
}

[[gnu::noinline]] bool stream::order_direct_call(const operand& dst, const operand* src) {
  if (captured_now() || means_other_context()) return false;
  if (dst.producer) order_after(*dst.producer, dst.array->ordinal, nullptr);
  if (src && src->producer &&
      (src->producer != dst.producer || src->array->ordinal != dst.array->ordinal)) {
    order_after(*src->producer, src->array->ordinal, nullptr);
  }
  return true;
}

bool stream::try_prepared(prepared_plan& work, std::span<const stream_handle> producers,
                          bool completing, cancel_token& stop) {
  if (!can_skip_ordering() || means_other_context()) [[unlikely]]
    return false;
  if (completing) refuse_wait_in_capture();
  const bool captured = !completing && captured_now();
  for (const stream_handle each : producers) {
    if (!captured) order_after(each, home.ordinal, completing ? &stop : nullptr);
  }
  const position before = holds_.end();
  try {
    run_prepared(work, stop, captured);
    if (completing) wait_for_holds(stop);
  } catch (...) {
    if (!completing) throw;
    producer_streams theirs;
    for (const stream_handle each : producers) theirs.push_back({each, home.ordinal});
    settle_interrupted(before, theirs);
    throw;
  }
  return true;
}

void stream::wait_for_holds(cancel_token& stop) {
  const position upto = holds_.end();
  if (const intrusive_ptr<event> point = fence_for(upto, stop)) wait_for(*point, upto, stop);
}

void stream::complete(request& work, cancel_token& stop) {
  refuse_wait_in_capture();
  const producer_streams producers = order_after_producers(work, &stop);
  jobs_.wait_for_earlier(stop);
  const position before = holds_.end();
  try {
    run(work, stop);
    if (holds_.end() != before) wait_for_holds(stop);
  } catch (...) {
    settle_interrupted(before, producers);
    throw;
  }
}

// A call without a stream that raises can leave work queued, which its caller has no way to wait
// for. Waits for that work, but briefly, since Ctrl-C must end a wait for a stalled GPU. If it is
// still pending, the operands' streams are put behind it, as later calls on those bytes will be.
void stream::settle_interrupted(position before, const producer_streams& producers) noexcept {
  constexpr std::chrono::milliseconds patience(250);
  const position upto = holds_.end();
  if (upto == before) return;
  try {
    const intrusive_ptr<event> point = fence_for(upto, never_cancel);
    const auto deadline = std::chrono::steady_clock::now() + patience;
    wait_until(never_cancel, [&] {
      return !point || poll(*point, upto) || std::chrono::steady_clock::now() > deadline;
    });
    if (!point || holds_.retired() >= upto) return;
    for (position known = interrupted_upto_;
         known < upto && !interrupted_upto_.compare_exchange_weak(known, upto);) {
    }
    ++interrupted_calls;
    for (const auto& [handle, ordinal] : producers) {
      const intrusive_ptr<stream> theirs = back_ends.gpus().stream_for(handle, &device_at(ordinal));
      if (!theirs->backend().capturing()) theirs->backend().wait_event(*point);
    }
  } catch (const std::exception&) {
    backend().synchronize();
  }
}

void stream::order_after_interrupted(request& work, cancel_token* on_host) {
  std::size_t seen = interrupted_calls;
  small_vector<extent, 16> spans;
  work.for_each_region([&](const region& part) { spans.push_back(part.span); });
  const extent_set bytes(spans);
  bool any_left = false;
  for (const auto& each : busy_streams::snapshot()) {
    stream& legacy = each->home.default_stream();
    if (each.get() != &legacy) continue;
    legacy.collect();
    if (legacy.holds_.retired() >= legacy.interrupted_upto_) continue;
    any_left = true;
    if (legacy.holds_.last_touching(bytes) != 0)
      order_after(legacy_handle, legacy.home.ordinal, on_host);
  }
  if (!any_left) interrupted_calls.compare_exchange_strong(seen, 0);
}

stream::receipt stream::submit_async(request& work, intrusive_ptr<completion_handler> handler) {
  refuse_wait_in_capture();
  jobs_.refuse_reentry();
  order_after_producers(work, nullptr);
  if (!jobs_.empty() || error_.pending() || work.touches_file() ||
      !backend().executor.runs_promptly(*this, work)) {
    intrusive_ptr<job> queued = enqueue({.work = &work});
    try {
      queued->notify(std::move(handler));
    } catch (...) {
      queued->cancel();
      throw;
    }
    return {.queued = std::move(queued)};
  }
  run(work, never_cancel);
  if (home.ordinal == cpu_ordinal) return {.over = true};
  const position upto = holds_.end();
  backend().add_callback(std::move(handler));
  return {.upto = upto};
}

stream::receipt stream::notify_when_done(intrusive_ptr<completion_handler> handler) {
  const position upto = holds_.end();
  if (over_now()) return {.over = true};
  if (jobs_.empty() && !error_.pending()) {
    backend().add_callback(std::move(handler));
    return {.upto = upto};
  }
  jobs_.refuse_reentry();
  intrusive_ptr<job> marker = enqueue({});
  marker->notify(std::move(handler));
  return {.upto = upto, .queued = std::move(marker)};
}

void stream::retire_completed(const receipt& issued, const std::exception_ptr& problem) noexcept {
  just_signalled_ = true;
  if (!problem || is_fatal(problem)) holds_.retire(issued.upto);
}

stream::producer_streams stream::order_after_producers(request& work, cancel_token* on_host) {
  if (means_other_context()) follow(*home.record_in_other_context(backend().handle()), on_host);
  if (interrupted_calls != 0) [[unlikely]]
    order_after_interrupted(work, on_host);
  producer_streams seen;
  for (const producer& each : work.producers) {
    const int ordinal = work.regions(each.side)[each.index].at.ordinal;
    const auto same = [&](const auto& known) {
      return known.first == each.handle && (known.second == ordinal || !is_default(each.handle));
    };
    if (std::ranges::any_of(seen, same)) continue;
    seen.push_back({each.handle, ordinal});
    order_after(each.handle, ordinal, on_host);
  }
  return seen;
}

// Puts this stream behind the work now on `producer`. With `on_host`, the calling thread waits
// instead.
void stream::order_after(stream_handle producer, int ordinal, cancel_token* on_host) {
  if (is_default(producer)) {
    device& where = ordinal == home.ordinal ? home : device_at(ordinal);
    if (where.other_context_is_current()) follow(*where.record_in_other_context(producer), on_host);
  }
  if (ordinal == home.ordinal) {
    if (std::max(producer, legacy_handle) == backend().handle()) return;
    if (!on_host && backend().try_wait_stream(producer)) return;
  }
  const intrusive_ptr<stream> other = back_ends.gpus().stream_for(producer, &device_at(ordinal));
  if (other->backend().capturing()) {
    refuse_capture("an operand's current stream is capturing, so it cannot be waited for",
                   "pass that stream as stream=");
  }
  follow(*other->backend().record_event(false), on_host);
}

void stream::follow(event& point, cancel_token* on_host) {
  if (on_host && observation::current() && !point.done()) observation::add_reason(reason::producer);
  if (on_host) return point.synchronize(*on_host);
  // A cpu queue could wait only by blocking the caller, so a job waits in its place.
  if (home.ordinal == cpu_ordinal) return wait(point, never_cancel);
  backend().wait_event(point);
}

void stream::refuse_wait_in_capture() {
  if (captured_now()) refuse_capture("the stream cannot be waited for", "end the capture first");
}

bool stream::done() {
  // A program that has just awaited the stream expects it to be done. But the driver counts our
  // callback as work until it has returned, a moment after its signal. So allow it that moment.
  constexpr std::chrono::milliseconds grace(2);
  if (!just_signalled_.exchange(false) || !holds_.empty()) return over_now();
  const auto deadline = std::chrono::steady_clock::now() + grace;
  while (!over_now()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

bool stream::over_now() {
  refuse_wait_in_capture();
  const deferred_error::count known = error_.acknowledged();
  if (!jobs_.empty_under_lock()) return false;
  error_.raise_since(known);
  return retire_if(holds_.end(), [&] { return backend().query(); });
}

void stream::synchronize(cancel_token& stop) {
  refuse_wait_in_capture();
  const deferred_error::count known = error_.acknowledged();
  jobs_.wait_for_earlier(stop);
  drain(stop);
  error_.raise_since(known);
}

dependency stream::record(bool timing, cancel_token& stop) {
  if (captured_now()) refuse_capture("an event cannot be recorded", "end the capture first");
  jobs_.refuse_reentry();
  if (timing) jobs_.wait_for_earlier(stop);
  const position upto = holds_.end();
  const auto self = intrusive_ptr<tracked_queue>::retain(this);
  // Only a job can carry a failure. Look at the jobs first, as one may fail and leave meanwhile.
  if ((!timing && !jobs_.empty()) || error_.pending()) return {self, enqueue({}), upto};
  return {self, backend().record_event(timing), upto};
}

void stream::wait(event& point, cancel_token& stop) {
  if (captured_now()) refuse_capture("a stream cannot wait for an event", "wait before it begins");
  const bool by_device = point.on_device() && home.ordinal != cpu_ordinal;
  if (!by_device && point.done()) return;
  if (!is_external() && (!by_device || !jobs_.empty())) {
    enqueue({.after = &point, .detached = true});
  } else if (by_device) {
    jobs_.wait_for_earlier(stop);
    // A fence goes first, so that waiting for the earlier holds does not mean waiting for `point`.
    if (!is_external() && !holds_.empty()) record_fence();
    backend().wait_event(point);
  } else {
    point.synchronize(stop);
  }
}

void stream::prefetch(extent bytes, int ordinal, intrusive_ptr<memory_owner> memory,
                      cancel_token& stop) {
  if (captured_now()) refuse_capture("memory cannot be prefetched", "prefetch before the capture");
  jobs_.wait_for_earlier(stop);
  backend().prefetch(bytes, ordinal);
  hold(std::move(memory));
}

void stream::hold_until_now(intrusive_ptr<memory_owner> memory, cancel_token& stop) {
  jobs_.wait_for_earlier(stop);
  if (home.ordinal != cpu_ordinal) hold(std::move(memory), captured_now());
}

stream_handle stream::give_out(cancel_token* stop) {
  if (!is_external() && home.ordinal != cpu_ordinal) {
    backend().publish(*this);
    make_external();
  }
  if (stop) jobs_.wait_for_earlier(*stop);
  return backend().handle();
}

small_vector<stream_handle, 2> stream::streams_to_record(bool queued, bool in_jobs) {
  small_vector<stream_handle, 2> handles;
  if (home.ordinal == cpu_ordinal || captured_now()) return handles;
  if (queued && backend().never_destroy()) {
    handles.push_back(backend().handle());
    queued = false;
  }
  if (!queued && !in_jobs) return handles;
  device_queue& stand_in = side_.get(home)->queue().backend();
  if (queued) stand_in.wait_event(*backend().record_event(false));
  handles.push_back(stand_in.handle());
  return handles;
}

bool stream::idle() const noexcept { return tracked_queue::idle() && jobs_.empty(); }

void stream::last_touching(const extent_set& bytes, dependencies& found, cancel_token& stop) {
  if (auto last = jobs_.last_touching(bytes)) {
    found.push_back({intrusive_ptr<tracked_queue>::retain(this), std::move(last), 0});
  }
  tracked_queue::last_touching(bytes, found, stop);
}

}  // namespace devbuf
