#include "cuda/driver/nvtx.hpp"

#include <nvtx3/nvToolsExt.h>

#include <cstdlib>

namespace devbuf::cuda {
namespace {

// Making the domain loads the profiler's library.
nvtxDomainHandle_t domain() noexcept {
  static auto* const handle = nvtxDomainCreateA("devbuf");
  return handle;
}

void push_range(const char* name) noexcept {
  nvtxEventAttributes_t range{};
  range.version = NVTX_VERSION;
  range.size = sizeof range;
  range.messageType = NVTX_MESSAGE_TYPE_ASCII;
  range.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &range);
}

void pop_range() noexcept { nvtxDomainRangePop(domain()); }

}  // namespace

// A profiler names its library in this variable, which is also how NVTX itself finds it.
observation::range_hooks nvtx_ranges() noexcept {
  if (!std::getenv("NVTX_INJECTION64_PATH")) return {};
  return {push_range, pop_range};
}

}  // namespace devbuf::cuda
