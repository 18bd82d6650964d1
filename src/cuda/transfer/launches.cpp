#include "cuda/transfer/launches.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "core/base/tuning.hpp"
#include "cuda/transfer/division.hpp"
#include "cuda/transfer/table.hpp"

namespace devbuf::cuda {
namespace {

// Cuts the pieces that suit a kernel into tiles. Each call goes on where the last one stopped.
class tile_cutter {
 public:
  tile_cutter(std::span<const piece> pieces, link over, std::size_t tile_size,
              bool one_each) noexcept
      : next_(pieces.data()), over_(over), tile_size_(tile_size), one_each_(one_each) {}

  // Returns the bytes that the tiles cover.
  std::size_t cut(kernels::tile* out, std::size_t count) noexcept {
    std::size_t bytes = 0;
    if (one_each_) {
      for (const piece& part : std::span(std::exchange(next_, next_ + count), count)) {
        *out++ = {part.dst, part.src, part.size};
        bytes += part.size;
      }
      return bytes;
    }
    for (std::size_t i = 0; i < count; ++i) {
      while (!suits_kernel(*next_, over_)) ++next_;
      const std::size_t size = std::min(next_->size - done_, tile_size_);
      out[i] = {next_->dst + done_, next_->src + done_, size};
      bytes += size;
      done_ = done_ + size == next_->size ? 0 : done_ + size;
      if (done_ == 0) ++next_;
    }
    return bytes;
  }

