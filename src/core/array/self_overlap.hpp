// Finds arrays that cannot be destinations, because writing one element would change another.
#pragma once

#include "core/array/view.hpp"

namespace devbuf {

bool overlaps_itself(const view& array);

}  // namespace devbuf
