// CRC-32 on the calling thread. core/array/crc_polynomial.hpp says what a remainder is.
#pragma once

#include <cstddef>

#include "core/array/crc_polynomial.hpp"
#include "core/base/address.hpp"

namespace devbuf::crc {

// What a running remainder becomes after these bytes of host memory.
u32 after_bytes(u32 remainder, address start, std::size_t size) noexcept;

// What a running remainder becomes after that many zero bytes. It takes one multiplication for each
// set bit of `size`.
u32 after_zeros(u32 remainder, std::size_t size) noexcept;

}  // namespace devbuf::crc
