#include "cuda/transfer/checksums.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "core/base/tuning.hpp"
#include "core/host_copy/host_checksums.hpp"
#include "core/host_copy/host_crc.hpp"
#include "cuda/transfer/copies.hpp"

namespace devbuf::cuda {
namespace {

// Cuts the pieces, in order, into parts of bounded size.
class checksum_cutter {
 public:
  explicit checksum_cutter(std::span<const checksum_piece> pieces) noexcept : rest_(pieces) {}

  bool done() const noexcept { return rest_.empty(); }

  checksum_piece next(std::size_t most) noexcept {
    const checksum_piece& whole = rest_[0];
    const checksum_piece part{whole.start + taken_, std::min(most, whole.size - taken_),
                              whole.remainder};
    taken_ += part.size;
    if (taken_ == whole.size) {
      rest_ = rest_.subspan(1);
      taken_ = 0;
    }
    return part;
  }

 private:
  std::span<const checksum_piece> rest_;
  std::size_t taken_ = 0;
};

// Waits for the work that `queue` starts. After an error the stream holds the lease, since that
// work may yet write to it.
template <class Queue>
void write_to_lease(const target& on, const allocation& lease, Queue queue) {
  try {
    queue();
    on.record_event()->synchronize(on.how.stop);
  } catch (...) {
    on.hold(lease.owner);
    throw;
  }
}

void checksum_by_kernel(const target& on, std::span<const checksum_piece> pieces,
                        std::size_t bytes) {
  // After a tile whose size is a power of two, the running remainder takes one multiplication.
  const std::size_t tile_size =
      std::clamp(std::bit_ceil(bytes / (tuning.crc_tiles_per_sm * on.gpu.ctx.multiprocessors)),
                 tuning.crc_tile_min, tuning.crc_tile_max);
  std::size_t left = 0;
  for (const checksum_piece& each : pieces) left += divide_up(each.size, tile_size);
  const std::size_t most =
      std::min(left, on.gpu.tables.largest_lease() / sizeof(kernels::crc_tile));
  const allocation lease =
      arena_client(on.gpu.tables, on.queue).lease(most * sizeof(kernels::crc_tile), on.how.stop);
  for (checksum_cutter sent(pieces), received(pieces); left != 0;) {
    const std::span tiles(reinterpret_cast<kernels::crc_tile*>(lease.start), std::min(left, most));
    std::size_t covered = 0;
    for (kernels::crc_tile& each : tiles) {
      const checksum_piece part = sent.next(tile_size);
      each = {part.start, static_cast<u32>(part.size), 0};
      covered += part.size;
    }
    write_to_lease(on, lease, [&] {
      on.gpu.kernels.launch(
          on.raw,
          {static_cast<unsigned>(tiles.size()), kernels::crc_threads, kernels::crc_shared_bytes},
          kernels::table_crc{lease.start});
      on.how.count(route::crc, covered);
    });
    for (const kernels::crc_tile& each : tiles) {
      u32& remainder = *received.next(tile_size).remainder;
      remainder = crc::after_zeros(remainder, each.size) ^ each.remainder;
    }
    left -= tiles.size();
  }
}

void checksum_through_staging(const target& on, std::span<const checksum_piece> pieces,
                              std::size_t bytes) {
  const std::size_t room = std::min(bytes, tuning.chunk_max);
  const allocation lease = arena_client(on.gpu.staging, on.queue).lease(room, on.how.stop);
  std::vector<checksum_piece> staged;
  for (checksum_cutter cutter(pieces); !cutter.done(); staged.clear()) {
    write_to_lease(on, lease, [&] {
      for (std::size_t used = 0; used < room && !cutter.done(); used += staged.back().size) {
        on.how.stop.poll();
        const checksum_piece part = cutter.next(room - used);
        staged.push_back({lease.start + used, part.size, part.remainder});
        queue_memcpy(on, lease.start + used, part.start, part.size);
      }
    });
    checksum_on_host(staged, on.how);
  }
}

}  // namespace

void checksum_on_gpu(const target& on, std::span<const checksum_piece> pieces) {
  std::size_t bytes = 0;
  for (const checksum_piece& each : pieces) bytes += each.size;
  if (on.try_for_kernels(link::local)) {
    checksum_by_kernel(on, pieces, bytes);
  } else {
    checksum_through_staging(on, pieces, bytes);
  }
}

}  // namespace devbuf::cuda
