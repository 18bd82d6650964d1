// Has the driver compile the kernels' PTX, for a GPU that has no machine code in this build.
#pragma once

#include <atomic>
#include <exception>
#include <vector>

#include "cuda/driver/context.hpp"

namespace devbuf::kernels {

// Compiling takes over a second unless the driver has cached the result. cuModuleLoadData would
// hold up every other thread's driver calls meanwhile, and the driver's linker does not, so we use
// the linker on a thread of its own. The object must never be destroyed. Any thread may call.
class ptx_compilation : immovable {
 public:
  explicit ptx_compilation(const cuda::context& owner_context) noexcept : context_(owner_context) {}

  // Only the first call does anything. If the system refuses a thread, it compiles on this one.
  void start() noexcept;
  bool done() const noexcept { return done_; }

  // Once done() is true, gives the machine code or throws the driver's error.
  const void* cubin() const;

  // Call this at interpreter exit: a thread inside the compiler would crash as the driver unloads.
  static void finish_all() noexcept;

 private:
  void run() noexcept;

  const cuda::context& context_;
  std::atomic<bool> started_{false};
  std::atomic<bool> done_{false};
  std::vector<std::byte> cubin_;
  std::exception_ptr problem_;
};

}  // namespace devbuf::kernels
