// Linux's side of numa_advice, in core/base/pages.hpp.
#pragma once

#include "core/base/pages.hpp"

namespace devbuf::host {

numa_advice system_numa() noexcept;

}  // namespace devbuf::host
