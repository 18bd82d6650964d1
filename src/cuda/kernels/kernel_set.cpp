#include "cuda/kernels/kernel_set.hpp"

#include <cstdlib>
#include <string_view>

#include "core/base/settings.hpp"
#include "cuda/kernels/kernel_images.hpp"

namespace devbuf::kernels {

using cuda::driver;

kernel_set::kernel_set(const cuda::context& owner_context) : context_(owner_context) {
  const char* const setting = std::getenv("DEVBUF_KERNELS");
  if (!switched_on("DEVBUF_KERNELS", true)) {
    status_ = "off (DEVBUF_KERNELS=0)";
    state_ = state::off;
  } else if ((!setting || std::string_view(setting) != "ptx") && load_machine_code()) {
    state_ = state::loaded;
  }
}

// Machine code runs on GPUs of its own major version, from its own minor version up.
bool kernel_set::load_machine_code() {
  int number = context_.architecture;
  while (!cuda::kernel_cubin(number) && number % 10 != 0) --number;
  if (!cuda::kernel_cubin(number)) return false;
  const cuda::relaxed_capture_scope scope(context_);
  try {
    load_cubin(cuda::kernel_cubin(number));
  } catch (const error&) {
    return false;  // the driver may still accept the PTX
  }
  status_ = concat("loaded (machine code for sm_", number, ")");
  return true;
}

// Starts compiling the PTX, and loads the result if it is ready. With a `stop`, waits until it is.
[[gnu::noinline]] bool kernel_set::load_ptx(cancel_token* stop) {
  if (off()) return false;
  const cuda::relaxed_capture_scope scope(context_);
  compilation_.start();
  if (!stop && !compilation_.done()) return false;
  if (stop) wait_until(*stop, [&] { return compilation_.done(); });
  const std::scoped_lock guard(loading_);
  if (state_ != state::uncompiled) return loaded();
  try {
    load_cubin(compilation_.cubin());
    status_ = concat("loaded (compiled from PTX for sm_", context_.architecture, ")");
    state_ = state::loaded;
  } catch (const error& problem) {
    status_ = concat("off (", problem.what(), ")");
    state_ = state::off;
  }
  return loaded();
}

void kernel_set::load_cubin(const void* cubin) {
  CUmodule module = nullptr;
  driver.load_module(&module, cubin);
#define DEVBUF_FIND(name, argument, body) driver.module_function(&name##_, module, #name);
  DEVBUF_KERNELS(DEVBUF_FIND)
#undef DEVBUF_FIND
}

const std::string& kernel_set::status() {
  load(never_cancel);
  return status_;
}

void kernel_set::launch(CUfunction function, CUstream on, grid size, const void* args) {
  void* parameter = const_cast<void*>(args);
  driver.launch(function, size.blocks, 1U, 1U, size.threads, 1U, 1U, size.shared_bytes, on,
                &parameter, nullptr);
}

}  // namespace devbuf::kernels
