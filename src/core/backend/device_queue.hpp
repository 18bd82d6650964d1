// The first of a stream's three layers, and the only one that depends on the back end.
#pragma once

#include <vector>

#include "core/backend/device.hpp"
#include "core/backend/event.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

class plan_executor;

// A bare CUDA stream, or its counterpart on cpu. It knows nothing of holds or jobs. Any thread may
// call, without the GIL, and devbuf takes no lock for it, since the driver has its own.
//
// A device queue has its own reference count because it can outlive the layers above: pending
// driver callbacks refer to it, and destroying a CUDA stream is a deferred release.
class device_queue : public ref_counted {
 public:
  device& home;
  const plan_executor& executor;

  // These methods stand for the CUDA stream calls of the same names.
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

  // The methods from here on are called only on a GPU.

  virtual std::size_t pending_callbacks() const noexcept { return 0; }
  virtual void queue_direct_call(const direct_call& /*call*/) {}

  // Queues the call, and then an event behind it. The result is null if that could not be recorded.
  virtual intrusive_ptr<event> queue_fenced_call(const direct_call& /*call*/) { return {}; }

  virtual void prefetch(extent /*managed*/, int /*ordinal*/) {}

  // Puts later work behind what is now on another CUDA stream, without looking that stream up.
  // Returns false, having done nothing, if it is capturing or belongs to another context.
  virtual bool try_wait_stream(stream_handle /*producer*/) { return false; }

  // Keeps the objects alive for as long as the graph that is being captured.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the override keeps them.
  virtual void hold_in_graph(std::vector<intrusive_ptr<memory_owner>> /*held*/) {}

  // Promises that the CUDA stream will never be destroyed. False if another library owns it.
  virtual bool never_destroy() noexcept { return false; }

  // From publish() until withdraw(), gpu_platform::stream_for finds `front` by this queue's handle.
  virtual void publish(stream& /*front*/) {}
  virtual void withdraw(const stream& /*front*/) noexcept {}

 protected:
  device_queue(device& where, const plan_executor& routes) noexcept
      : home(where), executor(routes) {}
};

}  // namespace devbuf
