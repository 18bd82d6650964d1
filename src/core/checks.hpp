// The rules that operands must meet before a byte moves.
#pragma once

#include <cstddef>

#include "core/request.hpp"
#include "core/view.hpp"

namespace devbuf {

// The most pieces, layers or indices in one call.
inline constexpr std::size_t most_pieces = std::size_t{1} << 22;

void check_piece_count(std::size_t count);

// Not read-only, and no two elements share a byte.
void check_awkward_destination(const view& dst);
inline void check_destination(const view& dst) {
  if (dst.readonly || !dst.c_contiguous) [[unlikely]]
    check_awkward_destination(dst);
}

void check_contiguous(const view& array, const char* role);

// Equal sizes, and nothing silently reinterpreted. Axes before `first_axis` are left out, so 1
// compares blocks. Returns the size.
std::size_t check_match(const view& dst, const view& src, std::size_t first_axis);
inline void check_pair(const view& dst, const view& src) {
  const bool plainly_fine = dst.nbytes == src.nbytes && (dst.untyped || src.untyped);
  if (!plainly_fine) check_match(dst, src, 0);
}

// A fill value's element type against the destination's.
void check_value_type(const view& dst, const view& value);
void check_pattern_width(std::size_t width);

void check_same_length(const char* first_name, std::size_t first, const char* second_name,
                       std::size_t second);

// For a gather or a scatter whose pieces hold `total` bytes: checks the contiguous side, and cuts
// its region down to that much.
void fit_series(request& work, const view& whole, std::size_t total);

// Checks a request's indices once, and then each layer against them.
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
