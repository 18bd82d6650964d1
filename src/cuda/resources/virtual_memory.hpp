// Mappings of device memory, on the driver's virtual memory calls.
#pragma once

#include "core/memory/mapping.hpp"
#include "cuda/driver/context.hpp"

namespace devbuf::cuda {

// See device::reserve and device::map_shared.
intrusive_ptr<mapping> reserve_virtual(device& home, const context& owner_context, std::size_t size,
                                       mapped_for users);
intrusive_ptr<mapping> import_virtual(device& home, const context& owner_context,
                                      int descriptor_number, std::size_t size);

}  // namespace devbuf::cuda
