// Permuted copies of host memory, one cache-sized box at a time, on the calling thread.
#pragma once

#include <cstddef>

#include "core/host_copy/host_conversion.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

// Does the portion of a whole piece that the positions from `begin` to `end` stand for. The
// portions of ranges that cover the piece cover it too, but are not those very bytes. Returns
// false, having done nothing, for a piece that is quicker to copy row by row.
bool try_copy_boxes(const strided_piece& part, std::size_t begin, std::size_t end, stores how,
                    host_converter& converter) noexcept;

}  // namespace devbuf
