#include "core/array/conversion.hpp"

#include <algorithm>
#include <array>
#include <string_view>

namespace devbuf {

scalar scalar_of(const dtype& type) noexcept {
  // The names are in the order of `scalar`'s values.
  constexpr std::array<std::string_view, 16> names{
      "",        "bool",   "uint8",   "int8",     "float8_e4m3fn", "float8_e5m2",
      "uint16",  "int16",  "float16", "bfloat16", "uint32",        "int32",
      "float32", "uint64", "int64",   "float64"};
  const named_dtype* const row = type.swapped ? nullptr : find_named(type);
  const auto* const found = row ? std::ranges::find(names, row->name) : names.end();
  return found == names.end() ? scalar::none : static_cast<scalar>(found - names.begin());
}

}  // namespace devbuf
