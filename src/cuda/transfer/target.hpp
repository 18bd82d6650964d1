// Where the parts of one operation are queued.
#pragma once

#include "core/stream/tracked_queue.hpp"
#include "cuda/resources/gpu_resources.hpp"
#include "cuda/transfer/recording.hpp"

namespace devbuf::cuda {

inline CUstream raw_stream(stream_handle handle) noexcept {
  return reinterpret_cast<CUstream>(handle);
}

using hold_list = small_vector<intrusive_ptr<memory_owner>, 4>;

// What every route needs in order to make driver calls. It lives on the stack of the thread that
// executes a plan, and keeps the GPU's context current meanwhile.
class target : immovable {
 public:
  target(tracked_queue& on, gpu_resources& resources, const execution& manner)
      : queue(on),
        raw(raw_stream(on.backend().handle())),
        gpu(resources),
        how(manner),
        scope_(gpu.ctx) {}

  // For work on a stream that `home` will later wait for. What that work needs goes in `held`,
  // since `home` can hold it only from then on.
  target(const target& home, CUstream side, hold_list& held)
      : queue(home.queue), raw(side), gpu(home.gpu), how(home.how), scope_(gpu.ctx), held_(&held) {}

  // Keeps the object until the work that is now on `raw` is over.
  void hold(intrusive_ptr<memory_owner> object) const {
    if (held_) return held_->push_back(std::move(object));
    queue.hold(std::move(object));
  }

  // Whether a kernel could reach both sides of such a copy. Some GPUs, as under WSL2, see
  // registered host memory at another address than the host does, which only the driver's copies
  // translate.
  bool kernels_reach(link over) const noexcept {
    return over == link::local || gpu.ctx.pins_keep_address;
  }

  // Whether a kernel can be launched, for work that the driver's own calls would do far worse. This
  // waits if the PTX has yet to be compiled.
  bool wait_for_kernels(link over) const {
    return kernels_reach(over) && (gpu.kernels.load(how.stop) || note_no_kernels());
  }

  // Whether a kernel can be launched, for work that it only speeds up. This waits for the PTX only
  // if the work will be replayed.
  bool try_for_kernels(link over) const {
    if (how.captured || into) [[unlikely]]
      return wait_for_kernels(over);
    return kernels_reach(over) && (gpu.kernels.try_load() || note_no_kernels());
  }

  // The event is recorded on `queue`, even if `raw` is a side stream.
  intrusive_ptr<event> record_event() const { return queue.backend().record_event(false); }

  tracked_queue& queue;  // keeps the leases that queued work needs
  CUstream raw;
  gpu_resources& gpu;
  const execution& how;
  recording* into = nullptr;  // if set, launches and plain copies go there instead of on `raw`

 private:
  // Tells a profile why a slower route is taken, and returns false.
  bool note_no_kernels() const noexcept {
    if (how.seen && gpu.kernels.off()) observation::add_reason(reason::no_kernels);
    return false;
  }

  context_scope scope_;
  hold_list* held_ = nullptr;
};

}  // namespace devbuf::cuda
