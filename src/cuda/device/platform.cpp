#include "cuda/device/platform.hpp"

#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "cuda/device/gpu.hpp"
#include "cuda/device/gpu_stream.hpp"
#include "cuda/resources/pins.hpp"
#include "cuda/resources/pointers.hpp"

namespace devbuf::cuda {
namespace {

// Any thread may call. The list of GPUs never changes, and the pin registry has its own locks.
class platform final : public gpu_platform {
 public:
  platform() {
    int devices = 0;
    driver.device_count(&devices);
    for (int i = 0; i < devices; ++i) {
      gpus_.emplace_back(i);
      reads_pageable_ = reads_pageable_ || reads_pageable_in_place(i);
    }
  }

  bool inherited() const noexcept { return generation_ != this_generation(); }
  int count() override { return static_cast<int>(gpus_.size()); }

  gpu& at(int ordinal) override {
    if (ordinal < 0 || ordinal >= count()) {
      fail(failure::value, "there is no cuda:", ordinal, ": ", count(),
           count() == 1 ? " GPU is" : " GPUs are", " visible");
    }
    return gpus_[static_cast<std::size_t>(ordinal)];
  }

  gpu& current() override {
    CUcontext context = nullptr;
    driver.current_context(&context);
    CUdevice ordinal = 0;
    if (context) driver.context_device(&ordinal);
    return at(ordinal);
  }

  pointer_info locate(extent bytes) override { return pins_.locate(bytes); }

  bool is_surely_pageable(extent bytes) override {
    return !reads_pageable_ && !pins_.overlaps(bytes) && !driver_knows(bytes.low);
  }

  intrusive_ptr<stream> stream_for(stream_handle handle, device* home) override {
    if (!home && is_default(handle)) home = &current();
    return find_stream(handle, home);
  }

  intrusive_ptr<memory_owner> pin(extent bytes, bool readonly, intrusive_ptr<memory_owner> owner,
                                  device& home) override {
    return pins_.pin(bytes, readonly, std::move(owner), home, static_cast<gpu&>(home).open().ctx);
  }

 private:
  const unsigned generation_ = this_generation();
  std::deque<gpu> gpus_;
  pin_registry pins_;
  bool reads_pageable_ = false;  // some GPU reads pageable memory in place
};

// Never destroyed: at exit the driver may be gone first.
constinit std::atomic<platform*> started{nullptr};

// `mutex` lets one thread at a time start the driver.
struct start_up {
  std::mutex mutex;
  std::optional<error> absent;  // why there is no GPU; kept, since searching for a library is slow
};

}  // namespace

gpu_platform* gpus_if_present() {
  if (platform* const known = started.load(std::memory_order_acquire)) [[likely]] {
    if (known->inherited()) refuse_after_fork();
    return known;
  }
  start_up& state = per_process<start_up>();
  const std::scoped_lock guard(state.mutex);
  if (started || state.absent) return started;
  error why_not = driver_error(CUDA_ERROR_NO_DEVICE, driver.device_count.name);
  auto fresh = load_driver(why_not) ? std::make_unique<platform>() : nullptr;
  if (fresh && fresh->count() != 0) return started = fresh.release();
  state.absent = std::move(why_not);
  return nullptr;
}

gpu_platform& gpus() {
  if (gpu_platform* const present = gpus_if_present()) return *present;
  throw error(*per_process<start_up>().absent);  // NOLINT(bugprone-unchecked-optional-access)
}

gpu_platform* gpus_if_started() {
  platform* const known = started.load(std::memory_order_acquire);
  return known && !known->inherited() ? known : nullptr;
}

void finish_compiling() noexcept { kernels::ptx_compilation::finish_all(); }

gpu_platform* gpus_if_in_use() {
  if (started) return gpus_if_started();
  return driver_in_use() ? gpus_if_present() : nullptr;
}

}  // namespace devbuf::cuda
