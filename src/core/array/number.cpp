#include "core/array/number.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/base/error.hpp"

namespace devbuf {
namespace {

[[noreturn]] void refuse_kind(const char* number, const dtype& type) {
  fail(failure::type, number, " cannot be stored as ", dtype_name(type),
       "; pass bytes or a NumPy scalar to repeat its bits");
}

[[noreturn]] void refuse_range(double value, const dtype& type) {
  std::array<char, 32> digits{};
  const char* const end = std::to_chars(digits.begin(), digits.end(), value).ptr;
  fail(failure::overflow, std::string_view(digits.data(), end), " is out of range for ",
       dtype_name(type));
}

// Encodes a value as a narrow float, rounding to nearest with ties to even.
std::uint32_t narrow(double value, const dtype& type, const float_format& format, rounding rule) {
  const int mantissa = format.mantissa_bits;
  const std::uint32_t sign_bit = 1U << (format.exponent_bits + mantissa);
  const std::uint32_t sign = std::signbit(value) ? sign_bit : 0;
  const std::uint32_t infinity = sign_bit - (1U << mantissa);
  const bool ieee = format.style == specials::ieee;
  if (std::isnan(value)) {
    if (format.style == specials::unsigned_zero) return sign_bit;
    return sign | (ieee ? infinity | 1U << (mantissa - 1) : sign_bit - 1);
  }
  if (std::isinf(value)) {
    if (!ieee) refuse_range(value, type);
    return sign | infinity;
  }

  // Subnormals share the lowest exponent, and a mantissa that rounds up carries into the next.
  const int lowest = 1 - format.bias;
  const int exponent = value == 0 ? lowest : std::max(std::ilogb(value), lowest);
  const double steps = std::nearbyint(std::ldexp(std::fabs(value), mantissa - exponent));
  const double code = std::ldexp(exponent - lowest, mantissa) + steps;
  const std::uint32_t first_special =
      ieee ? infinity : sign_bit - (format.style == specials::finite ? 1 : 0);
  if (code >= first_special) {
    if (!ieee || rule == rounding::torch) refuse_range(value, type);
    return sign | infinity;
  }
  if (code == 0 && format.style == specials::unsigned_zero) return 0;
  return sign | static_cast<std::uint32_t>(code);
}

void store_real(std::byte* out, const dtype& type, double value, rounding rule) {
  if (type.itemsize == sizeof(double)) {
    std::memcpy(out, &value, sizeof value);
  } else if (type.itemsize == sizeof(long double)) {
    const long double wide = value;
    std::memset(out, 0, sizeof wide);
    std::memcpy(out, &wide,
                std::numeric_limits<long double>::digits == 64
                    ? 10
                    : sizeof wide);  // x87 leaves padding unset
  } else {
    const named_dtype* const row = find_named(type);
    if (!row || row->floats.style == specials::none) refuse_kind("a plain number", type);
    const std::uint32_t code = narrow(value, type, row->floats, rule);
    std::memcpy(out, &code, type.itemsize);
  }
  if (type.swapped) std::reverse(out, out + type.itemsize);
}

}  // namespace

bool takes_reals(const dtype& type) noexcept {
  return type.kind == element::real || type.kind == element::extension ||
         type.kind == element::complex;
}

void encode_integer(pattern& out, const dtype& type, bool negative, std::uint64_t magnitude,
                    rounding rule) {
  if (takes_reals(type)) {
    const std::size_t part = type.itemsize / (type.kind == element::complex ? 2 : 1);
    const double value = rule == rounding::torch && part <= sizeof(float)
                             ? static_cast<float>(magnitude)
                             : static_cast<double>(magnitude);
    return encode_real(out, type, negative ? -value : value, rule);
  }
  const bool is_signed = type.kind == element::signed_int || type.kind == element::datetime ||
                         type.kind == element::timedelta;
  if (!is_signed && type.kind != element::unsigned_int && type.kind != element::boolean) {
    refuse_kind("an int", type);
  }
  const std::size_t bits = type.kind == element::boolean ? 1 : 8 * type.itemsize;
  const std::uint64_t highest = UINT64_MAX >> (64 - bits + (is_signed ? 1 : 0));
  const std::uint64_t lowest = is_signed ? highest + 1 : 0;
  if (magnitude > (negative ? lowest : highest)) {
    fail(failure::overflow, negative ? "-" : "", magnitude, " is out of range for ",
         dtype_name(type), " (", is_signed ? "-" : "", lowest, " to ", highest, ")");
  }
  out.assign(negative ? -magnitude : magnitude);
  std::byte* const item = out.reset(type.itemsize);
  if (type.swapped) std::reverse(item, item + type.itemsize);
}

void encode_real(pattern& out, const dtype& type, double value, rounding rule) {
  if (!takes_reals(type)) refuse_kind("a float", type);
  if (type.kind == element::complex) return encode_complex(out, type, value, 0, rule);
  store_real(out.reset(type.itemsize), type, value, rule);
}

void encode_complex(pattern& out, const dtype& type, double real, double imag, rounding rule) {
  if (type.kind != element::complex) refuse_kind("a complex number", type);
  const dtype part{.itemsize = type.itemsize / 2, .kind = element::real, .swapped = type.swapped};
  std::byte* const item = out.reset(type.itemsize);
  store_real(item, part, real, rule);
  store_real(item + part.itemsize, part, imag, rule);
}

}  // namespace devbuf
