// The compiled kernels. embed_kernels.py generates the definitions at build time.
#pragma once

namespace devbuf::cuda {

const char* kernel_ptx() noexcept;

// Machine code for exactly that compute capability, given as 10 * major + minor, or null.
const char* kernel_cubin(int architecture) noexcept;

}  // namespace devbuf::cuda
