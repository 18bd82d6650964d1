// Queues the pieces that convert, of those whose two sides the GPU can reach.
#pragma once

#include <span>

#include "core/plan/plan.hpp"
#include "cuda/transfer/copies.hpp"

namespace devbuf::cuda {

// Skips the pieces that do not convert. Without kernels the CPU converts, and waits for the stream.
void queue_conversions(const target& on, std::span<const strided_piece> pieces, link over);

// Queues all of a list, whether it converts or not.
inline void queue_reachable(const target& on, const piece_list& pieces, link over) {
  queue_copies(on, pieces, over);
  if (!pieces.strided.empty()) queue_conversions(on, pieces.strided, over);
}

}  // namespace devbuf::cuda
