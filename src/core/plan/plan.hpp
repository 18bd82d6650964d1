// A request's pieces, merged and sorted by the way they will travel.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/array/paired_layout.hpp"
#include "core/array/pattern.hpp"
#include "core/array/strided_layout.hpp"
#include "core/base/small_vector.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// What a copy crosses: nothing but the GPU's own memory, or the PCIe bus. A plan's copies from the
// GPU to a user's pinned memory are a third case, because their long kernels get fewer threads.
enum class link : std::uint8_t { local, bus, bus_to_host };

// One contiguous copy.
struct piece {
  address dst;
  address src;
  std::size_t size;
  // Whether each side lies in the same allocation as in the piece before. Only then may the two
  // pieces be merged, since a driver call cannot span allocations.
  bool dst_follows = false;
  bool src_follows = false;
  bool host_to_pinned = false;  // the driver's copy would block the caller, so a kernel does it
  bool maybe_pinned = false;    // see memory_location::maybe_pinned
};

// A copy of the bytes from position `begin` to `end` of two layouts. With a conversion, positions
// are those of the destination, and `begin` is 0.
struct strided_piece {
  strided_layout dst;
  strided_layout src;
  std::size_t begin;
  std::size_t end;
  bool host_to_pinned = false;
  conversion cast;

  static strided_piece of(const paired_layout& pair) {
    return {pair.dst_layout(), pair.src_layout(), 0, pair.count() * pair.dst_item(), false,
            pair.cast};
  }

  std::size_t src_bytes() const noexcept { return end / size_of(cast.to) * size_of(cast.from); }
  bool is_whole() const noexcept {
    return begin == 0 && end == dst.size() && src_bytes() == src.size();
  }
};

// The pieces that travel the same way.
struct piece_list {
  small_vector<piece, 8> flat;
  small_vector<strided_piece, 1> strided;

  bool empty() const noexcept { return flat.empty() && strided.empty(); }

  std::size_t flat_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const piece& part : flat) bytes += part.size;
    return bytes;
  }

  // Extends the last piece where the new one continues it on both sides.
  [[gnu::always_inline]] void append(const piece& next) {
    if (next.dst_follows && next.src_follows && !flat.empty()) {
      piece& last = flat.back();
      if (last.dst + last.size == next.dst && last.src + last.size == next.src &&
          last.host_to_pinned == next.host_to_pinned) {
        last.size += next.size;
        // Each piece was located alone, and nothing is known about the merged range.
        last.maybe_pinned = true;
        return;
      }
    }
    flat.emplace_back(next.dst, next.src, next.size, next.dst_follows, next.src_follows,
                      next.host_to_pinned, next.maybe_pinned);
  }
};

// A piece that the copy engine moves between the host and GPU scratch, and a kernel between the
// scratch and the GPU's side. It is whole, and its sides can be paired.
struct two_hop_piece {
  strided_piece bytes;
  bool up;
  bool pageable;
};

// A copy from one GPU's memory to another's.
struct crossing {
  strided_piece bytes;
  int dst_ordinal;
  int src_ordinal;
};

// A copy with a file on one side or both.
struct file_piece {
  address dst;
  address src;
  std::size_t size;
  memory_location dst_at;
  memory_location src_at;
  std::unique_ptr<strided_piece> strided;  // null if it is flat and converts nothing

  // A copy between files counts as a write, and its source as the side in memory.
  bool writes() const noexcept { return dst_at.kind == memory_kind::file; }
  role file_side() const noexcept { return writes() ? role::destination : role::source; }
  address file_address() const noexcept { return writes() ? dst : src; }
  memory_location file_at() const noexcept { return writes() ? dst_at : src_at; }
  memory_location memory_at() const noexcept { return writes() ? src_at : dst_at; }
};

// Contiguous bytes, never none, that are to be added to a running CRC-32 remainder.
struct checksum_piece {
  address start;
  std::size_t size;
  u32* remainder;
};

struct fill_piece {
  strided_layout dst;
  const pattern* value = nullptr;  // null if there is no fill
  memory_kind kind = memory_kind::pageable;
};

// The one driver call of the direct path: a memset if it has a value, and otherwise a memcpy.
struct direct_call {
  address dst;
  std::size_t size;
  memory_kind kind;
  address src;
  const pattern* value;
};

// What a back end executes. It borrows from its request, and only the thread that runs the request
// changes it. Its pieces have no order among themselves.
struct plan {
  explicit plan(int device) noexcept : ordinal(device) {}

  bool empty() const noexcept {
    return local.empty() && bus.empty() && uploads.empty() && downloads.empty() &&
           two_hops.empty() && host.empty() && host_moves.empty() && files.empty() && !fill.value &&
           !first && elsewhere.empty() && crossings.empty() && checksums.empty() &&
           host_checksums.empty();
  }

  int ordinal;
  piece_list local;                       // within the GPU
  piece_list bus;                         // with a pinned side
  piece_list uploads;                     // from pageable memory to the GPU or to pinned memory
  piece_list downloads;                   // from the GPU to pageable memory
  std::vector<two_hop_piece> two_hops;    // between the host and the GPU, through scratch
  piece_list host;                        // done by the CPU
  small_vector<piece, 1> host_moves;      // done by the CPU, for pieces that overlap themselves
  std::vector<file_piece> files;          // done by the core, after the back end's part
  std::vector<checksum_piece> checksums;  // of the GPU's own memory
  std::vector<checksum_piece> host_checksums;  // of pinned and pageable memory
  fill_piece fill;
  link bus_link = link::bus;
  bool of_file_chunk = false;  // its copies are between the operands and one slot of a file's ring

  std::unique_ptr<plan> first;  // copies overlapped sources to temporaries, and runs first
  std::vector<plan> elsewhere;  // pieces that belong to other GPUs
  std::vector<crossing> crossings;
  std::vector<std::vector<std::ptrdiff_t>> layer_offsets;  // owns the index lists of layer axes
};

}  // namespace devbuf
