// The arithmetic of CRC-32, for both the CPU and the GPU. NVRTC has no standard headers, so this
// includes none.
//
// Bytes are the coefficients of a polynomial over GF(2), and the lowest bit of the first byte is
// the highest power. A u32 here is a *remainder* modulo the CRC's polynomial P in that same order:
// bit 0 stands for x^31, and bit 31 for 1. Adding is XOR.
//
// After n more bytes B, a running remainder r becomes r * x^(8n) + B * x^32. That is linear, so the
// parts of a range can be worked out apart, each from zero, and then be multiplied into place and
// added. zlib's CRC starts with all bits set, and inverts the last remainder.
#pragma once

#include "core/array/item_conversion.hpp"

namespace devbuf::crc {

constexpr u32 x_to_32 = 0xEDB88320;  // modulo P, so these are P's other terms
constexpr u32 one = 0x80000000;

// Returns value * x^times, for a small `times`.
constexpr u32 times_x(u32 value, u32 times = 1) {
  for (u32 i = 0; i < times; ++i) value = (value >> 1) ^ ((value & 1) != 0 ? x_to_32 : 0);
  return value;
}

constexpr u32 multiply(u32 a, u32 b) {
  u32 product = 0;
  for (u32 bit = 0; bit < 32; ++bit) product = times_x(product) ^ ((a >> bit & 1) != 0 ? b : 0);
  return product;
}

constexpr u32 x_to(u64 exponent) {
  u32 power = one;
  for (u32 square = times_x(one); exponent != 0; exponent >>= 1) {
    if ((exponent & 1) != 0) power = multiply(power, square);
    square = multiply(square, square);
  }
  return power;
}

// Multiplies by a constant. It cuts the other factor into digits of that many bits, and looks up
// the product of each.
template <u32 Bits>
struct product_table {
  static constexpr u32 digits = (32 + Bits - 1) / Bits;
  static constexpr u32 values = 1U << Bits;

  constexpr explicit product_table(u32 factor) {
    for (u32 i = 0; i < digits * values; ++i) {
      products[i] = multiply(i % values << (i / values * Bits), factor);
    }
  }

  // `read(first, digit)` gives products[first + digit], from wherever the table has been copied to.
  template <class Read>
  static constexpr u32 times(u32 value, Read read) {
    u32 product = 0;
    for (u32 i = 0; i < digits; ++i) product ^= read(i * values, (value >> (i * Bits)) % values);
    return product;
  }

  u32 products[digits * values] = {};
};

}  // namespace devbuf::crc
