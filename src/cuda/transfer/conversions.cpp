#include "cuda/transfer/conversions.hpp"

#include <vector>

#include "core/array/box_grid.hpp"
#include "cuda/transfer/division.hpp"
#include "cuda/transfer/staging.hpp"
#include "cuda/transfer/table.hpp"
#include "cuda/transfer/tiled.hpp"

namespace devbuf::cuda {
namespace {

std::size_t wider_item(conversion cast) noexcept {
  return std::max(size_of(cast.to), size_of(cast.from));
}

paired_layout sorted_pair(const strided_piece& part) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a conversion's sides can always be paired.
  paired_layout pair = *paired_layout::of(part.dst, part.src, part.cast);
  pair.sort_by_dst();
  return pair;
}

kernels::paired_axis dense_axis(conversion cast) noexcept {
  return {1, size_of(cast.to), size_of(cast.from)};
}

void launch_conversion(const target& on, const strided_piece& part, link over) {
  const paired_layout pair = sorted_pair(part);
  kernels::converting_copy args{.cast = part.cast, .dst = pair.dst, .src = pair.src, .depth = 1};
  args.axes[0] = dense_axis(part.cast);
  for (std::size_t i = 0; i < pair.axes.size(); ++i) {
    args.axes[i] = {pair.axes[i].count, pair.axes[i].dst, pair.axes[i].src};
    args.depth = static_cast<u32>(i + 1);
  }
  const std::size_t item = wider_item(part.cast);
  const std::size_t rows = pair.count() / args.axes[0].count;
  division split(on, over, pair.count() * item, rows);
  if (over == link::local) split.prefer_short_tiles();
  args.team_shift = split.team_shift;
  args.tile_items = split.tile_size / item;
  args.tiles_per_row = divide_up(args.axes[0].count, args.tile_items);
  args.tile_count = rows * args.tiles_per_row;
  table(on, 0).launch(split.grid_for(args.tile_count), args, part.end, route::convert);
}

// Short contiguous pieces with the same conversion take one launch for each table that they fill.
void launch_conversions(const target& on, std::span<const strided_piece* const> pieces, link over) {
  const conversion cast = pieces[0]->cast;
  const auto items_in = [&](const strided_piece* part) { return part->end / size_of(cast.to); };
  std::size_t items = 0;
  for (const strided_piece* part : pieces) items += items_in(part);
  const division split(on, over, items * wider_item(cast), pieces.size());
  const std::size_t tile_items = split.tile_size / wider_item(cast);
  std::size_t tiles = 0;
  for (const strided_piece* part : pieces) tiles += divide_up(items_in(part), tile_items);

  std::size_t done = 0;  // of the first piece that is left
  while (tiles != 0) {
    const std::size_t now = std::min(tiles, on.gpu.tables.largest_lease() / sizeof(kernels::tile));
    table listed(on, now * sizeof(kernels::tile));
    std::size_t covered = 0;
    for (kernels::tile& each : std::span(reinterpret_cast<kernels::tile*>(listed.start()), now)) {
      const std::size_t count = std::min(items_in(pieces[0]) - done, tile_items);
      each = {pieces[0]->dst.base + done * size_of(cast.to),
              pieces[0]->src.base + done * size_of(cast.from), count};
      covered += count * size_of(cast.to);
      done = (done + count) % items_in(pieces[0]);
      if (done == 0) pieces = pieces.subspan(1);
    }
    listed.launch(split.grid_for(now),
                  kernels::converting_copy{.cast = cast,
                                           .team_shift = split.team_shift,
                                           .tile_count = now,
                                           .tiles = listed.start(),
                                           .axes = {dense_axis(cast)}},
                  covered, route::convert);
    tiles -= now;
  }
}

// Downloads a box (see box_grid) at a time, and converts it on its way back up.
void convert_on_host(const target& on, const strided_piece& part) {
  const paired_layout pair = sorted_pair(part);
  const std::size_t capacity =
      std::min(pair.count(), divide_up(tuning.scratch_round, pair.src_item()));
  std::vector<std::byte> between(capacity * pair.src_item());
  const box_grid grid(pair, capacity, 1);
  for (std::size_t i = 0; i < grid.count(); ++i) {
    piece_list down;
    down.strided.push_back(strided_piece::of(grid.box(i).packing(address_of(between.data()))));
    stage_downloads(on, down);
    piece_list up;
    up.strided.push_back(strided_piece::of(grid.box(i).from_packed(address_of(between.data()))));
    stage_uploads(on, up);
  }
}

}  // namespace

void queue_conversions(const target& on, std::span<const strided_piece> pieces, link over) {
  small_vector<const strided_piece*, 16> short_ones;
  for (const strided_piece& part : pieces) {
    if (!part.cast) continue;
    if (&part != pieces.data()) on.how.stop.poll();
    if (!on.wait_for_kernels(over)) {
      convert_on_host(on, part);
    } else if (part.dst.contiguous() && part.src.contiguous()) {
      if (part.end < tuning.local_direct_min) {
        short_ones.push_back(&part);
      } else {
        launch_conversion(on, part, over);
      }
    } else if (!try_launch_tiled(on, part, over)) {
      launch_conversion(on, part, over);
    }
  }
  const auto kind = [](const strided_piece* part) {
    return std::pair(part->cast.to, part->cast.from);
  };
  if (!std::ranges::is_sorted(short_ones, {}, kind)) std::ranges::sort(short_ones, {}, kind);
  for (std::span<const strided_piece* const> rest = short_ones; !rest.empty();) {
    const std::span alike(rest.begin(), std::ranges::upper_bound(rest, kind(rest[0]), {}, kind));
    if (alike.size() == 1) {
      launch_conversion(on, *alike[0], over);
    } else {
      launch_conversions(on, alike, over);
    }
    rest = rest.subspan(alike.size());
  }
}

}  // namespace devbuf::cuda
