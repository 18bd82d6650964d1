// The cpu back end.
#pragma once

#include "core/backend.hpp"

namespace devbuf::host {

device& cpu();

// Only advice. Huge pages make the first touch several times cheaper.
void prefer_huge_pages(void* block, std::size_t size) noexcept;

}  // namespace devbuf::host
