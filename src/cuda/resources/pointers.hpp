// Asks the driver what memory an address is.
#pragma once

#include "core/backend/platform.hpp"

namespace devbuf::cuda {

// Any thread may call, and no context need be current. Host memory counts as pinned only if every
// GPU can reach all of the bytes. Device memory that its own GPU cannot reach is a ValueError.
pointer_info ask_driver(extent bytes);

// Whether the address is anything but pageable memory. This takes 2/3 of ask_driver()'s time.
bool driver_knows(address at);

}  // namespace devbuf::cuda
