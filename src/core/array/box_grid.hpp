// Cuts a copy into *boxes*: ranges along each of its axes. A box is small enough for a cache or for
// scratch memory, and is shaped so that both of its sides lie in long runs.
#pragma once

#include <array>
#include <cstddef>

#include "core/array/paired_layout.hpp"

namespace devbuf {

// A grid borrows its layout and never changes, so threads may share it.
class box_grid {
 public:
  // The layout must be sorted by its destination. A box has at most `capacity` elements. It takes
  // about `src_run` of them along the source's nearest axes, and the rest along the destination's.
  box_grid(const paired_layout& whole, std::size_t capacity, std::size_t src_run) noexcept;

  std::size_t count() const noexcept { return count_; }

  // Boxes are numbered in the destination's order.
  paired_layout box(std::size_t number) const noexcept;

 private:
  const paired_layout& whole_;
  std::array<std::size_t, most_dimensions> lengths_;  // of a whole box, along each axis
  std::size_t count_ = 1;
};

}  // namespace devbuf
