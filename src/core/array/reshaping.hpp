// NumPy's transpose and reshape, as changes to a view. Both throw a ValueError, and then leave the
// view in no particular state.
#pragma once

#include "core/array/view.hpp"

namespace devbuf {

// Axis i of the result is axis `order[i]` of the view. Negative numbers count from the end.
void transpose(view& array, const ssize_array& order);

// One length in `shape` may be -1. The elements keep their C order, and strides must reach them.
void reshape(view& array, ssize_array shape);

}  // namespace devbuf
