// The last of a stream's three layers: it puts calls, jobs and waits into one order.
#pragma once

#include <atomic>
#include <exception>

#include "core/stream/deferred_error.hpp"
#include "core/stream/job.hpp"
#include "core/stream/job_queue.hpp"
#include "core/stream/tracked_queue.hpp"

namespace devbuf {

// What a Stream is, on every back end: a tracked queue with a job queue in front. While the job
// queue is empty, a call goes straight to the device. Otherwise it waits or becomes a job, so that
// it overtakes nothing.
//
// Any thread may call, without the GIL unless a comment allows it. Each part has its own lock.
class stream final : public tracked_queue {
 public:
  using tracked_queue::tracked_queue;
  ~stream() override { backend().withdraw(*this); }

  static intrusive_ptr<stream> create(device& where, int priority = 0) {
    return intrusive_ptr<stream>::make(where.create_queue(priority), false);
  }

  // Queues a located request. On return, after an error too, the stream has finished with the
  // request's pageable memory and has taken its other holds.
  void submit(request& work, cancel_token& stop);

  // Like submit(), for one driver call; `src` is null if it needs no hold. Returns false, having
  // done nothing, if there is other work to wait for or a capture is under way.
  [[gnu::always_inline]] bool try_direct_call(const direct_call& call, operand& dst, operand* src) {
    const bool involves_others = is_external() || dst.producer || (src && src->producer);
    if (!can_skip_ordering() || (involves_others && !order_direct_call(dst, src))) return false;
    run_direct(call, dst, src);
    return true;
  }

  // Queues a prepared plan of this GPU behind `producers`, which are streams of the same GPU, under
  // capture too. If `completing`, waits until the work is over. Returns false, having done nothing,
  // if there is other work to wait for or the handle means another context's stream.
  bool try_prepared(prepared_plan& work, std::span<const stream_handle> producers, bool completing,
                    cancel_token& stop);

  // Runs a located request, and waits until it is over.
  void complete(request& work, cancel_token& stop);

  // What an asynchronous call leaves with its caller.
  struct receipt {
    bool over = false;          // the work is over already, so the handler will not be signalled
    position upto = 0;          // the holds that are over when the handler is signalled
    intrusive_ptr<job> queued;  // null unless the call took a job
  };

  // The asynchronous calls never wait. A request that would have to wait is moved into a job.
  receipt submit_async(request& work, intrusive_ptr<completion_handler> handler);
  receipt notify_when_done(intrusive_ptr<completion_handler> handler);

  // Call this after an asynchronous call's handler was signalled. It retires the holds before
  // `issued.upto`, unless a non-fatal error means that the GPU may still use them. It does not call
  // the driver, so the GIL may be held.
  void retire_completed(const receipt& issued, const std::exception_ptr& problem) noexcept;

  // The next four methods implement those of Python's Stream with the same names.
  bool done();
  void synchronize(cancel_token& stop);
  dependency record(bool timing, cancel_token& stop);
  void wait(event& point, cancel_token& stop);

  // Moves managed memory to the device `ordinal`, in stream order.
  void prefetch(extent bytes, int ordinal, intrusive_ptr<memory_owner> memory, cancel_token& stop);

  // Keeps the memory until the work now on the stream is over, other libraries' work included.
  void hold_until_now(intrusive_ptr<memory_owner> memory, cancel_token& stop);

  // Makes the stream external, and returns its handle. Another library cannot see queued jobs and
  // would overtake them, so this also waits for those unless `stop` is null.
  stream_handle give_out(cancel_token* stop);

  // Returns the streams to name to the allocator of resizable memory, as by PyTorch's
  // record_stream(). They are never destroyed, and are ordered after this stream's work: what is on
  // its device queue if `queued`, and what its jobs will queue if `in_jobs`.
  small_vector<stream_handle, 2> streams_to_record(bool queued, bool in_jobs);

  // Whether this is a default stream, but its handle means another one on the calling thread.
  bool means_other_context() { return is_default_ && home.other_context_is_current(); }

  // The GIL may be held for has_jobs() and has_failure().
  bool has_jobs() const noexcept { return !jobs_.empty(); }
  bool has_failure() const noexcept { return error_.pending(); }

  bool idle() const noexcept override;
  void last_touching(const extent_set& bytes, dependencies& found, cancel_token& stop) override;

 private:
  // Producers' stream handles, each with the ordinal of its GPU.
  using producer_streams = small_vector<std::pair<stream_handle, int>, 4>;

  intrusive_ptr<job> enqueue(const job::options& how) {
    return job::enqueue({*this, jobs_, error_, side_}, how);
  }
  bool can_skip_ordering() const noexcept {
    return jobs_.empty() && interrupted_calls.load(std::memory_order_relaxed) == 0;
  }
  bool order_direct_call(const operand& dst, const operand* src);
  bool over_now();
  void wait_for_holds(cancel_token& stop);
  void settle_interrupted(position before, const producer_streams& producers) noexcept;
  void order_after_interrupted(request& work, cancel_token* on_host);
  void refuse_wait_in_capture();
  producer_streams order_after_producers(request& work, cancel_token* on_host);
  void follow(event& point, cancel_token* on_host);
  void order_after(stream_handle producer, int ordinal, cancel_token* on_host);

  job_queue jobs_;
  deferred_error error_;
  // Stands in for this stream where that might be destroyed, and runs its jobs on resizable memory.
  reserved_side_stream side_;
  const bool is_default_ = home.ordinal != cpu_ordinal && is_default(backend().handle());
  std::atomic<bool> just_signalled_{false};    // see done()
  std::atomic<position> interrupted_upto_{0};  // after the holds of the last interrupted call
};

}  // namespace devbuf
