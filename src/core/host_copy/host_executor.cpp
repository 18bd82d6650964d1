#include "core/host_copy/host_executor.hpp"

#include <array>
#include <cstring>

#include "core/base/tuning.hpp"
#include "core/base/workers.hpp"
#include "core/host_copy/host_bytes.hpp"
#include "core/host_copy/host_checksums.hpp"
#include "core/host_copy/packed_layout.hpp"

namespace devbuf {
namespace {

void fill_on_host(const strided_layout& dst, const pattern& value, const execution& how) {
  const std::size_t size = dst.size();
  how.count(route::host, size);
  // Repeat the pattern over a block that stays in the first-level cache, and copy that block many
  // times.
  std::array<std::byte, 8 * kib> block;
  const stores store = stores_for(size, tuning.streaming_host_min);
  if (dst.contiguous() && size <= block.size()) return fill_bytes(dst.base, size, value);
  if (dst.contiguous() && value.width() == 1 && store == stores::cached) {
    return parallel_for(size, how.stop, [&](std::size_t begin, std::size_t end) {
      fill_bytes(dst.base + begin, end - begin, value);
    });
  }
  const std::size_t width = std::min(size, block.size()) / value.width() * value.width();
  fill_bytes(address_of(block.data()), width, value);
  const strided_layout repeats{address_of(block.data()), width, {{size / width + 1, 0}}};
  parallel_for(size, how.stop, [&](std::size_t begin, std::size_t end) {
    copy_strided(dst, repeats, begin, end, store);
    finish_stores(store);
  });
}

// Starts at the end whose bytes would otherwise be overwritten before they are read.
void move_on_host(const piece& part, const execution& how) {
  how.count(route::host, part.size);
  for (std::size_t done = 0; done < part.size; done += tuning.move_slice) {
    how.stop.poll();
    const std::size_t size = std::min(part.size - done, tuning.move_slice);
    const std::size_t offset = part.dst < part.src ? done : part.size - done - size;
    std::memmove(host_pointer(part.dst + offset), host_pointer(part.src + offset), size);
  }
}

}  // namespace

void execute_on_host(const plan& work, const execution& how) {
  if (work.fill.value) fill_on_host(work.fill.dst, *work.fill.value, how);
  for (const piece& part : work.host_moves) move_on_host(part, how);
  if (!work.host_checksums.empty()) checksum_on_host(work.host_checksums, how);
  if (work.host.empty()) return;
  const packed_layout pieces(work.host, direction::across);
  const stores store = stores_for(pieces.size(), tuning.streaming_host_min);
  how.count(route::host, pieces.size());
  for (std::size_t done = 0; done < pieces.size();) {
    const std::size_t ready = pieces.fault_in(done, how.stop);
    parallel_for(ready - done, how.stop, [&](std::size_t begin, std::size_t end) {
      pieces.copy_on_host(done + begin, done + end, 0, store);
    });
    done = ready;
  }
}

}  // namespace devbuf
