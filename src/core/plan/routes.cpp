#include "core/plan/routes.hpp"

#include <algorithm>

#include "core/array/paired_layout.hpp"

namespace devbuf {

bool worth_a_kernel(const piece_list& pieces, link over) noexcept {
  std::size_t wanted = over != link::local ? tuning.bus_kernel_pieces : tuning.local_kernel_pieces;
  return std::ranges::any_of(pieces.flat, [&](const piece& part) {
    return part.host_to_pinned || (suits_kernel(part, over) && wanted-- <= 1);
  });
}

bool suits_pitched(const strided_piece& part, link over) noexcept {
  const auto plain = [](const strided_layout& layout) {
    return layout.contiguous() ||
           (layout.axes.size() == 1 && !layout.axes[0].index &&
            layout.axes[0].stride >= static_cast<std::ptrdiff_t>(layout.run));
  };
  const bool same_rows =
      part.dst.contiguous() || part.src.contiguous() || part.dst.run == part.src.run;
  return over != link::local && !part.host_to_pinned && !part.cast && plain(part.dst) &&
         plain(part.src) && same_rows &&
         std::min(part.dst.run, part.src.run) >= tuning.pitched_row_min;
}

bool suits_two_hops(const strided_piece& part, bool up, bool pageable) noexcept {
  if (part.end < (pageable ? tuning.staged_two_hops_min : tuning.pinned_two_hops_min)) return false;
  std::optional<paired_layout> pair;
  if (part.is_whole()) pair = paired_layout::of(part.dst, part.src, part.cast);
  if (!pair) return false;
  // From here on the destination is the host's side.
  if (up) pair = pair->mirrored();
  pair->sort_by_dst();
  // The length of a side's runs, when its bytes are taken in the host's order.
  const auto run_of = [](const paired_layout& layout) {
    std::size_t run = layout.dst_item();
    for (const paired_axis& each : layout.axes) {
      if (each.dst_index || std::cmp_not_equal(each.dst, run)) break;
      run *= each.count;
    }
    return run;
  };
  const std::size_t host_run = run_of(*pair);
  const std::size_t gpu_run = run_of(pair->mirrored());
  const bool long_on_host = host_run >= std::min(tuning.engine_run_min, pair->count());

  if (pair->indexed()) {
    // A kernel would fill the bus with indexed blocks too, but would occupy SMs all the while.
    return long_on_host && part.end >= tuning.blocks_two_hops_min && !part.host_to_pinned &&
           gpu_run < tuning.bus_direct_min;
  }
  const bool scattered = gpu_run <= tuning.two_hops_run_max;
  // Staging makes any pageable side dense.
  if (pageable) return scattered || (part.cast && !suits_host_conversion(part, up));
  return long_on_host && (scattered || part.cast);
}

}  // namespace devbuf
