// Reads the format strings of the buffer protocol (PEP 3118).
#pragma once

#include <cstddef>

#include "core/array/dtype.hpp"

namespace devbuf {

// A null format means bytes. An unreadable format gives void, except that Python objects are
// refused with a TypeError wherever they stand.
dtype parse_struct_format(const char* format, std::size_t itemsize);

}  // namespace devbuf
