// What src/host gives the core, through the tables that python/module fills in.
#pragma once

#include "core/backend/platform.hpp"

namespace devbuf::host {

device& cpu();
page_advice system_pages() noexcept;

// Opens a path or a caller's descriptor, by the rules of Buffer.open. A refusal changes no file and
// leaves none behind. Only if the disk fills up or fails just after mode "w" has found room is the
// old file left empty.
intrusive_ptr<open_file> open_for_buffer(const file_options& how);

}  // namespace devbuf::host
