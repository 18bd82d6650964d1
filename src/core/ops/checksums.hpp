// crc32 and crc32_batch, as both fronts call them.
#pragma once

#include <cstdint>
#include <span>

#include "core/ops/stream_choice.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// Sets `crcs` to zlib's CRC-32 of each source of a request for checksums. It is a wait on the
// stream, and needs the GIL released. After an error, `crcs` is unspecified.
void perform_checksums(request& work, std::span<std::uint32_t> crcs, const stream_choice& choice,
                       cancel_token& stop);

}  // namespace devbuf
