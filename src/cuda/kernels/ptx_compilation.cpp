#include "cuda/kernels/ptx_compilation.hpp"

#include <cstring>
#include <memory>
#include <thread>

#include "core/base/waiting.hpp"
#include "cuda/kernels/kernel_images.hpp"

namespace devbuf::kernels {
namespace {

struct running_compilations {
  std::atomic<int> count{0};
};

std::vector<std::byte> link_ptx(const char* ptx) {
  CUlinkState raw = nullptr;
  cuda::driver.create_linker(0U, nullptr, nullptr, &raw);
  const auto destroy = [](CUlinkState it) { cuda::driver.destroy_linker.attempt(it); };
  const std::unique_ptr<CUlinkState_st, decltype(destroy)> linker(raw, destroy);
  cuda::driver.add_to_linker(raw, CU_JIT_INPUT_PTX, const_cast<char*>(ptx), std::strlen(ptx) + 1,
                             "devbuf", 0U, nullptr, nullptr);
  void* start = nullptr;
  std::size_t size = 0;
  cuda::driver.link(raw, &start, &size);
  return {static_cast<std::byte*>(start), static_cast<std::byte*>(start) + size};
}

}  // namespace

void ptx_compilation::start() noexcept {
  if (started_.exchange(true)) return;
  ++per_process<running_compilations>().count;
  // Once finish_all() may have run, nobody would wait for a thread.
  if (process_exiting) return run();
  try {
    std::thread([this] { run(); }).detach();
  } catch (const std::exception&) {
    run();
  }
}

void ptx_compilation::run() noexcept {
  try {
    const cuda::relaxed_capture_scope scope(context_);
    cubin_ = link_ptx(cuda::kernel_ptx());
  } catch (...) {
    problem_ = std::current_exception();
  }
  done_ = true;
  --per_process<running_compilations>().count;
}

const void* ptx_compilation::cubin() const {
  if (problem_) std::rethrow_exception(problem_);
  return cubin_.data();
}

void ptx_compilation::finish_all() noexcept {
  wait_until(never_cancel, [] { return per_process<running_compilations>().count == 0; });
}

}  // namespace devbuf::kernels
