// Converts one element. The CPU and the GPU both run this code, and so give the same bits. NVRTC
// has no standard headers, so this includes none.
//
// Rounding is to nearest even, and subnormals are kept. A NaN keeps its sign and as much of its
// payload as fits. Nothing branches on a value, so that a compiler can vectorise the conversions.
#pragma once

namespace devbuf {

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

// The element types that can be converted.
enum class scalar : unsigned char {
  none,
  boolean,
  uint8,
  int8,
  float8_e4m3fn,
  float8_e5m2,
  uint16,
  int16,
  float16,
  bfloat16,
  uint32,
  int32,
  float32,
  uint64,
  int64,
  float64,
};

// A plain copy moves single bytes, so that is the size of `none`.
constexpr u32 size_of(scalar type) {
  return type >= scalar::uint64 ? 8 : type >= scalar::uint32 ? 4 : type >= scalar::uint16 ? 2 : 1;
}

constexpr bool is_float(scalar type) {
  return type == scalar::float8_e4m3fn || type == scalar::float8_e5m2 || type == scalar::float16 ||
         type == scalar::bfloat16 || type == scalar::float32 || type == scalar::float64;
}

constexpr bool is_signed_integer(scalar type) {
  return type == scalar::int8 || type == scalar::int16 || type == scalar::int32 ||
         type == scalar::int64;
}

// What a copy does to each element. The default is a plain copy.
struct conversion {
  scalar to = scalar::none;
  scalar from = scalar::none;

