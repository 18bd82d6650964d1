// Which element types may be converted to which. docs/reference/api.md states the rule to users.
#pragma once

#include "core/array/dtype.hpp"
#include "core/array/item_conversion.hpp"

namespace devbuf {

// Gives `none` for a type that cannot be converted, and for a foreign byte order.
scalar scalar_of(const dtype& type) noexcept;

// The number of bits up to which the type holds every whole number.
constexpr u32 exact_bits(scalar type) noexcept {
  switch (type) {
    case scalar::boolean: return 1;
    case scalar::float8_e5m2: return 3;
    case scalar::float8_e4m3fn: return 4;
    case scalar::bfloat16: return 8;
    case scalar::float16: return 11;
    case scalar::float32: return 24;
    case scalar::float64: return 53;
    default: return 8 * size_of(type) - (is_signed_integer(type) ? 1 : 0);
  }
}

constexpr bool is_allowed(conversion how) noexcept {
  using enum scalar;
  const auto [to, from] = how;
  if (to == from || to == none || from == none) return false;
  if (!is_float(from)) {
    const bool keeps_sign = !is_signed_integer(from) || is_signed_integer(to) || is_float(to);
    return keeps_sign && exact_bits(to) >= exact_bits(from);
  }
  if (!is_float(to) || size_of(to) == 1) return false;
  return size_of(from) == 1 || to == float32 || from == float32 || size_of(to) == size_of(from);
}

}  // namespace devbuf