 private:
  const piece* next_;
  std::size_t done_ = 0;
  link over_;
  std::size_t tile_size_;
  bool one_each_;  // every piece is one tile
};

kernels::tiling tiling_for(const division& split, std::size_t unit, std::size_t begin,
                           std::size_t end) {
  const std::size_t per_unit = divide_up(unit, split.tile_size);
  const auto tile_at = [&](std::size_t at) {
    return at / unit * per_unit + at % unit / split.tile_size;
  };
  return {unit, split.tile_size, per_unit, tile_at(begin), tile_at(end - 1) + 1, begin,
          end,  split.team_shift};
}

std::size_t index_bytes(const strided_layout& layout) noexcept {
  std::size_t bytes = 0;
  for (const axis& each : layout.axes) bytes += each.index ? each.count * sizeof *each.index : 0;
  return bytes;
}

// Translates a layout for a kernel. Its index lists are copied to the table at `spare`, which is
// advanced past them.
template <unsigned Axes>
void describe(kernels::strided_layout<Axes>& out, const strided_layout& layout, std::size_t unit,
              address& spare) {
  out.base = layout.base;
  out.units_per_run = layout.run / unit;
  out.depth = static_cast<unsigned>(layout.axes.size());
  for (std::size_t i = 0; i < layout.axes.size(); ++i) {
    const axis& each = layout.axes[i];
    out.axes[i] = {each.count, each.stride, each.index ? spare : 0};
    if (!each.index) continue;
    std::memcpy(host_pointer(spare), each.index, each.count * sizeof *each.index);
    spare += each.count * sizeof *each.index;
  }
}

template <unsigned Axes>
void launch_strided_kernel(const target& on, const strided_piece& part, link over) {
  const std::size_t unit = part.dst.contiguous()   ? part.src.run
                           : part.src.contiguous() ? part.dst.run
                                                   : std::gcd(part.dst.run, part.src.run);
  const std::size_t bytes = part.end - part.begin;
  const division split(on, over, bytes, divide_up(bytes, unit));
  table indices(on, index_bytes(part.dst) + index_bytes(part.src));
  address spare = indices.start();
  kernels::strided_copy<Axes> args{tiling_for(split, unit, part.begin, part.end), {}, {}};
  describe(args.dst, part.dst, unit, spare);
  describe(args.src, part.src, unit, spare);
  indices.launch(split.grid_for(args.tiles.end_tile - args.tiles.first_tile), args, bytes);
}

kernels::pattern describe(const pattern& value) noexcept {
  kernels::pattern out{static_cast<unsigned>(value.width()), {}};
  std::memcpy(out.bytes, value.data(), value.width());
  return out;
}

template <unsigned Axes>
void launch_strided_fill(const target& on, const strided_layout& dst, const pattern& value,
                         link over) {
  const std::size_t bytes = dst.size();
  const division split(on, over, bytes, bytes / dst.run);
  std::size_t low_bits = word_size | dst.base | dst.run;
  for (const axis& each : dst.axes) low_bits |= static_cast<std::size_t>(each.stride);
  kernels::strided_fill<Axes> args{
      tiling_for(split, dst.run, 0, bytes), {}, 1U << std::countr_zero(low_bits), describe(value)};
  address no_indices = 0;
  describe(args.dst, dst, dst.run, no_indices);
  table(on, 0).launch(split.grid_for(args.tiles.end_tile), args, bytes);
}

void launch_range_fill(const target& on, const strided_layout& dst, const pattern& value,
                       link over) {
  const std::size_t width = value.width();
  const std::size_t most_blocks = over != link::local
                                      ? tuning.bus_blocks
                                      : tuning.fill_blocks_per_sm * on.gpu.ctx.multiprocessors;
  // The grid's thread count must be a multiple of the pattern's width. Make each block's count one,
  // in whole warps if they fit, so that any number of blocks will do.
  const std::size_t period = std::lcm(width, warp_size);
  const bool in_block = period <= kernels::most_threads;
  const std::size_t threads =
      in_block ? divide_up(local_threads, period) * period : kernels::most_threads / width * width;
  const std::size_t blocks = std::min(divide_up(dst.run, threads * word_size), most_blocks);
  table(on, 0).launch({static_cast<unsigned>(blocks), static_cast<unsigned>(threads)},
                      kernels::range_fill{dst.base, dst.run, describe(value)}, dst.run);
}

}  // namespace

bool launch_copies(const target& on, std::span<const piece> pieces, link over) {
  std::size_t bytes = 0;
  std::size_t count = 0;
  std::size_t longest = 0;
  for (const piece& part : pieces) {
    if (!suits_kernel(part, over)) continue;
    longest = std::max(longest, part.size);
    bytes += part.size;
    ++count;
  }
  const division split(on, over, bytes, count);
  const int tile_shift = std::countr_zero(split.tile_size);
  std::size_t tiles = count;
  if (longest > split.tile_size) {
    for (const piece& part : pieces) {
      if (suits_kernel(part, over)) tiles += (part.size - 1) >> tile_shift;
    }
  }
  const bool all = count == pieces.size();
  tile_cutter cutter(pieces, over, split.tile_size, all && tiles == count);

  if (tiles <= kernels::most_inline_tiles) {
    kernels::inline_copy args{static_cast<unsigned>(tiles), split.team_shift, {}};
    cutter.cut(args.tiles, tiles);
    table(on, 0).launch(split.grid_for(tiles), args, bytes);
    return all;
  }
  while (tiles != 0) {
    const std::size_t now = std::min(tiles, on.gpu.tables.largest_lease() / sizeof(kernels::tile));
    table listed(on, now * sizeof(kernels::tile));
    const std::size_t covered = cutter.cut(reinterpret_cast<kernels::tile*>(listed.start()), now);
    listed.launch(split.grid_for(now),
                  kernels::table_copy{listed.start(), static_cast<unsigned>(now), split.team_shift},
                  covered);
    tiles -= now;
  }
  return all;
}

void launch_strided_copy(const target& on, const strided_piece& part, link over) {
  if (std::max(part.dst.axes.size(), part.src.axes.size()) <= kernels::few_axes)
    return launch_strided_kernel<kernels::few_axes>(on, part, over);
  launch_strided_kernel<kernels::most_axes>(on, part, over);
}

void launch_fill(const target& on, const strided_layout& dst, const pattern& value, link over) {
  if (dst.contiguous()) return launch_range_fill(on, dst, value, over);
  if (dst.axes.size() <= kernels::few_axes)
    return launch_strided_fill<kernels::few_axes>(on, dst, value, over);
  launch_strided_fill<kernels::most_axes>(on, dst, value, over);
}

std::size_t table_bytes_for(std::size_t pieces, std::size_t bytes) noexcept {
  // Each piece ends with at most one short tile. A full tile is at least as long as the mean piece,
  // or as shortest_tile.
  const std::size_t tiles = pieces + std::max(pieces, bytes / shortest_tile);
  return tiles <= kernels::most_inline_tiles ? 0 : tiles * sizeof(kernels::tile);
}

}  // namespace devbuf::cuda
