// Permuted copies of host memory, one cache-sized box at a time, on the calling thread.
#pragma once

#include <cstddef>

#include "core/host_copy/host_conversion.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

// Copies some of a piece's boxes: the same fraction of them as `begin` to `end` is of its bytes. So
// ranges that cover the piece copy all of it, though no range copies exactly its own bytes. Returns
// false, having done nothing, for a piece that is quicker to copy row by row.
bool try_copy_boxes(const strided_piece& part, std::size_t begin, std::size_t end, stores how,
                    host_converter& converter) noexcept;

}  // namespace devbuf
