// Stores a plain number as one item of an element type.
#pragma once

#include <cstdint>

#include "core/array/dtype.hpp"
#include "core/array/pattern.hpp"

namespace devbuf {

// The library whose way of rounding to a narrow float is followed.
enum class rounding : std::uint8_t {
  numpy,  // too large a value becomes infinite
  torch,  // too large a value is an error
};

// The encoders throw an OverflowError for a value out of range, and a TypeError for a type that
// cannot take such a number.
void encode_integer(pattern& out, const dtype& type, bool negative, std::uint64_t magnitude,
                    rounding rule);
void encode_real(pattern& out, const dtype& type, double value, rounding rule);
void encode_complex(pattern& out, const dtype& type, double real, double imag, rounding rule);

bool takes_reals(const dtype& type) noexcept;

}  // namespace devbuf
