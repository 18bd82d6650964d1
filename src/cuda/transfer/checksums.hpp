// The route for the CRC-32 of contiguous GPU memory.
#pragma once

#include <span>

#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

// Brings each piece's remainder up to date, and so waits for the stream. Without kernels, the bytes
// go through staging memory to the CPU.
void checksum_on_gpu(const target& on, std::span<const checksum_piece> pieces);

}  // namespace devbuf::cuda
