// Element types, as far as a library that only moves bytes must know them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace devbuf {

// The value of each kind is its letter in NumPy's type strings, where it has one.
enum class element : char {
  opaque = 'V',
  boolean = 'b',
  signed_int = 'i',
  unsigned_int = 'u',
  real = 'f',
  complex = 'c',
  timedelta = 'm',
  datetime = 'M',
  bytes = 'S',
  text = 'U',
  extension = 'E',  // what NumPy itself lacks: bfloat16, and the types of 8 bits and fewer
  record = 'T',
};

// An element type. Two dtypes that are equal describe the same bytes.
struct dtype {
  std::size_t itemsize = 1;
  // Tells apart types of one kind and size: an extension type's number, the unit of a time,
  // a hash of a record's fields.
  std::uint32_t detail = 0;
  element kind = element::unsigned_int;
  bool swapped = false;  // big-endian
  // This fills what would be padding. With padding, the compiler copies a dtype as two overlapping
  // moves, and the CPU then stalls on the next read of it.
  std::uint16_t unused = 0;

  friend bool operator==(const dtype&, const dtype&) = default;

  // Whether the type is void or uint8, which a copy treats as raw bytes that match any other type.
  bool raw() const noexcept { return kind == element::opaque || *this == dtype{}; }
};

enum class specials : std::uint8_t {
  ieee,           // infinities and NaNs
  finite,         // no infinity; the all-ones code is NaN
  unsigned_zero,  // no infinity; the code of -0 is NaN
  none,           // no rounding rule that libraries agree on
};

// How a binary floating-point type encodes its values.
struct float_format {
  int exponent_bits = 0;
  int mantissa_bits = 0;
  int bias = 0;
  specials style = specials::none;
};

struct named_dtype {
  std::string_view name;
  dtype type;
  int dlpack_code;     // -1 if DLPack has no such type
  const char* format;  // its code in the buffer protocol, or null
  float_format floats = {};
};

// The find functions give null for a type without a name. Byte order is ignored.
const named_dtype* find_named(const dtype& type) noexcept;
const named_dtype* find_named(std::string_view name) noexcept;
const named_dtype* find_dlpack(int code, std::size_t itemsize) noexcept;

// The type's name if it has one, and otherwise its type string.
std::string dtype_name(const dtype& type);

// NumPy's type string, such as "<f4". A type that NumPy lacks is given as void.
std::string typestr(const dtype& type);

// The type's format in the buffer protocol, or empty if that has no code for it.
std::string buffer_format(const dtype& type);

// Reads a NumPy type string. The result is empty for any other text, except that the type of Python
// objects is a TypeError.
std::optional<dtype> parse_typestr(std::string_view text);

// Like parse_typestr(), but also takes a name such as "float32".
std::optional<dtype> parse_dtype(std::string_view text);

// Like parse_dtype(), but text that names no type is a TypeError.
dtype dtype_named(std::string_view text);

// A type that another package has added to NumPy. One that devbuf does not know equals only itself.
dtype extension_type(std::string_view name, std::size_t itemsize) noexcept;

[[noreturn]] void refuse_objects();

// Hashes a record's fields, so that the same record compares equal whichever protocol described it.
class record_fields {
 public:
  void add(std::size_t offset, const dtype& field, std::size_t count) noexcept;
  dtype finish(std::size_t itemsize) const noexcept;

 private:
  std::uint32_t hash_ = 0;
};

}  // namespace devbuf
