// Mappings of host memory, as the cpu device makes them.
#pragma once

#include "core/memory/mapping.hpp"

namespace devbuf::host {

// See device::reserve and device::map_shared. Pages come when they are first touched.
intrusive_ptr<mapping> map_new_pages(device& cpu, std::size_t size, mapped_for users);
intrusive_ptr<mapping> map_shared_pages(device& cpu, int descriptor_number, std::size_t size);

}  // namespace devbuf::host
