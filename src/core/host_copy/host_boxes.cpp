#include "core/host_copy/host_boxes.hpp"

#include <array>
#include <cstdlib>
#include <span>

#include "core/array/box_grid.hpp"
#include "core/base/tuning.hpp"
#include "core/host_copy/shuffles.hpp"

namespace devbuf {
namespace {

template <class Visit>
void for_each_step(std::span<const paired_axis> axes, address dst, address src,
                   const Visit& visit) noexcept {
  if (axes.empty()) return visit(dst, src);
  const paired_axis& outer = axes.back();
  for_each_row({dst, src, outer.dst, outer.src, 0, outer.count}, [&](address to, address from) {
    for_each_step(axes.first(axes.size() - 1), to, from, visit);
  });
}

// Carries out a plain copy whose axes are sorted by its destination.
void copy_box(paired_layout box, stores how) noexcept {
  const std::size_t width = box.run();
  const std::span axes = std::span(box.axes).subspan(width == 1 ? 0 : 1);
  if (axes.empty()) return copy_bytes(box.dst, box.src, width, how);
  if (axes.size() > 1) {
    const auto nearest = std::ranges::min_element(
        axes.subspan(1), {}, [](const paired_axis& each) { return std::abs(each.src); });
    std::swap(axes[1], *nearest);
    if (axes[1].src < 0) box.flip(axes[1]);
    if (const shuffle loop = shuffle_for(width, axes[0], axes[1])) {
      return for_each_step(axes.subspan(2), box.dst, box.src,
                           [&](address dst, address src) { loop(dst, src, axes[0], axes[1]); });
    }
    // The box fits the cache, so any order will do, and the longest loop has the least overhead.
    if (width < cache_line)
      std::swap(axes[0], *std::ranges::max_element(axes, {}, &paired_axis::count));
  }
  for_each_step(axes.subspan(1), box.dst, box.src, [&](address dst, address src) {
    copy_rows({dst, src, axes[0].dst, axes[0].src, width, axes[0].count}, how);
  });
}

// The box is rearranged into a buffer and leaves it in whole rows. Written in place, its many rows
// would evict one another from the cache, and could not take streaming stores.
void copy_through_buffer(const paired_layout& box, stores how, host_converter& converter) noexcept {
  alignas(cache_line) std::array<std::byte, bounds::host_box> buffer;
  address ready = address_of(buffer.data());
  copy_box(box.packing(ready), stores::cached);
  if (box.cast) {
    const address packed = std::exchange(ready, ready + box.count() * box.src_item());
    converter.convert(ready, packed, box.count(), box.cast, stores::cached);
  }
  copy_box(box.mirrored().packing(ready).mirrored(), how);
}

}  // namespace

bool try_copy_boxes(const strided_piece& part, std::size_t begin, std::size_t end, stores how,
                    host_converter& converter) noexcept {
  const bool short_runs = std::min(part.dst.run, part.src.run) <= tuning.permuted_run_max;
  // A gather or a scatter can end in the middle of a piece.
  if (!short_runs || part.end < tuning.host_boxes_min || !part.is_whole()) return false;
  std::optional<paired_layout> pair = paired_layout::of(part.dst, part.src, part.cast);
  if (!pair || pair->indexed()) return false;
  pair->sort_by_dst();
  if (pair->axes.size() < (pair->run() == 1 ? 2 : 3)) return false;

  const std::size_t item = pair->src_item() + (part.cast ? pair->dst_item() : 0);
  const std::size_t capacity = std::min(tuning.host_box, bounds::host_box) / item;
  // If only one side can have runs of host_box_run, the destination does, since writing costs more.
  const box_grid grid(*pair, capacity,
                      std::min(divide_up(tuning.host_box_run, pair->src_item()),
                               divide_up(capacity * pair->dst_item(), tuning.host_box_run)));
  const std::size_t portion = divide_up(part.end, grid.count());
  const std::size_t last = end == part.end ? grid.count() : end / portion;
  for (std::size_t i = begin / portion; i < last; ++i) {
    copy_through_buffer(grid.box(i), how, converter);
  }
  return true;
}

}  // namespace devbuf
