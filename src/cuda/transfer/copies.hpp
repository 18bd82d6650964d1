// Queues copies whose two sides the GPU can reach, by driver calls or by a kernel.
#pragma once

#include "core/plan/plan.hpp"
#include "core/plan/routes.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

[[gnu::always_inline]] inline void queue_memcpy(const target& on, address dst, address src,
                                                std::size_t size) {
  if (on.into) [[unlikely]] {
    return on.into->add(route::memcpy, size,
                        [=](CUstream raw) { driver.copy(dst, src, size, raw); });
  }
  driver.copy(dst, src, size, on.raw);
  on.how.count(route::memcpy, size);
}

void queue_strided_copy(const target& on, const strided_piece& part, link over);
// Queues the pieces that do not convert. queue_conversions() takes the others.
void queue_copies(const target& on, const piece_list& pieces, link over);

// Copies a piece with long runs over the bus, and uses no SM. The stream must not be capturing.
void queue_engine_copy(const target& on, const strided_piece& part);

// Gives the copy engine the flat pieces between a file's chunk and the GPU, if it moves them faster
// than a kernel, or the kernels are not loaded. Otherwise returns false.
bool try_engine_copies(const target& on, const piece_list& pieces);

}  // namespace devbuf::cuda