  constexpr explicit operator bool() const { return to != scalar::none; }
};

constexpr bool operator==(conversion a, conversion b) { return a.to == b.to && a.from == b.from; }

// The unsigned integer that holds an element's bits.
template <u32 Size>
struct item_bits;
template <>
struct item_bits<1> {
  using type = unsigned char;
};
template <>
struct item_bits<2> {
  using type = unsigned short;
};
template <>
struct item_bits<4> {
  using type = u32;
};
template <>
struct item_bits<8> {
  using type = u64;
};
template <u32 Size>
using bits_of = typename item_bits<Size>::type;

namespace items {

constexpr u32 sign32 = 0x80000000;
constexpr u32 infinity32 = 0x7F800000;
constexpr u32 quiet32 = 0x00400000;
constexpr u32 least_normal16 = 113U << 23;  // the smallest normal float16, as a float32

template <class To, class From>
inline To reinterpret(From value) {
#ifdef __CUDA_ARCH__
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
#else
  return __builtin_bit_cast(To, value);
#endif
}

template <class Bits>
inline Bits choose(bool first, Bits a, Bits b) {
  const Bits mask = -static_cast<Bits>(first);
  return (a & mask) | (b & ~mask);
}

// The conversions take and give bits. A GPU's float16 instructions differ from them only in NaNs.

inline u32 float32_from_float16(u32 half) {
  const u32 moved = (half & 0x7FFF) << 13;
  const u32 special = moved | infinity32 | choose(moved > 0x7C00U << 13, quiet32, 0U);
#ifdef __CUDA_ARCH__
  u32 number;
  asm("{.reg .f32 t; cvt.f32.f16 t, %1; mov.b32 %0, t;}"
      : "=r"(number)
      : "h"(static_cast<unsigned short>(half)));
#else
  const u32 normal = moved + (112U << 23);
  const auto subnormal = reinterpret<u32>(reinterpret<float>(moved + least_normal16) -
                                          reinterpret<float>(least_normal16));
  const u32 number = choose(moved < 1U << 23, subnormal, normal);
#endif
  return (half & 0x8000) << 16 | choose(moved >= 0x7C00U << 13, special, number);
}

inline u32 float16_from_float32(u32 single) {
  const u32 size = single & ~sign32;
#ifdef __CUDA_ARCH__
  unsigned short rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(reinterpret<float>(size)));
  const u32 number = rounded;
#else
  const u32 normal = (size - (112U << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  // The last place of 0.5 is float16's smallest step, so this addition does the rounding.
  const u32 subnormal = reinterpret<u32>(reinterpret<float>(size) + 0.5F) - reinterpret<u32>(0.5F);
  const u32 number = choose(size < least_normal16, subnormal, normal < 0x7C00 ? normal : 0x7C00);
#endif
  return (single >> 16 & 0x8000) | choose(size > infinity32, 0x7E00 | (size >> 13 & 0x3FF), number);
}

inline u32 bfloat16_from_float32(u32 single) {
  return choose((single & ~sign32) > infinity32, single | quiet32,
                single + 0x7FFF + (single >> 16 & 1)) >>
         16;
}

inline u32 float32_from_e4m3fn(u32 byte) {
  // Read as a float16, the same fields give a number that is 256 times too small.
  const auto size =
      reinterpret<u32>(reinterpret<float>(float32_from_float16((byte & 0x7F) << 7)) * 256.0F);
  return (byte & 0x80) << 24 | choose((byte & 0x7F) == 0x7F, infinity32 | quiet32, size);
}

// Processors differ in what they make of a NaN, so the float64 conversions build NaNs themselves.

inline u64 float64_from_float32(u32 single) {
  const u64 nan = u64{single & sign32} << 32 | 0x7FF8000000000000 | u64{single & 0x7FFFFF} << 29;
  return choose((single & ~sign32) > infinity32, nan,
                reinterpret<u64>(static_cast<double>(reinterpret<float>(single))));
}

inline u32 float32_from_float64(u64 wide) {
  const auto rounded = reinterpret<u32>(static_cast<float>(reinterpret<double>(wide)));
  const u32 nan = (static_cast<u32>(wide >> 32) & sign32) | infinity32 | quiet32 |
                  (static_cast<u32>(wide >> 29) & 0x7FFFFF);
  return choose((rounded & ~sign32) > infinity32, nan, rounded);
}

// The value of a bool or an integer. A uint32 above INT_MAX wraps.
inline int integer_in(scalar from, u32 bits) {
  switch (from) {
    case scalar::boolean: return bits != 0 ? 1 : 0;
    case scalar::int8: return static_cast<signed char>(bits);
    case scalar::int16: return static_cast<short>(bits);
    default: return static_cast<int>(bits);
  }
}

// The result is exact for every type that may be converted to a float32 or to a narrower float.
inline u32 float32_from(scalar from, u32 bits) {
  switch (from) {
    case scalar::float32: return bits;
    case scalar::bfloat16: return bits << 16;
    case scalar::float16: return float32_from_float16(bits);
    case scalar::float8_e5m2: return float32_from_float16(bits << 8);
    case scalar::float8_e4m3fn: return float32_from_e4m3fn(bits);
    default: return reinterpret<u32>(static_cast<float>(integer_in(from, bits)));
  }
}

// Converts to a type of at most four bytes.
inline u32 convert_narrow(conversion how, u32 bits) {
  const u32 single = float32_from(how.from, bits);
  switch (how.to) {
    case scalar::float32: return single;
    case scalar::bfloat16: return bfloat16_from_float32(single);
    case scalar::float16: return float16_from_float32(single);
    // Only a bool becomes a float8.
    case scalar::float8_e4m3fn: return choose(bits != 0, 0x38U, 0U);
    case scalar::float8_e5m2: return choose(bits != 0, 0x3CU, 0U);
    default: return static_cast<u32>(integer_in(how.from, bits));
  }
}

inline u64 convert_wide(conversion how, u32 bits) {
  if (is_float(how.from)) return float64_from_float32(float32_from(how.from, bits));
  if (how.from == scalar::uint32) {
    return how.to == scalar::float64 ? reinterpret<u64>(static_cast<double>(bits)) : bits;
  }
  const int value = integer_in(how.from, bits);
  return how.to == scalar::float64 ? reinterpret<u64>(static_cast<double>(value))
                                   : static_cast<u64>(i64{value});
}

}  // namespace items

// The argument and the result are an element's bits. The argument is extended with zeros, and bits
// of the result beyond the element's size mean nothing.
inline u64 convert_item(conversion how, u64 bits) {
  if (how.from == scalar::float64) return items::float32_from_float64(bits);
  return size_of(how.to) == 8 ? items::convert_wide(how, static_cast<u32>(bits))
                              : items::convert_narrow(how, static_cast<u32>(bits));
}

}  // namespace devbuf
