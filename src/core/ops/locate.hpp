// Finds out what kind of memory an operand is, and on which GPU, where its protocol did not say.
// All of this may call the driver, so it needs the GIL released.
#pragma once

#include "core/ops/stream_choice.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// Replaces the unknown kinds in a request. Returns the ordinal of its first region of GPU memory,
// or else cpu_ordinal. A request that involves no GPU does not start the driver.
int locate(request& work, const stream_choice& choice);

// Locates a view. Host memory is looked up only if some library has started the driver. If it lies
// in one of devbuf's pins, the result is that pin, which the caller must hold with the view.
intrusive_ptr<memory_owner> locate(view& array);

}  // namespace devbuf
