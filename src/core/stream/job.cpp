#include "core/stream/job.hpp"

#include "core/base/error.hpp"
#include "core/plan/checks.hpp"

namespace devbuf {
namespace {

thread_pool pool_for_job(const request* work) noexcept {
  return work && work->touches_file() ? thread_pool::files : thread_pool::copying;
}

}  // namespace

class job::gate final : public completion_handler {
 public:
  explicit gate(job& blocked) : job_(intrusive_ptr<job>::retain(&blocked)) {}
  void signal(const std::exception_ptr& problem) noexcept override { job_->unblock(problem); }

 private:
  intrusive_ptr<job> job_;
};

job::job(const stream_parts& on, const options& how)
    : queue_(intrusive_ptr<tracked_queue>::retain(&on.queue)),
      jobs_(on.jobs),
      stream_error_(on.error),
      side_(on.side),
      detached_(how.detached) {
  if (!how.work) return;
  if_failed_ = std::make_unique<failed_work>(*how.work);
  work_ = std::make_unique<request>(std::move(*how.work));
  entry_.work = work_.get();
}

job::~job() {
  if (work_ && !if_failed_) failed_work::disown(this, "dropping a transfer");
}

intrusive_ptr<job> job::enqueue(const stream_parts& on, const options& how) {
  if (process_exiting) fail(failure::exiting, "the interpreter is exiting");
  // During exit a file write is waited for below, which would hang inside a signal handler.
  if (per_process<queued_file_writes>().closed) on.jobs.refuse_reentry();
  workers::start(pool_for_job(how.work));
  auto self = intrusive_ptr<job>::adopt(new job(on, how));
  if (how.after) {
    ++self->blockers_;
    how.after->notify(intrusive_ptr<gate>::make(*self));
  }

  // A job must wait for the GPU work before it, which costs a gate. On a private stream no GPU work
  // is added between two jobs, so only the first needs one, unless this job's call added a wait for
  // a producer or for an interrupted call.
  bool needs_gate = on.queue.is_external() || interrupted_calls != 0 ||
                    (self->work_ && !self->work_->producers.empty());
  on.jobs.push(self->entry_, [&](const queue_entry* before) {
    self->retain();  // for the queue
    self->delays_exit_ = self->writes_file() && per_process<queued_file_writes>().try_add();
    if (before) ++self->blockers_;
    needs_gate = needs_gate || !before || !before->background || !before->background->gated_;
  });
  busy_streams::enlist(on.queue);
  if (needs_gate) {
    self->unblock_when_reached();
  } else {
    self->gated_ = true;
    self->unblock(nullptr);
  }
  // The process has already waited for its queued writes and could end at any time, so wait here.
  if (self->writes_file() && !self->delays_exit_) {
    wait_until(never_cancel, [&] {
      const std::scoped_lock guard(self->lock_);
      return self->done_;
    });
    if (process_exiting) fail(failure::exiting, "the interpreter is exiting");
  }
  return self;
}

void job::unblock_when_reached() noexcept {
  const auto self = intrusive_ptr<job>::retain(this);
  device_queue& backend = queue_->backend();
  try {
    if (backend.query()) {
      unblock(nullptr);
    } else {
      backend.add_callback(intrusive_ptr<gate>::make(*this));
    }
    gated_ = true;
  } catch (...) {
    // Later jobs may have relied on this job's gate and skipped their own, so wait here instead.
    if (gated_) backend.synchronize();
    unblock(std::current_exception());
  }
}

void job::unblock(const std::exception_ptr& problem) noexcept {
  if (problem) {
    const std::scoped_lock guard(lock_);
    if (!problem_) problem_ = problem;
  }
  if (--blockers_ == 0) workers::post(*this, pool_for_job(work_.get()));
}

void job::run() noexcept {
  const auto self = intrusive_ptr<job>::adopt(this);  // the queue's reference
  if (work_) {
    // A file must not be given, in silence, the bytes that an earlier failure has left unwritten.
    if (!problem_ && writes_file()) problem_ = failed_work::in_sources(*work_, &stream_error_);
    if (!claim_pageable()) {
      while (phase_ != phase::let_go) std::this_thread::yield();
    } else if (problem_) {
      let_pageable_go();
    } else {
      try {
        move_bytes();
      } catch (...) {
        if (!stopped_) problem_ = std::current_exception();
      }
    }
    if (problem_) list_failure();
    work_->for_each_region([](region& part) { part.owner = {}; });
  } else if (problem_ && detached_) {
    stream_error_.add(problem_);
  }
  finish();
  if (delays_exit_) --per_process<queued_file_writes>().count;
}

void job::list_failure() noexcept {
  std::exception_ptr named = problem_;
  // Exit itself stops work, and has already said so if that leaves out a write to a file.
  if (!process_exiting) {
    failed_work::origin from{&stream_error_, this};
    if (detached_) from = {&stream_error_, &stream_error_, stream_error_.next_number()};
    named = failed_work::add(std::move(if_failed_), *work_, problem_, from);
  }
  if (detached_) stream_error_.add(std::move(named));
  if (cancelled_) failed_work::acknowledge(this);
  if (per_process<queued_file_writes>().finished) failed_work::print_unreported();
}

void job::acknowledge(bool by_wait) noexcept {
  if (by_wait) return stream_error_.acknowledge({problem_, failures_reported_});
  failed_work::note_raised(problem_);
  failed_work::hand_over(this);
}

void job::move_bytes() {
  const observed_call observed(work_->name);
  intrusive_ptr<side_stream> borrowed;
  std::exception_ptr problem;
  try {
    // The allocator of resizable memory knows this side stream, and waits for it before a free.
    resizable_ = check_unmoved(*work_);
    borrowed = resizable_ ? side_.get(queue_->home) : side_stream::borrow(queue_->home);
    borrowed->queue().run(*work_, *this, tracked_queue::manner::for_job);
  } catch (...) {
    problem = std::current_exception();
  }
  let_pageable_go();
  // Wait even after a failure, so that later work cannot overtake the part that was queued.
  try {
    if (borrowed) borrowed->queue().drain(never_cancel);
  } catch (...) {
    borrowed->queue().backend().synchronize();
    throw;
  }
  if (problem) std::rethrow_exception(problem);
}

void job::poll() {
  stopped_ = cancelled_ && work_->touches_pageable();
  if (stopped_) fail(failure::runtime, "cancelled");
  if (process_exiting) fail(failure::exiting, "the interpreter is exiting");
}

// Resizable memory's allocator cannot wait for chunks that are not yet queued, so a free stops us.
void job::before_chunk() {
  if (resizable_) check_unmoved(*work_);
}

bool job::claim_pageable() noexcept {
  phase expected = phase::waiting;
  return phase_.compare_exchange_strong(expected, phase::touching);
}

void job::let_pageable_go() noexcept {
  work_->for_each_region([](region& part) {
    if (part.at.kind == memory_kind::pageable) part.owner = {};
  });
  phase_ = phase::let_go;
}

void job::cancel() noexcept {
  if (!work_ || generation_ != this_generation()) return;
  cancelled_ = true;
  failed_work::acknowledge(this);
  if (!work_->touches_pageable()) return;
  if (claim_pageable()) let_pageable_go();
  while (phase_ != phase::let_go) std::this_thread::yield();
}

void job::finish() noexcept {
  if (!problem_ || detached_) {
    // Whoever waits for this job has waited for the earlier ones too.
    const deferred_error::report earlier = stream_error_.since(known_failures_);
    problem_ = earlier.problem;
    failures_reported_ = earlier.upto;
  }
  job* const next = jobs_.remove(entry_);
  {
    const std::scoped_lock guard(lock_);
    done_ = true;
  }
  for (const auto& handler : handlers_) handler->signal(problem_);
  handlers_.clear();
  // The next job may have skipped its gate, and then only this job can tell it of a device fault.
  if (next) next->unblock(is_fatal(problem_) ? problem_ : nullptr);
}

bool job::done() {
  const std::scoped_lock guard(lock_);
  if (done_ && problem_) std::rethrow_exception(problem_);
  if (!done_ && generation_ != this_generation()) {
    fail(failure::runtime, "this work was queued before a fork, and goes on in the parent only");
  }
  return done_;
}

void job::notify(intrusive_ptr<completion_handler> handler) {
  std::unique_lock guard(lock_);
  if (!done_) return handlers_.push_back(std::move(handler));
  guard.unlock();
  handler->signal(problem_);
}

void queue_ticket::leave() noexcept {
  if (job* const next = jobs_.remove(entry_)) next->unblock_when_reached();
}

}  // namespace devbuf
