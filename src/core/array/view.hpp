// The description of an array: where its bytes are and how they are laid out. It owns nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/array/dtype.hpp"
#include "core/array/memory_kind.hpp"
#include "core/array/number.hpp"
#include "core/base/address.hpp"
#include "core/base/small_vector.hpp"

namespace devbuf {

inline constexpr std::size_t most_dimensions = 64;

// A view describes an operand in one way, whichever protocol it came by.
struct view {
  address data = 0;  // of the first element
  std::size_t nbytes = 0;
  memory_kind kind = memory_kind::unknown_host;
  std::int16_t ordinal = cpu_ordinal;
  bool readonly = false;
  bool c_contiguous = true;
  bool f_contiguous = true;
  bool untyped = false;       // raw bytes: a Buffer, or a byte container such as bytearray
  bool immutable = false;     // nothing can write it, not even queued work: a bytes object
  bool hides_fields = false;  // the gaps in its records belong to fields that it does not show
  rounding rounds = rounding::numpy;
  dtype type;
  ssize_array shape;
  ssize_array strides;  // in bytes

  // Describes a run of raw bytes. To be quick it sets only what can differ, so the view must be new
  // or have described such a run before.
  void set_bytes(address start, std::size_t size) {
    data = start;
    nbytes = size;
    untyped = true;
    if (shape.empty()) {
      shape.emplace_back(0);
      strides.emplace_back(1);
    }
    shape[0] = static_cast<std::ptrdiff_t>(size);
  }

  // Like set_bytes(), for memory that a device has allocated. On the cpu every kind is pageable.
  void set_allocated(address start, std::size_t size, memory_kind asked, int home) {
    set_bytes(start, size);
    kind = home == cpu_ordinal ? memory_kind::pageable : asked;
    ordinal = static_cast<std::int16_t>(home);
  }

  // Like set_bytes(), for some of the bytes of a C-contiguous array.
  void set_part(const view& whole, std::size_t offset, std::size_t size) {
    set_bytes(whole.data + offset, size);
    kind = whole.kind;
    ordinal = whole.ordinal;
    readonly = whole.readonly;
    immutable = whole.immutable;
    hides_fields = whole.hides_fields;
  }

  // Resets the view. This is cheaper than assigning a new one, which would move both lists.
  void reset() noexcept {
    std::destroy_at(this);
    new (this) view;
  }

  // Works out the size and the flags from the type, the shape and the strides; no strides mean C
  // order. Throws a ValueError for a layout that makes no sense or overflows.
  void measure();

  // The range from the lowest byte of any element to the highest, with the gaps between them.
  extent span() const noexcept {
    return c_contiguous ? extent{data, data + nbytes} : strided_span();
  }
  extent strided_span() const noexcept;
};

// Formats the values as Python prints a tuple.
std::string tuple_text(const ssize_array& values);

}  // namespace devbuf
