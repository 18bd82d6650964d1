#include "core/array/struct_format.hpp"

#include <algorithm>
#include <cstring>
#include <optional>

namespace devbuf {
namespace {

using enum element;

// The type of one code, or an item size of 0. `native` selects the platform's sizes.
constexpr dtype type_of(char code, bool native) {
  const auto sized = [](element kind, std::size_t size) {
    return dtype{.itemsize = size, .kind = kind};
  };
  // clang-format off
  switch (code) {
    case '?': return sized(boolean, 1);
    case 'b': return sized(signed_int, 1);
    case 'B': return sized(unsigned_int, 1);
    case 'h': return sized(signed_int, 2);
    case 'H': return sized(unsigned_int, 2);
    case 'i': return sized(signed_int, 4);
    case 'I': return sized(unsigned_int, 4);
    case 'l': return sized(signed_int, native ? sizeof(long) : 4);
    case 'L': return sized(unsigned_int, native ? sizeof(long) : 4);
    case 'q': case 'n': return sized(signed_int, 8);
    case 'Q': case 'N': case 'P': return sized(unsigned_int, 8);
    case 'e': return sized(real, 2);
    case 'f': return sized(real, 4);
    case 'd': return sized(real, 8);
    case 'g': return sized(real, sizeof(long double));
    case 'F': return sized(complex, 8);
    case 'D': return sized(complex, 16);
    case 'G': return sized(complex, 2 * sizeof(long double));
    case 'c': case 's': return sized(bytes, 1);
    case 'u': case 'w': return sized(text, 4);
    case 'x': return sized(opaque, 1);
    default: return sized(opaque, 0);
  }
  // clang-format on
}

// A recursive-descent parser for one format string.
class format_reader {
 public:
  format_reader(const char* format, bool aligned) : at_(format), aligned_(aligned) {}

  // Reads fields up to the end of the text or of the record. A lone field outside a record gives
  // its own type. `start` is this record's offset in the whole item, from which NumPy counts
  // alignment.
  std::optional<dtype> read_fields(int depth, std::size_t start = 0) {
    record_fields fields;
    std::size_t offset = 0;
    std::optional<dtype> only;
    for (bool first = true; *at_ != '\0' && *at_ != '}'; first = false) {
      std::size_t count = read_prefix();
      const std::optional<dtype> field = read_type(count, depth, start + offset);
      if (!field) return {};
      offset += -(start + offset) % alignment(*field);
      fields.add(offset, *field, count);
      offset += count * field->itemsize;
      only = first && count == 1 && depth == 0 ? field : std::nullopt;
      skip_name();
      while (at_space()) ++at_;
    }
    return only ? only : fields.finish(offset);
  }

 private:
  static constexpr int deepest = 32;

  bool at_digit() const { return *at_ >= '0' && *at_ <= '9'; }

  bool at_space() const { return *at_ == ' ' || (*at_ >= '\t' && *at_ <= '\r'); }

  std::size_t read_number() {
    std::size_t value = 0;
    while (at_digit()) value = value * 10 + static_cast<std::size_t>(*at_++ - '0');
    return value;
  }

  // Reads the byte order and the shape of a subarray, which may come in either order. Returns the
  // number of elements in that shape.
  std::size_t read_prefix() {
    std::size_t count = 1;
    while (true) {
      if (std::string_view("@=<>!^").find(*at_) != std::string_view::npos) {
        order_ = *at_++;
      } else if (*at_ == '(' || *at_ == ',') {
        ++at_;
        count *= read_number();
      } else if (*at_ == ')' || at_space()) {
        ++at_;
      } else {
        return count;
      }
    }
  }

  std::optional<dtype> read_type(std::size_t& count, int depth, std::size_t start) {
    const std::size_t repeat = at_digit() ? read_number() : 1;
    if (at_[0] == 'T' && at_[1] == '{') {
      at_ += 2;
      count *= repeat;
      const auto inner = depth < deepest ? read_fields(depth + 1, start) : std::nullopt;
      if (!inner || *at_ != '}') return {};
      ++at_;
      return inner;
    }
    const bool pair = *at_ == 'Z';
    if (pair) ++at_;
    dtype type = type_of(*at_, order_ == '@' || order_ == '^');
    if (type.itemsize == 0 || (pair && type.kind != real)) return {};
    ++at_;
    if (pair) type = {.itemsize = 2 * type.itemsize, .kind = complex};
    type.swapped = (order_ == '>' || order_ == '!') && type.itemsize > 1;
    const bool is_string = type.kind == bytes || type.kind == text || type.kind == opaque;
    (is_string ? type.itemsize : count) *= repeat;
    return type;
  }

  std::size_t alignment(const dtype& field) const {
    if (order_ != '@' || !aligned_) return 1;
    if (field.kind == text) return 4;
    if (field.kind == bytes || field.kind == opaque || field.kind == record) return 1;
    return field.kind == complex ? field.itemsize / 2 : field.itemsize;
  }

  void skip_name() {
    if (*at_ != ':') return;
    do ++at_;
    while (*at_ != '\0' && *at_ != ':');
    if (*at_ == ':') ++at_;
  }

  const char* at_;
  bool aligned_;
  char order_ = '@';
};

bool holds_objects(const char* format) {
  bool in_name = false;
  for (; *format != '\0'; ++format) {
    if (*format == ':') in_name = !in_name;
    if (*format == 'O' && !in_name) return true;
  }
  return false;
}

}  // namespace

dtype parse_struct_format(const char* format, std::size_t itemsize) {
  if (!format) format = "B";
  if (format[0] != '\0' && format[1] == '\0') [[likely]] {
    const dtype type = type_of(format[0], true);
    // A "c" is how ctypes spells a byte.
    if (type.itemsize == itemsize && itemsize != 0) return format[0] == 'c' ? dtype{} : type;
  }
  if (holds_objects(format)) refuse_objects();
  const dtype unknown{.itemsize = itemsize, .kind = opaque};
  dtype type = format_reader(format, true).read_fields(0).value_or(unknown);
  // NumPy's scalars claim native alignment even for a packed record, so try again without it.
  if (type.itemsize > itemsize)
    type = format_reader(format, false).read_fields(0).value_or(unknown);
  if (type.kind == bytes && type.itemsize == 1 && !std::strchr(format, 's'))
    type = {};  // ctypes spells a byte as "c"
  // A record's format may leave out the padding at its end.
  if (type.kind == record) type.itemsize = itemsize;
  return type.itemsize == itemsize ? type : unknown;
}

}  // namespace devbuf
