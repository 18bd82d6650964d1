// Moves pageable memory through a ring of pinned chunks.
#pragma once

#include "core/host_copy/packed_layout.hpp"
#include "core/plan/plan.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

// Returns once the sources have been read. The last chunks may still be on their way.
void stage_uploads(const target& on, const piece_list& pieces);

// Returns once the destinations are written, and so the stream's earlier work is over.
void stage_downloads(const target& on, const piece_list& pieces);

// Queues the GPU's part of each chunk, for a transfer that does not go straight to its pieces.
class chunk_mover {
 public:
  // Packed byte `i` is at `origin + i` in pinned memory. The chunks come in order.
  virtual void move(std::size_t begin, std::size_t end, address origin) const = 0;

 protected:
  ~chunk_mover() = default;
};

// Like stage_uploads() or stage_downloads(), by the direction of `bytes`, but through `mover`.
void stage(const target& on, const packed_layout& bytes, const chunk_mover& mover);

}  // namespace devbuf::cuda
