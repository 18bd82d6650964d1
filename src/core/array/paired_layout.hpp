// The two sides of a copy along common axes. In this form the elements may be visited in any order,
// which is what a permuted copy needs in order to be quick.
#pragma once

#include <cstddef>
#include <optional>

#include "core/array/item_conversion.hpp"
#include "core/array/strided_layout.hpp"

namespace devbuf {

// An axis, with its stride and its index list on each side. See `axis`.
struct paired_axis {
  std::size_t count;
  std::ptrdiff_t dst;
  std::ptrdiff_t src;
  const std::ptrdiff_t* dst_index = nullptr;
  const std::ptrdiff_t* src_index = nullptr;

  bool indexed() const noexcept { return dst_index || src_index; }
};

// Without a conversion, a paired layout's elements are single bytes, so that an item's own bytes
// are its first axis.
struct paired_layout {
  address dst = 0;
  address src = 0;
  conversion cast;
  // Innermost first. Each axis is longer than 1, so 64 are enough for any size. Hence nothing in
  // this header allocates but the two functions that give a strided_layout.
  small_vector<paired_axis, 64> axes;

  // Splits axes until both sides have the same lengths. The result is empty if no split does that,
  // as for 2x3 and 3x2. check_cast_pair() makes sure that the sides of a conversion can be paired.
  static std::optional<paired_layout> of(const strided_layout& dst, const strided_layout& src,
                                         conversion cast = {}) noexcept;

  std::size_t dst_item() const noexcept { return size_of(cast.to); }
  std::size_t src_item() const noexcept { return size_of(cast.from); }
  std::size_t count() const noexcept;  // of elements
  bool indexed() const noexcept;

  // How many elements are contiguous on both sides. If more than one, they are the first axis.
  std::size_t run() const noexcept;

  // Adds an outer axis. If that only continues the one inside it, the two are merged.
  void wrap(paired_axis outer) noexcept;

  // Like wrap(), for `count` of the axis's steps from `first` on.
  void wrap_part(paired_axis outer, std::size_t first, std::size_t count) noexcept;

  // Reverses an axis on both sides. The axis must have no index list.
  void flip(paired_axis& which) noexcept;

  // Orders and flips the axes so that the destination runs through memory in ascending order.
  void sort_by_dst() noexcept;

  // The layout with its sides exchanged, so that code written for one side can serve the other.
  paired_layout mirrored() const noexcept;

  // The plain copy from the source to dense memory at `between`, in the order of the axes.
  paired_layout packing(address between) const noexcept;
  // This copy, with its source at `between` as packing() left it.
  paired_layout from_packed(address between) const noexcept;

  strided_layout dst_layout() const;
  strided_layout src_layout() const { return mirrored().dst_layout(); }
};

// Permutes and flips the axes of both layouts in the same way, so that `lead` runs through memory
// in ascending order. Layouts that cannot be paired are left as they are. `cast` is from `other` to
// `lead`, and only tells the sizes of their elements.
void reorder(strided_layout& lead, strided_layout& other, conversion cast = {});

// Reorders a single layout, for work such as a fill that may visit its runs in any order.
void reorder(strided_layout& alone);

}  // namespace devbuf
