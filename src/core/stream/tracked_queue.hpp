// The second of a stream's three layers: it runs requests on a device queue, and keeps their memory
// alive until the work is over.
#pragma once

#include <atomic>
#include <mutex>
#include <span>

#include "core/backend/device_queue.hpp"
#include "core/backend/plan_executor.hpp"
#include "core/base/extent_set.hpp"
#include "core/stream/busy_streams.hpp"
#include "core/stream/hold_queue.hpp"
#include "core/stream/prepared_plan.hpp"
#include "core/stream/reaper.hpp"

namespace devbuf {

// Queued work that something else must come after.
struct dependency {
  intrusive_ptr<tracked_queue> on;
  intrusive_ptr<event> point;
  position upto = 0;  // the holds of `on` that are over once `point` is

  bool poll() const;
  void wait(cancel_token& stop) const;
};
using dependencies = small_vector<dependency, 4>;

// A queue is *external* if another library knows its handle. That library may destroy the CUDA
// stream or begin a capture at any time, so devbuf touches it only during a user's call, and each
// call records its own fence. (The legacy stream is external too, but nobody can destroy it, so any
// thread may ask about it.) On a *private* queue one fence covers many calls, and any thread
// records it when it needs one.
//
// Any thread may call, without the GIL. The hold queue has its own lock. `fencing_` keeps a private
// queue from becoming external while a thread records a fence on it outside a call.
class tracked_queue : public ref_counted, public list_node<tracked_queue> {
 public:
  tracked_queue(intrusive_ptr<device_queue> bare, bool external) noexcept
      : home(bare->home), backend_(std::move(bare)), external_(external) {}

  device& home;
  device_queue& backend() const noexcept { return *backend_; }
  bool is_external() const noexcept { return external_.load(std::memory_order_relaxed); }

  // Only another library can begin a capture, so a private queue need not ask the driver.
  bool captured_now() const { return is_external() && backend_->capturing(); }

  enum class manner : std::uint8_t {
    in_call,
    captured,  // the holds go to the graph
    for_job,   // other threads may be reading the request's lists, so they must stay in place
  };

  // Plans and executes a located request. Its holds move to this queue, after an error too.
  void run(request& work, cancel_token& stop, manner way = manner::in_call);

  // Keeps objects alive until the work now queued is over, or for the life of the captured graph.
  void hold(std::span<intrusive_ptr<memory_owner>> objects, bool captured = false);
  void hold(intrusive_ptr<memory_owner> object, bool captured = false) {
    hold(std::span(&object, 1), captured);
  }

  // An event that is done once the holds before `upto` may go. Null if they have gone already.
  intrusive_ptr<event> fence_for(position upto, cancel_token& stop);

  // poll() asks about an event and wait_for() waits. Once it is done, holds before `upto` retire.
  bool poll(event& point, position upto);
  void wait_for(event& point, position upto, cancel_token& stop);

  // Waits for all that is on the device queue, and retires its holds.
  void drain(cancel_token& stop);

  // Adds the last pending work that touches any of the bytes, if there is some.
  virtual void last_touching(const extent_set& bytes, dependencies& found, cancel_token& stop);

  // The position after the newest hold that passes `test(object or null, bytes)`, or else 0.
  template <class Test>
  position last_hold(Test test) {
    return holds_.empty() ? 0 : holds_.find_last(test);
  }

  // Whether there is nothing to wait for, release or report. It takes no lock and calls no driver.
  virtual bool idle() const noexcept { return holds_.empty(); }

  void collect() noexcept;

 protected:
  // Queues one driver call and takes its operands' holds. `src` is null if it needs no hold.
  [[gnu::always_inline]] void run_direct(const direct_call& call, operand& dst, operand* src) {
    const position seen = holds_.end();
    if (is_external()) return hold_direct(call, dst, src, seen, backend_->queue_fenced_call(call));
    backend_->queue_direct_call(call);
    if (!holds_.try_add(call, dst.owner, src ? &src->owner : nullptr)) [[unlikely]]
      return hold_direct(call, dst, src, seen, {});
    after_holds(seen, false);
  }

  void run_prepared(prepared_plan& work, cancel_token& stop, bool captured);

  void record_fence();
  void make_external();

  // Retires the holds before `upto` if `over()` returns true, or finds that the context is dead.
  template <class Over>
  bool retire_if(position upto, Over over) {
    try {
      if (!over()) return false;
    } catch (const error& problem) {
      if (problem.status().fatal) holds_.retire(upto);
      throw;
    }
    holds_.retire(upto);
    return true;
  }

  hold_queue holds_;

 private:
  friend class busy_streams;

  bool run_with_files(const request& work, plan& pieces, const execution& how, manner way);
  void hold_operands(request& work, bool may_take_lists, bool shares = false);
  template <class Source>
  void add_holds(std::size_t count, Source source) {
    add_holds(count, source, holds_.end(), {});
  }
  template <class Source>
  void add_holds(std::size_t count, Source source, position seen, intrusive_ptr<event> after);
  void hold_direct(const direct_call& call, operand& dst, operand* src, position seen,
                   intrusive_ptr<event> after);
  [[gnu::always_inline]] void after_holds(position seen, bool fenced) {
    if (!enlisted_.load(std::memory_order_relaxed) ||
        seen >= next_collection_.load(std::memory_order_relaxed) || (!fenced && is_external()))
        [[unlikely]]
      collect_and_fence(seen, fenced);
  }
  void collect_and_fence(position seen, bool fenced);

  const intrusive_ptr<device_queue> backend_;
  std::atomic<bool> external_;
  std::atomic<position> next_collection_{0};  // a call that reaches this position checks the fences
  std::mutex fencing_;
  // `listed_` is true while the queue is in busy_streams, whose lock guards it. `enlisted_` is the
  // lock-free copy that calls check. It stays false if the reaper failed to start, so that the next
  // call tries again.
  bool listed_ = false;
  std::atomic<bool> enlisted_{false};
};

inline bool dependency::poll() const { return on->poll(*point, upto); }
inline void dependency::wait(cancel_token& stop) const { on->wait_for(*point, upto, stop); }

// A *side stream* is a private stream for devbuf's own work. It is borrowed from a pool, since
// creating one can wait for the GPU.
//
// An instance is a loan, and goes back to its device's pool with the last reference. The stream is
// never destroyed, and never has jobs, so it is only a tracked_queue. Only the borrower queues work
// on it, though the reaper may retire its holds.
class side_stream final : public recycled<side_stream, memory_owner> {
 public:
  static intrusive_ptr<side_stream> borrow(device& where) {
    return where.spare_streams.take(where);
  }

  side_stream(free_list<side_stream>& pool, device& where)
      : recycled(pool), queue_(intrusive_ptr<tracked_queue>::make(where.create_queue(0), false)) {}

  tracked_queue& queue() const noexcept { return *queue_; }

 private:
  intrusive_ptr<tracked_queue> queue_;
};

// A side stream that is borrowed on first need and then kept. Any thread may call.
class reserved_side_stream : immovable {
 public:
  ~reserved_side_stream() { intrusive_ptr<side_stream>::adopt(stream_); }

  intrusive_ptr<side_stream> get(device& where) {
    if (!stream_) {
      intrusive_ptr<side_stream> borrowed = side_stream::borrow(where);
      side_stream* none = nullptr;
      if (stream_.compare_exchange_strong(none, borrowed.get())) borrowed.detach();
    }
    return intrusive_ptr<side_stream>::retain(stream_);
  }

 private:
  std::atomic<side_stream*> stream_{nullptr};
};

}  // namespace devbuf
