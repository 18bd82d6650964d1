#include "cuda/resources/event.hpp"

#include "core/stream/tracked_queue.hpp"

namespace devbuf::cuda {
namespace {

// Passes a signal on, and keeps the side stream on loan until then. Otherwise the next borrower's
// work would be stuck behind the event.
class relay final : public completion_handler {
 public:
  relay(intrusive_ptr<side_stream> borrowed, intrusive_ptr<completion_handler> handler) noexcept
      : side_(std::move(borrowed)), handler_(std::move(handler)) {}
  void signal(const std::exception_ptr& problem) noexcept override { handler_->signal(problem); }

 private:
  intrusive_ptr<side_stream> side_;
  intrusive_ptr<completion_handler> handler_;
};

}  // namespace

gpu_event::gpu_event(free_list<gpu_event>& pool, device& home, const context& owner_context,
                     bool timing)
    : recycled(pool), device_(home), context_(owner_context) {
  driver.create_event(&raw_, timing ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING);
}

bool gpu_event::done() {
  const relaxed_capture_scope scope(context_);
  return check_ready(driver.query_event.attempt(raw_), driver.query_event.name);
}

// The driver has callbacks for streams but not for events, and the event's own stream may have
// moved on or be gone. So a side stream waits for the event, and takes the callback.
void gpu_event::notify(intrusive_ptr<completion_handler> handler) {
  const intrusive_ptr<side_stream> borrowed = side_stream::borrow(device_);
  auto forward = intrusive_ptr<relay>::make(borrowed, std::move(handler));
  borrowed->queue().backend().wait_event(*this);
  try {
    borrowed->queue().backend().add_callback(std::move(forward));
  } catch (...) {
    // The side stream is waiting for the event already, so keep it on loan until that is over.
    borrowed->queue().hold(borrowed);
    throw;
  }
}

double gpu_event::seconds_until(event& later) {
  const relaxed_capture_scope scope(context_);
  float milliseconds = 0;
  driver.elapsed_time(&milliseconds, raw_, static_cast<gpu_event&>(later).raw_);
  return milliseconds / 1e3;
}

}  // namespace devbuf::cuda
