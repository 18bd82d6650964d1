// Works out the CRC-32 of pieces of host memory on the workers, for either back end.
#pragma once

#include <span>

#include "core/plan/execution.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

// Brings each piece's remainder up to date. No two pieces may share a remainder.
void checksum_on_host(std::span<const checksum_piece> pieces, const execution& how);

}  // namespace devbuf
