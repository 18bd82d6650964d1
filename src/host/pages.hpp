// Linux's side of core/pages.hpp.
#pragma once

#include "core/pages.hpp"

namespace devbuf::host {

page_advice system_pages() noexcept;

}  // namespace devbuf::host
