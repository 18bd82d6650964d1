// A GPU's primary context, and the guards around driver calls.
#pragma once

#include <cstddef>

#include "core/base/pages.hpp"
#include "core/base/process.hpp"
#include "core/base/ref_counted.hpp"
#include "cuda/driver/driver.hpp"

namespace devbuf::cuda {

[[noreturn]] void refuse_after_fork();

// Some GPUs, such as Grace Hopper's, can read pageable memory in place. There the driver need not
// stage it, and might read it after the call has returned, so devbuf always stages it itself.
bool reads_pageable_in_place(int ordinal);

// A GPU's primary context and the attributes that devbuf needs. It is retained for the life of the
// process, as the CUDA runtime does. It never changes, so any thread may read it.
class context : immovable {
 public:
  explicit context(int device_ordinal);

  // In a forked child the driver must not be called, not even to free.
  bool inherited() const noexcept { return generation_ != this_generation(); }

  // Calls `grant(access)`, which returns the driver's result, for each other GPU that can reach
  // this one's memory. A GPU without NVSwitch has at most eight peers, so the driver may refuse
  // some.
  template <class Grant>
  void grant_to_peers(Grant grant) const {
    int count = 0;
    driver.device_count(&count);
    for (int peer = 0; peer < count; ++peer) {
      int reaches = 0;
      if (peer != ordinal) driver.can_access_peer(&reaches, peer, ordinal);
      if (reaches == 0) continue;
      const CUresult result =
          grant({{CU_MEM_LOCATION_TYPE_DEVICE, peer}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE});
      if (result != CUDA_ERROR_TOO_MANY_PEERS && result != CUDA_ERROR_NOT_SUPPORTED &&
          result != CUDA_ERROR_INVALID_DEVICE && result != CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
        check(result, "opening memory to another GPU");
    }
  }

  int ordinal;
  CUcontext handle = nullptr;
  int architecture;  // the compute capability, as 10 * major + minor
  unsigned multiprocessors;
  std::size_t total_memory = 0;
  std::size_t widest_pitch;
  bool has_pools;
  bool pins_keep_address;  // the GPU sees registered host memory at the host's own address
  bool reads_pageable;     // see reads_pageable_in_place()
  bool can_prefetch;
  bool can_map;        // it has the virtual memory calls
  bool can_share;      // and can export that memory as a descriptor
  bool maps_for_rdma;  // and network cards can reach it
  int numa_node = no_node;

 private:
  unsigned generation_ = this_generation();
};

// Makes the context current on this thread, and afterwards restores the caller's, or its absence.
class context_scope : immovable {
 public:
  [[gnu::always_inline]] explicit context_scope(const context& wanted) {
    if (wanted.inherited()) [[unlikely]]
      refuse_after_fork();
    enter(wanted.handle);
  }
  // For copies, memsets and events on a created stream, which knows its own context. From CUDA 13.0
  // those need none to be current, which saves a push and a pop on a thread that has none.
  template <class IsCreated>
  [[gnu::always_inline]] context_scope(const context& wanted, IsCreated is_created) {
    if (wanted.inherited()) [[unlikely]]
      refuse_after_fork();
    enter(wanted.handle, [&] { return driver.version >= 13000 && is_created(); });
  }
  explicit context_scope(CUcontext wanted) { enter(wanted); }
  [[gnu::always_inline]] ~context_scope() {
    CUcontext ours = nullptr;
    if (pushed_) driver.pop_context.attempt(&ours);
  }

 private:
  [[gnu::always_inline]] void enter(CUcontext wanted) {
    enter(wanted, [] { return false; });
  }

  template <class Test>
  [[gnu::always_inline]] void enter(CUcontext wanted, Test none_will_do) {
    CUcontext current = nullptr;
    driver.current_context(&current);
    if (current == wanted || (!current && none_will_do())) [[likely]]
      return;
    driver.push_context(wanted);
    pushed_ = true;
  }

  bool pushed_ = false;
};

// Makes the context current and this thread's capture mode relaxed. In the default mode, CUDA
// invalidates any thread's graph capture when we query, allocate or free.
class relaxed_capture_scope : immovable {
 public:
  explicit relaxed_capture_scope(const context& wanted) : scope_(wanted) {
    driver.exchange_capture_mode(&mode_);
  }
  ~relaxed_capture_scope() { driver.exchange_capture_mode.attempt(&mode_); }

 private:
  context_scope scope_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Calls `release()` in the context, for a deferred release. If entering the context fails, it tries
// once more rather than leak. `release` itself is never repeated. A failure is printed.
template <class Release>
void release_in(const context& owner_context, const char* during, Release release) noexcept {
  for (int tries_left = 2; tries_left-- > 0;) {
    try {
      const relaxed_capture_scope scope(owner_context);
      tries_left = 0;
      release();
    } catch (...) {
      if (tries_left == 0) report_unraisable(during);
    }
  }
}

}  // namespace devbuf::cuda
