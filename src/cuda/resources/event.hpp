// The driver's events. They are reused through a free list, and never destroyed.
#pragma once

#include "core/backend/device.hpp"
#include "core/backend/event.hpp"
#include "core/base/free_list.hpp"
#include "cuda/driver/context.hpp"

namespace devbuf::cuda {

// A CUevent. It is recorded once each time it leaves the free list. Then any thread may query it.
class gpu_event final : public recycled<gpu_event, event> {
 public:
  // The context must be current.
  gpu_event(free_list<gpu_event>& pool, device& home, const context& owner_context, bool timing);

  CUevent raw() const noexcept { return raw_; }

  bool done() override;
  void notify(intrusive_ptr<completion_handler> handler) override;
  bool on_device() const noexcept override { return true; }
  double seconds_until(event& later) override;

 private:
  device& device_;
  const context& context_;
  CUevent raw_ = nullptr;
};

}  // namespace devbuf::cuda
