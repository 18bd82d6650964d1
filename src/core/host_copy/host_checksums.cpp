#include "core/host_copy/host_checksums.hpp"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/base/workers.hpp"
#include "core/host_copy/host_crc.hpp"

namespace devbuf {

// The pieces are laid end to end and cut into the workers' grains. Each part of a piece is
// multiplied into place and added to that piece's remainder, so the grains may finish in any order.
void checksum_on_host(std::span<const checksum_piece> pieces, const execution& how) {
  struct span_of_piece {
    std::size_t end;
    u32 first_remainder;
  };
  small_vector<span_of_piece, 16> spans;
  spans.reserve(pieces.size());
  std::size_t total = 0;
  for (const checksum_piece& each : pieces) {
    total += each.size;
    spans.push_back({total, std::exchange(*each.remainder, 0)});
  }
  how.count(route::host, total);
  parallel_for(total, how.stop, [&](std::size_t begin, std::size_t end) {
    const auto* at = std::ranges::upper_bound(spans, begin, {}, &span_of_piece::end);
    for (; begin < end; begin = at++->end) {
      const checksum_piece& whole = pieces[static_cast<std::size_t>(at - spans.begin())];
      const std::size_t offset = whole.size - (at->end - begin);
      const std::size_t size = std::min(end, at->end) - begin;
      const u32 part =
          crc::after_bytes(offset == 0 ? at->first_remainder : 0, whole.start + offset, size);
      std::atomic_ref(*whole.remainder)
          .fetch_xor(crc::after_zeros(part, whole.size - offset - size), std::memory_order_relaxed);
    }
  });
}

}  // namespace devbuf
