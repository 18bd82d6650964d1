#include "core/array/dtype.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "core/base/error.hpp"

namespace devbuf {
namespace {

static_assert(std::endian::native == std::endian::little);

using enum element;
using enum specials;

constexpr named_dtype plain(std::string_view name, element kind, std::size_t size, int code,
                            const char* format, float_format floats = {}) {
  return {name, {.itemsize = size, .kind = kind}, code, format, floats};
}

constexpr named_dtype narrow(std::string_view name, std::size_t size, int code,
                             float_format floats = {}) {
  return {name, {size, static_cast<std::uint32_t>(code), extension}, code, nullptr, floats};
}

// A type that DLPack can describe only with flags, or not at all. `number` is unique among them.
constexpr named_dtype padded(std::string_view name, std::size_t size, std::uint32_t number) {
  constexpr std::uint32_t beyond_dlpack = 256;
  return {name, {size, beyond_dlpack + number, extension}, -1, nullptr};
}

constexpr std::array named{
    plain("uint8", unsigned_int, 1, 1, "B"),
    plain("float32", real, 4, 2, "f", {8, 23, 127, ieee}),
    plain("float64", real, 8, 2, "d"),
    plain("float16", real, 2, 2, "e", {5, 10, 15, ieee}),
    narrow("bfloat16", 2, 4, {8, 7, 127, ieee}),
    plain("int64", signed_int, 8, 0, "l"),
    plain("int32", signed_int, 4, 0, "i"),
    plain("int16", signed_int, 2, 0, "h"),
    plain("int8", signed_int, 1, 0, "b"),
    plain("uint64", unsigned_int, 8, 1, "L"),
    plain("uint32", unsigned_int, 4, 1, "I"),
    plain("uint16", unsigned_int, 2, 1, "H"),
    plain("bool", boolean, 1, 6, "?"),
    plain("float128", real, 16, -1, "g"),
    plain("complex32", complex, 4, 5, nullptr),
    plain("complex64", complex, 8, 5, "Zf"),
    plain("complex128", complex, 16, 5, "Zd"),
    plain("complex256", complex, 32, -1, "Zg"),
    narrow("float8_e3m4", 1, 7, {3, 4, 3, ieee}),
    narrow("float8_e4m3", 1, 8, {4, 3, 7, ieee}),
    narrow("float8_e4m3b11fnuz", 1, 9, {4, 3, 11, unsigned_zero}),
    narrow("float8_e4m3fn", 1, 10, {4, 3, 7, finite}),
    narrow("float8_e4m3fnuz", 1, 11, {4, 3, 8, unsigned_zero}),
    narrow("float8_e5m2", 1, 12, {5, 2, 15, ieee}),
    narrow("float8_e5m2fnuz", 1, 13, {5, 2, 16, unsigned_zero}),
    narrow("float8_e8m0fnu", 1, 14),
    narrow("float4_e2m1fn_x2", 1, 17),
    padded("float4_e2m1fn", 1, 0),
    padded("float6_e2m3fn", 1, 1),
    padded("float6_e3m2fn", 1, 2),
    padded("float8_e5m3fnu", 1, 3),
    padded("int1", 1, 4),
    padded("int2", 1, 5),
    padded("int4", 1, 6),
    padded("uint1", 1, 7),
    padded("uint2", 1, 8),
    padded("uint4", 1, 9),
    padded("bcomplex32", 4, 10),
    padded("float6_e2m3fn_x4", 3, 11),
    padded("float6_e3m2fn_x4", 3, 12),
};

template <class Test>
const named_dtype* find_if(Test test) noexcept {
  const auto* const found = std::ranges::find_if(named, test);
  return found == named.end() ? nullptr : found;
}

// For a datetime or a timedelta, the low four bits of dtype::detail index this list, and the bits
// above them hold the multiple: the 10 of "datetime64[10ms]".
constexpr std::array<std::string_view, 14> time_units{"",  "Y",  "M",  "W",  "D",  "h",  "m",
                                                      "s", "ms", "us", "ns", "ps", "fs", "as"};
constexpr std::uint32_t unit_bits = 4;

bool is_time(element kind) { return kind == datetime || kind == timedelta; }

std::string time_suffix(std::uint32_t detail) {
  if (detail == 0) return "";
  const std::uint32_t multiple = detail >> unit_bits;
  return concat("[", multiple == 1 ? "" : concat(multiple), time_units[detail % (1U << unit_bits)],
                "]");
}

std::optional<std::uint32_t> take_number(std::string_view& text) {
  std::uint32_t value = 0;
  const auto [end, problem] = std::from_chars(text.begin(), text.end(), value);
  if (problem != std::errc()) return {};
  text = {end, text.end()};
  return value;
}

std::optional<dtype> parse_time(element kind, std::string_view suffix) {
  if (suffix.empty()) return dtype{.itemsize = 8, .kind = kind};
  if (suffix.size() < 3 || suffix.front() != '[' || suffix.back() != ']') return {};
  suffix = suffix.substr(1, suffix.size() - 2);
  const std::uint32_t multiple = take_number(suffix).value_or(1);
  const auto* const unit = std::find(time_units.begin() + 1, time_units.end(), suffix);
  if (unit == time_units.end() || multiple >> (32 - unit_bits) != 0) return {};
  return dtype{8, multiple << unit_bits | static_cast<std::uint32_t>(unit - time_units.begin()),
               kind};
}

std::optional<dtype> parse_native(std::string_view text) {
  if (text.empty()) return {};
  if (text.front() == 'O') refuse_objects();
  const auto kind = static_cast<element>(text.front());
  text.remove_prefix(1);
  const auto size = take_number(text);
  if (!size) return {};
  if (is_time(kind)) return size == 8U ? parse_time(kind, text) : std::nullopt;
  if (!text.empty()) return {};
  const dtype type{.itemsize = std::size_t{*size} * (kind == element::text ? 4 : 1), .kind = kind};
  const bool any_size = kind == opaque || kind == bytes || kind == element::text;
  return any_size || find_named(type) ? std::optional(type) : std::nullopt;
}

bool has_byte_order(const dtype& type) {
  return type.itemsize > 1 && type.kind != opaque && type.kind != bytes && type.kind != record &&
         type.kind != extension;
}

}  // namespace

const named_dtype* find_named(const dtype& type) noexcept {
  const dtype native{type.itemsize, type.detail, type.kind};
  return find_if([&](const named_dtype& row) { return row.type == native; });
}

const named_dtype* find_named(std::string_view name) noexcept {
  return find_if([&](const named_dtype& row) { return row.name == name; });
}

const named_dtype* find_dlpack(int code, std::size_t itemsize) noexcept {
  return find_if([&](const named_dtype& row) {
    return row.dlpack_code == code && row.type.itemsize == itemsize;
  });
}

std::string dtype_name(const dtype& type) {
  if (type.swapped) return typestr(type);
  if (is_time(type.kind)) {
    return (type.kind == datetime ? "datetime64" : "timedelta64") + time_suffix(type.detail);
  }
  const named_dtype* const row = find_named(type);
  return row ? std::string(row->name) : typestr(type);
}

std::string typestr(const dtype& type) {
  const bool known =
      type.kind != record && type.kind != extension && (type.kind != complex || type.itemsize != 4);
  if (!known) return concat("|V", type.itemsize);
  const char* const native = has_byte_order(type) ? "<" : "|";
  return concat(type.swapped ? ">" : native, std::string(1, static_cast<char>(type.kind)),
                type.kind == text ? type.itemsize / 4 : type.itemsize,
                is_time(type.kind) ? time_suffix(type.detail) : "");
}

std::string buffer_format(const dtype& type) {
  const char* const order = type.swapped ? ">" : "";
  // Without a name, "x" is padding, which NumPy does not copy.
  if (type.kind == opaque || type.kind == record) return concat("T{", type.itemsize, "x:bytes:}");
  if (type.kind == bytes) return concat(type.itemsize, "s");
  if (type.kind == text) return concat(order, type.itemsize / 4, "w");
  const named_dtype* const row = find_named(type);
  if (!row || !row->format) return "";
  // With an explicit byte order "l" means four bytes, so eight must be spelt "q".
  if (type.swapped && type.itemsize == 8 && type.kind == signed_int) return ">q";
  if (type.swapped && type.itemsize == 8 && type.kind == unsigned_int) return ">Q";
  return concat(order, row->format);
}

std::optional<dtype> parse_typestr(std::string_view text) {
  const bool big = text.starts_with('>');
  if (text.find_first_of("<>|=") == 0) text.remove_prefix(1);
  auto type = parse_native(text);
  if (type) type->swapped = big && has_byte_order(*type);
  return type;
}

std::optional<dtype> parse_dtype(std::string_view text) {
  if (const named_dtype* const row = find_named(text)) return row->type;
  if (text == "object") refuse_objects();
  if (text.starts_with("datetime64")) return parse_time(datetime, text.substr(10));
  if (text.starts_with("timedelta64")) return parse_time(timedelta, text.substr(11));
  return parse_typestr(text);
}

dtype dtype_named(std::string_view text) {
  if (const auto known = parse_dtype(text)) return *known;
  fail(failure::type, "unknown dtype '", text, "'; use a name such as 'float32', or '<f4'");
}

dtype extension_type(std::string_view name, std::size_t itemsize) noexcept {
  const named_dtype* const row = find_named(name);
  if (row && row->type.kind == extension && row->type.itemsize == itemsize) return row->type;
  // The top bit keeps a hash apart from the numbers of the named types.
  return {itemsize, static_cast<std::uint32_t>(std::hash<std::string_view>()(name)) | 1U << 31,
          extension};
}

void refuse_objects() {
  fail(failure::type, "an array of Python objects holds pointers, not data; convert it first");
}

void record_fields::add(std::size_t offset, const dtype& field, std::size_t count) noexcept {
  if (field.kind == opaque) return;  // padding
  // An inner record's size stays out of the hash, because the protocols disagree on it: NumPy's
  // descr counts the padding at its end, and a buffer format does not.
  const std::size_t size = field.kind == record ? 0 : field.itemsize;
  std::uint64_t mixed = 0;
  for (const std::size_t part :
       {offset, count, size, std::size_t{field.detail}, static_cast<std::size_t>(field.kind),
        static_cast<std::size_t>(field.swapped)}) {
    mixed = std::rotl((mixed ^ part) * 0x9E3779B97F4A7C15, 29);
  }
  hash_ += static_cast<std::uint32_t>(mixed ^ (mixed >> 32));
}

dtype record_fields::finish(std::size_t itemsize) const noexcept {
  return {itemsize, hash_, hash_ == 0 ? opaque : record};
}

}  // namespace devbuf
