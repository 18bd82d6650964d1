// The first of a stream's three layers, and the only one that depends on the back end.
#pragma once

#include <vector>

#include "core/plan/execution.hpp"
#include "core/plan/plan.hpp"
#include "core/plan/request.hpp"
#include "core/stream/device.hpp"
#include "core/stream/event.hpp"

namespace devbuf {

class tracked_queue;

// A bare CUDA stream, or its counterpart on cpu. It knows nothing of holds or jobs. Any thread may
// call, without the GIL, and devbuf takes no lock for it, since the driver has its own.
//
// It has a reference count of its own because it can outlive the layers above: pending driver
// callbacks refer to it, and destroying a CUDA stream is a deferred release.
class device_queue : public ref_counted {
 public:
  device& home;

  // These are the CUDA calls of the same names.
  virtual stream_handle handle() const noexcept = 0;
  virtual int priority() { return 0; }
  virtual bool capturing() = 0;
  virtual bool query() = 0;  // true if all queued work is over
  virtual intrusive_ptr<event> record_event(bool timing) = 0;
  virtual void wait_event(event& point) = 0;
  virtual void add_callback(intrusive_ptr<completion_handler> handler) = 0;

  // Blocks inside the driver, where Ctrl-C cannot reach. So it is only for recovering from a
  // failure that left queued work untracked. Returns false if the work may still be running.
  virtual bool synchronize() noexcept = 0;

  // Carries out a plan, and returns whether some of its work may still be queued. Staging chunks
  // and tables that the queued work needs are left with `holder`, the layer above this queue.
  virtual bool execute(tracked_queue& holder, const plan& work, const execution& how) = 0;

  // Whether execute() is sure to return within microseconds, however busy the queue is.
  virtual bool can_take_now(const tracked_queue& holder, request& work) = 0;

  // The rest are called only on a GPU.

  virtual void queue_direct_call(const direct_call& /*call*/) {}

  // The same, and then an event behind it. The result is null if that could not be recorded.
  virtual intrusive_ptr<event> queue_fenced_call(const direct_call& /*call*/) { return {}; }

  // Takes out of the plan what can be worked out now, down to the launches and their tables, and
  // queues nothing. Any queue of this GPU can replay the result.
  virtual intrusive_ptr<ref_counted> record_launches(tracked_queue& /*holder*/, plan& /*work*/,
                                                     cancel_token& /*stop*/) {
    return {};
  }
  virtual void replay(const ref_counted& /*recording*/, const execution& /*how*/) {}

  virtual void prefetch(extent /*managed*/, int /*ordinal*/) {}

  // Says that a file transfer is about to lease that much staging.
  virtual void expect_staging(std::size_t /*size*/) {}

  // Pinned staging for a file transfer, or an empty result. It never waits, and never takes more
  // than a stalled stream could, since a disk can be as slow as that.
  virtual allocation try_lease_staging(tracked_queue& /*holder*/, std::size_t /*size*/) {
    return {};
  }

  // Puts later work behind what is now on another CUDA stream, without looking that stream up.
  // Returns false, having done nothing, if it is capturing or belongs to another context.
  virtual bool try_wait_stream(stream_handle /*producer*/) { return false; }

  // Keeps the objects alive for as long as the graph that is being captured.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the override keeps them.
  virtual void keep_in_graph(std::vector<intrusive_ptr<ref_counted>> /*held*/) {}

  // Promises that the CUDA stream will never be destroyed. Returns false if it is not ours.
  virtual bool make_lasting() noexcept { return false; }

  // From publish() until withdraw(), gpu_platform::stream_for finds `owner` by this queue's handle.
  virtual void publish(stream& /*owner*/) {}
  virtual void withdraw(const stream& /*owner*/) noexcept {}

 protected:
  explicit device_queue(device& where) noexcept : home(where) {}
};

}  // namespace devbuf
