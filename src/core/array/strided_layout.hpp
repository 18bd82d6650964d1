// Where a sequence of bytes lies in memory: a contiguous run, repeated along axes. Strided arrays,
// lists of blocks and lists of layers all have this form, so one copy loop and one kernel serve
// them all.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/array/view.hpp"
#include "core/base/small_vector.hpp"

namespace devbuf {

// `count` repeats, `stride` bytes apart.
struct axis {
  std::size_t count;
  std::ptrdiff_t stride;
  // If `index` is set, repeat i lies at index[i] * stride instead. The list is borrowed.
  const std::ptrdiff_t* index = nullptr;

  friend bool operator==(const axis&, const axis&) = default;
};

// A *position* in a layout counts bytes in order: through the run, then along each axis.
struct strided_layout {
  address base = 0;
  std::size_t run = 0;
  small_vector<axis, 4> axes;  // innermost first

  // The bytes of a non-empty array in C order, leaving out the axes before `first_axis`.
  static strided_layout over(const view& array, std::size_t first_axis = 0);

  bool contiguous() const noexcept { return axes.empty(); }
  std::size_t size() const noexcept;
  bool same_shape(const strided_layout& other) const {
    return run == other.run && axes == other.axes;
  }

  // Adds an outer axis. If that only continues the axis or the run inside it, the two are merged.
  void wrap(axis outer);
};

// A rectangle of a copy: `count` rows of `width` bytes.
struct rows {
  address dst;
  address src;
  std::ptrdiff_t dst_pitch;
  std::ptrdiff_t src_pitch;
  std::size_t width;
  std::size_t count;
};

// The largest rectangle that starts at `position` in both layouts and does not pass `end`.
rows rows_at(const strided_layout& dst, const strided_layout& src, std::size_t position,
             std::size_t end) noexcept;

template <class Visit>
void for_each_rows(const strided_layout& dst, const strided_layout& src, std::size_t begin,
                   std::size_t end, Visit visit) {
  while (begin < end) {
    const rows part = rows_at(dst, src, begin, end);
    visit(part);
    begin += part.width * part.count;
  }
}

template <class Visit>
void for_each_row(const rows& part, Visit visit) {
  address dst = part.dst;
  address src = part.src;
  for (std::size_t i = 0; i < part.count; ++i) {
    visit(dst, src);
    dst += static_cast<address>(part.dst_pitch);
    src += static_cast<address>(part.src_pitch);
  }
}

}  // namespace devbuf
