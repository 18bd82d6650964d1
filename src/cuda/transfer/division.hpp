// Divides a kernel's work among *teams* of threads; see `tile` in cuda/kernels/arguments.hpp.
#pragma once

#include <algorithm>
#include <bit>

#include "core/base/tuning.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

using kernels::grid;
using kernels::word_size;

inline constexpr std::size_t warp_size = 32;
inline constexpr std::size_t local_threads = 256;
inline constexpr std::size_t shortest_tile = 2 * kib;  // one round of four loads by a whole warp

// The most threads in a block. tuning.to_host_threads says why copies to the host get fewer.
inline std::size_t widest_block(link over, std::size_t bytes, std::size_t pieces) noexcept {
  if (over == link::local) return local_threads;
  const bool could_jam = over == link::bus_to_host && bytes >= tuning.to_host_bytes_min &&
                         bytes / pieces >= tuning.to_host_piece_min;
  return could_jam ? tuning.to_host_threads : kernels::most_threads;
}

// Picks the team size, the tile size and the grid for one launch.
class division {
 public:
  division(const target& on, link over, std::size_t bytes, std::size_t pieces) noexcept
      : bus_(over != link::local),
        most_blocks_(bus_ ? tuning.bus_blocks : 32 * std::size_t{on.gpu.ctx.multiprocessors}),
        widest_(widest_block(over, bytes, pieces)) {
    const std::size_t words = divide_up(bytes / pieces, word_size);
    const std::size_t team = std::bit_ceil(std::min(words, warp_size));
    team_shift = static_cast<unsigned>(std::countr_zero(team));
    // Longer tiles mean fewer table entries, each of which takes 5 ns of the bus to read. But there
    // must be a tile for every team that runs at once, or memory would sit idle.
    const std::size_t resident =
        (bus_ ? tuning.bus_blocks : on.gpu.ctx.multiprocessors) * widest_ / team;
    const std::size_t longest = bus_ ? tuning.bus_tile : tuning.local_tile;
    tile_size = team < warp_size
                    ? team * shortest_tile / warp_size
                    : std::clamp(std::bit_ceil(bytes / resident), shortest_tile, longest);
  }

  // Gives each team a single short tile. The whole GPU then sweeps through memory together, which
  // is quickest, but only tiles that need no table are worth it.
  void prefer_short_tiles() noexcept {
    tile_size = std::min(tile_size, tuning.convert_tile);
    most_blocks_ = INT32_MAX / widest_;
  }

  grid grid_for(std::size_t tiles) const noexcept {
    const std::size_t wanted = tiles << team_shift;
    const std::size_t threads =
        std::min(divide_up(wanted, spread_ * 4 * warp_size) * 4 * warp_size, widest_);
    return {static_cast<unsigned>(std::min(divide_up(wanted, threads), most_blocks_)),
            static_cast<unsigned>(threads)};
  }

  unsigned team_shift;
  std::size_t tile_size;

 private:
  bool bus_;
  std::size_t most_blocks_;
  std::size_t spread_ = most_blocks_;  // blocks are widened only when there would be more than this
  std::size_t widest_;
};

}  // namespace devbuf::cuda
