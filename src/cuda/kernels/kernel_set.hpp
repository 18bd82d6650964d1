// The embedded kernels, loaded into one context.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "core/base/waiting.hpp"
#include "cuda/driver/context.hpp"
#include "cuda/kernels/arguments.hpp"
#include "cuda/kernels/ptx_compilation.hpp"

namespace devbuf::kernels {

// The size of a launch.
struct grid {
  unsigned blocks;
  unsigned threads;
  unsigned shared_bytes = 0;
};

// Any thread may call. `loading_` lets one of them load the kernels, after which nothing changes.
// If they cannot be loaded, the driver's own calls do the work.
class kernel_set {
 public:
  // Loading waits for the GPU's queued work, so machine code is loaded here, as the GPU is opened.
  // PTX takes a second to compile, so that is left until a call asks for a kernel.
  explicit kernel_set(const cuda::context& owner_context);

  // Neither of these starts the compiler, and neither is true while the PTX has yet to be loaded.
  bool loaded() const noexcept { return state_.load(std::memory_order_acquire) == state::loaded; }
  bool off() const noexcept { return state_.load(std::memory_order_acquire) == state::off; }

  // Whether the kernels can be launched. Both start compiling the PTX, but only load() waits.
  bool try_load() { return loaded() || load_ptx(nullptr); }
  bool load(cancel_token& stop) { return loaded() || load_ptx(&stop); }

  // Says whether machine code or PTX was loaded, or why neither was. This waits for the compiler.
  const std::string& status();

  // The argument's type picks the kernel. The context must be current.
#define DEVBUF_LAUNCH(name, argument, body)                         \
  void launch(CUstream on, grid size, const argument& args) const { \
    launch(name##_, on, size, &args);                               \
  }
  DEVBUF_KERNELS(DEVBUF_LAUNCH)
#undef DEVBUF_LAUNCH

 private:
  enum class state : std::uint8_t { uncompiled, loaded, off };

  bool load_machine_code();
  bool load_ptx(cancel_token* stop);
  void load_cubin(const void* cubin);
  static void launch(CUfunction function, CUstream on, grid size, const void* args);

#define DEVBUF_FUNCTION(name, argument, body) CUfunction name##_ = nullptr;
  DEVBUF_KERNELS(DEVBUF_FUNCTION)
#undef DEVBUF_FUNCTION
  const cuda::context& context_;
  ptx_compilation compilation_{context_};
  std::mutex loading_;
  std::atomic<state> state_{state::uncompiled};
  std::string status_;
};

}  // namespace devbuf::kernels
