// The rules that operands must meet before a byte moves.
#pragma once

#include <cstddef>

#include "core/array/view.hpp"
#include "core/base/error.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// The most pieces, layers or indices in one call.
inline constexpr std::size_t most_pieces = std::size_t{1} << 22;

void check_piece_count(std::size_t count);
void check_dimension_count(std::size_t count, const char* what);

[[gnu::always_inline]] inline void add_to_total(std::size_t& total, std::size_t size,
                                                const char* list, std::size_t index) {
  if (__builtin_add_overflow(total, size, &total)) [[unlikely]]
    refuse_piece(list, index, ": the total size overflows");
}

// A destination must be writable, and its elements may share no byte with each other or with other
// data. check_awkward_destination() is the slow half of check_destination().
void check_awkward_destination(const view& dst);
inline void check_destination(const view& dst) {
  if (dst.readonly || dst.hides_fields || !dst.c_contiguous) [[unlikely]]
    check_awkward_destination(dst);
}

// check_unmoved() throws a ValueError if resizable memory has been freed or moved. Otherwise it
// returns whether any of the memory is resizable. `owner` may be null.
[[noreturn]] void refuse_moved();
bool check_unmoved(const memory_owner* owner);
bool check_unmoved(const request& work);
// False if check_unmoved() could miss a move, so that the request must not be left to a job.
bool can_check_unmoved(const request& work) noexcept;

void check_contiguous(const view& array, const char* role);
// A view must lie within the memory that it was made from. `whose` names that in the error.
void check_within(const view& array, extent bounds, const char* whose);
// The position of a Reader or a Writer must be from 0 to `size`.
std::size_t check_position(std::ptrdiff_t position, std::size_t size);

// The two sides of a copy must have equal sizes, and follow the type and shape rules of
// docs/reference/api.md. Axes before `first_axis` are left out, so 1 compares blocks. Returns the
// size.
std::size_t check_match(const view& dst, const view& src, std::size_t first_axis);
inline void check_pair(const view& dst, const view& src) {
  const bool plainly_fine = dst.nbytes == src.nbytes && (dst.untyped || src.untyped);
  if (!plainly_fine) check_match(dst, src, 0);
}

// Like check_pair(), for cast=True. Where the types are equal, the result is a plain copy.
conversion check_cast_pair(const view& dst, const view& src);
// Two steps of check_cast_pair(), which a gather takes separately.
void check_typed(const view& array, const char* role);
conversion conversion_between(const dtype& dst, const dtype& src);

// A typed fill value must have the destination's element type.
void check_value_type(const view& dst, const view& value);
void check_pattern_width(std::size_t width);

[[gnu::always_inline]] inline void read_pattern(const void* bytes, std::size_t width,
                                                pattern& out) {
  if (width == 1) return out.assign(*static_cast<const std::byte*>(bytes));
  check_pattern_width(width);
  std::memcpy(out.reset(width), bytes, width);
}

// Checks that the pattern divides the destination, and cuts it to its shortest form.
inline void fit_pattern(const view& dst, pattern& value) {
  if (value.width() == 1) return;
  if (dst.nbytes % value.width() != 0) {
    fail(failure::value, "a pattern of ", value.width(),
         " bytes does not divide the destination's ", dst.nbytes);
  }
  value.shorten();
}

void check_same_length(const char* first_name, std::size_t first, const char* second_name,
                       std::size_t second);

// For a gather or a scatter whose pieces hold `total` bytes: checks the contiguous side, and cuts
// its region down to that much.
void fit_series(request& work, const view& whole, std::size_t total);

// For copy_blocks: checks the request's indices once, and then each layer against them.
class block_checker {
 public:
  explicit block_checker(const request& work);
  void check_layer(const view& dst, const view& src) const;

 private:
  const request& work_;
  std::ptrdiff_t largest_dst_;
  std::ptrdiff_t largest_src_;
};

}  // namespace devbuf
