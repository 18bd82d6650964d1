// The CUDA back end. These are the entries of back_end_table.
#pragma once

#include "core/backend/platform.hpp"

namespace devbuf::cuda {

gpu_platform& gpus();
gpu_platform* gpus_if_present();
gpu_platform* gpus_if_started();
gpu_platform* gpus_if_in_use();

// Call this at interpreter exit. It waits for any PTX that is being compiled.
void finish_compiling() noexcept;

}  // namespace devbuf::cuda
