// Lets the bus carry only dense bytes. The copy engine moves them between the host and GPU scratch,
// and a kernel rearranges or converts them between the scratch and the operand.
#pragma once

#include <span>

#include "core/plan/plan.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

// The pieces must all go the same way, and to the same kind of host memory. The call returns when a
// staged one would, or at once for pinned memory. Returns false, having done nothing, if there are
// no kernels, the stream is capturing or no scratch is to be had.
bool try_two_hops(const target& on, std::span<const two_hop_piece* const> pieces);

}  // namespace devbuf::cuda
