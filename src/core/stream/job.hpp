// Work that a worker thread does for a stream, in the stream's order, while the caller goes on.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "core/base/workers.hpp"
#include "core/stream/deferred_error.hpp"
#include "core/stream/failed_work.hpp"
#include "core/stream/job_queue.hpp"
#include "core/stream/tracked_queue.hpp"

namespace devbuf {

// A job takes no thread until the stream has reached it. A worker then runs its request on a side
// stream, because background threads may not touch an external one. As an event, the job is done
// when its bytes have landed. A job without a request is a marker: it only has a place in the
// order.
//
// The caller, driver callbacks and a worker all use a job. `lock_` guards the result and the
// handlers, except that from the job's start until `done_` only the worker touches them.
class job final : public event, private task, private cancel_token {
 public:
  // The parts of the job's stream. They are one object, which a reference to `queue` keeps alive.
  struct stream_parts {
    tracked_queue& queue;
    job_queue& jobs;
    deferred_error& error;
    reserved_side_stream& side;
  };

  struct options {
    request* work = nullptr;  // moved from; null for a marker
    event* after = nullptr;   // something else to wait for, besides the stream
    bool detached = false;    // nobody will ask this job, so a failure is the stream's
  };

  // Call this during a user's call on the stream, which must not be capturing.
  static intrusive_ptr<job> enqueue(const stream_parts& on, const options& how);

  ~job() override;

  bool done() override;
  void notify(intrusive_ptr<completion_handler> handler) override;

  // On return the job has dropped its holds on pageable memory, and never touches it again. A job
  // without pageable memory just runs on.
  void cancel() noexcept;

  // Call this once the job's failure has reached the user. `by_wait` says that a wait on the stream
  // has raised it, rather than a transfer's Future or callback.
  void acknowledge(bool by_wait) noexcept;

  // Lets the job start once the work that is now on its device queue is over.
  void unblock_when_reached() noexcept;

 private:
  // A *gate* is a callback that unblocks the job once the work before it is over.
  class gate;

  // Whoever moves `phase_` from `waiting` to `touching`, the worker or cancel(), owns the pageable
  // regions, and sets `let_go` once it has dropped them.
  enum class phase : std::uint8_t { waiting, touching, let_go };

  job(const stream_parts& on, const options& how);

  void unblock(const std::exception_ptr& problem) noexcept;
  void run() noexcept override;
  void poll() override;
  void before_chunk() override;
  void before_draining() noexcept override { let_pageable_go(); }
  bool writes_file() const noexcept { return work_ && work_->writes_file; }
  void move_bytes();
  bool claim_pageable() noexcept;
  void let_pageable_go() noexcept;
  void list_failure() noexcept;
  void finish() noexcept;

  intrusive_ptr<tracked_queue> queue_;
  job_queue& jobs_;
  deferred_error& stream_error_;
  const deferred_error::count known_failures_ = stream_error_.acknowledged();
  deferred_error::count failures_reported_ = 0;
  reserved_side_stream& side_;
  bool resizable_ = false;  // the job uses resizable memory
  std::unique_ptr<request> work_;
  std::unique_ptr<failed_work> if_failed_;  // null for a marker, and after a failure
  bool delays_exit_ = false;                // the job is counted in queued_file_writes
  bool stopped_ = false;                    // the job has noticed cancel(), which is no failure
  queue_entry entry_{.background = this, .end = this};
  const bool detached_;
  const unsigned generation_ = this_generation();
  // What must still happen before the job starts: one count each for the device queue's earlier
  // work, the entry before it, and `options::after`.
  std::atomic<int> blockers_{1};
  std::atomic<bool> gated_{false};  // the job cannot start before the device's earlier work ends
  std::atomic<bool> cancelled_{false};
  std::atomic<phase> phase_{phase::waiting};

  spin_lock lock_;
  bool done_ = false;
  std::exception_ptr problem_;
  small_vector<intrusive_ptr<completion_handler>, 1> handlers_;
};

}  // namespace devbuf
