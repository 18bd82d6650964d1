// NVTX ranges, by which Nsight Systems shows each operation.
#pragma once

#include "core/plan/observer.hpp"

namespace devbuf::cuda {

// The hooks are null unless the process was started under a profiler. This loads nothing.
observation::range_hooks nvtx_ranges() noexcept;

}  // namespace devbuf::cuda
