#include "core/plan/planner.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "core/array/paired_layout.hpp"
#include "core/plan/router.hpp"

namespace devbuf {
namespace {

// Moves long uploads ahead of short ones. A staging chunk of long pieces needs only a copy or two,
// but one short piece among them makes it need a kernel. The long ones keep their order, which is
// often that of a file.
void put_long_first(std::span<piece> uploads) noexcept {
  // Pieces in one allocation may be neighbours, which go as one copy if their order is kept.
  if (std::ranges::any_of(uploads, &piece::dst_follows)) return;
  auto next = uploads.begin();
  for (piece& part : uploads) {
    if (part.size >= tuning.staged_first_min) std::swap(*next++, part);
  }
}

// Makes one plan, on the calling thread. It deals with layouts and overlap, and leaves the choice
// of list to the router.
class planner {
 public:
  planner(request& work, plan& result, temporary_source& temporaries)
      : work_(work),
        plan_(result),
        temporaries_(temporaries),
        main_(result, std::max(work.dsts.size(), work.srcs.size())) {}

  void plan_fill() {
    const region& dst = work_.dsts[0];
    if (dst.span.size() == 0) return;
    strided_layout layout = work_.layout_of(dst);
    // Runs that each hold whole patterns can be filled in any order.
    if (!layout.contiguous() && layout.run % work_.value.width() == 0) reorder(layout);
    if (dst.at.kind == memory_kind::file) return add_file_fill(std::move(layout), dst.at);
    main_.plan_for(dst.at).fill = {std::move(layout), &work_.value, dst.at.kind};
  }

  void plan_pairs() {
    if (!work_.casts.empty()) [[unlikely]]
      return plan_cast_pairs();
    const region* src = work_.srcs.begin();
    for (const region& dst : work_.dsts) {
      if (dst.span.size() != 0) add_pair(dst, *src, work_.size_of(dst));
      ++src;
    }
    put_long_first(plan_.uploads.flat);
  }

  void plan_cast_pairs() {
    for (std::size_t i = 0; i < work_.dsts.size(); ++i) {
      const region& dst = work_.dsts[i];
      if (dst.span.size() != 0)
        add_cast_pair(dst, work_.srcs[i], work_.size_of(dst), work_.casts[i]);
    }
  }

  // The caller has checked that the destination has room for all the pieces.
  void plan_cast_gather() {
    const region& whole = work_.dsts[0];
    region slice{{whole.span.low, whole.span.low}, {}, 0, whole.at};
    slice.at.follows = true;
    for (std::size_t i = 0; i < work_.srcs.size(); ++i) {
      slice.span = {slice.span.high, slice.span.high + work_.converted_size(i)};
      if (slice.span.size() != 0)
        add_cast_pair(slice, work_.srcs[i], slice.span.size(), work_.casts[i]);
    }
  }

  // Lays the pieces end to end along one contiguous region, and stops where that ends.
  template <role Whole>
  void plan_series() {
    constexpr bool gather = Whole == role::destination;
    const region& whole = work_.regions(Whole)[0];
    const region_list& pieces = gather ? work_.srcs : work_.dsts;
    region slice{{whole.span.low, whole.span.low}, {}, 0, whole.at};
    slice.at.follows = true;
    for (const region& part : pieces) {
      const std::size_t size = std::min(work_.size_of(part), whole.span.high - slice.span.low);
      if (size == 0) continue;
      slice.span.high = slice.span.low + size;
      add_pair(gather ? slice : part, gather ? part : slice, size);
      slice.span.low = slice.span.high;
    }
  }

  // Layers of one geometry become one more axis, so that a single launch copies them all.
  void plan_blocks() {
    if (work_.dst_index.empty()) return;
    sort_blocks();
    // Sorting by a hash of the geometry brings layers that are alike together.
    small_vector<hashed_layer, 128> layers;
    for (std::size_t i = 0; i < work_.dsts.size(); ++i) {
      if (work_.dsts[i].span.size() == 0) continue;
      if (layer_overlaps(i)) {
        add_overlapped_layer(i);
      } else {
        layers.push_back({geometry_hash(i), i});
      }
    }
    if (!std::ranges::is_sorted(layers)) std::ranges::sort(layers);
    small_vector<std::span<const hashed_layer>, 4> groups;
    for (std::span<const hashed_layer> rest = layers; !rest.empty();) {
      const std::size_t first = rest[0].second;
      std::size_t count = 1;
      while (count < std::min(rest.size(), most_layers_per_piece) &&
             alike(work_.dsts[first], work_.dsts[rest[count].second]) &&
             alike(work_.srcs[first], work_.srcs[rest[count].second])) {
        ++count;
      }
      groups.push_back(rest.first(count));
      rest = rest.subspan(count);
    }
    // Put the groups back in the caller's order, which is often that of the memory.
    std::ranges::sort(groups, {}, [](const auto& group) { return group[0].second; });
    for (const std::span<const hashed_layer> group : groups) {
      const axis dst_layers = layer_axis(work_.dsts, group);
      add_layers(group[0].second, dst_layers, layer_axis(work_.srcs, group));
    }
  }

  // Leaves out the sources that must be copied first, which core/ops/checksums.cpp deals with.
  void plan_checksums() {
    for (std::size_t i = 0; i < work_.srcs.size(); ++i) {
      const region& src = work_.srcs[i];
      if (src.span.size() == 0 || !suits_checksum_in_place(src)) continue;
      (on_gpu(src.at.kind) ? main_.plan_for(src.at).checksums : plan_.host_checksums)
          .push_back({src.span.low, src.span.size(), &work_.remainders[i]});
    }
  }

 private:
  using hashed_layer = std::pair<std::size_t, std::size_t>;  // its geometry's hash, and its number

  // Fills a block of host memory first, and copies that over and over.
  void add_file_fill(strided_layout dst, memory_location dst_at) {
    const std::size_t size = dst.size();
    const std::size_t width = work_.value.width();
    const std::size_t run = std::min(size, divide_up(tuning.file_fill_block, width) * width);
    const region& block = work_.temporaries.emplace_back(temporaries_.take(run, cpu_ordinal));
    strided_layout repeats{block.span.low, run, {}};
    plan_.first = std::make_unique<plan>(plan_.ordinal);
    plan_.first->fill = {repeats, &work_.value, block.at.kind};
    repeats.wrap({divide_up(size, run), 0});
    main_.add(std::move(dst), dst_at, std::move(repeats), block.at, size);
  }

  [[gnu::always_inline]] void add_pair(const region& dst, const region& src, std::size_t size) {
    const bool apart = dst.span.high <= src.span.low || src.span.high <= dst.span.low;
    if ((dst.layout_number | src.layout_number) == 0 && apart) [[likely]] {
      main_.add(dst.span.low, dst.at, src.span.low, src.at, size);
    } else {
      add_awkward_pair(dst, src, size);
    }
  }

  void add_cast_pair(const region& dst, const region& src, std::size_t size, conversion cast) {
    if (!cast) return add_pair(dst, src, size);
    strided_layout to = work_.layout_of(dst);
    strided_layout from = work_.layout_of(src);
    reorder_for(to, dst.at, from, src.at, cast);
    if (dst.span.overlaps(src.span) || router::crosses(dst.at, src.at)) {
      add_through_temporary(std::move(to), dst.at, std::move(from), src.at, size, cast);
    } else {
      main_.add(std::move(to), dst.at, std::move(from), src.at, size, cast);
    }
  }

  [[gnu::noinline]] void add_awkward_pair(const region& dst, const region& src, std::size_t size) {
    main_.stop_merging();
    strided_layout to = work_.layout_of(dst);
    strided_layout from = work_.layout_of(src);
    // Two files can report one inode number, as snapshots do over NFS, and so share addresses. So
    // their copy is made. In one file that is harmless, as each byte is written as it was read.
    const bool in_place = to.base == from.base && to.same_shape(from);
    if (in_place &&
        (dst.at.kind != memory_kind::file || dst.at.file_index() == src.at.file_index()))
      return;
    // A gather or a scatter can end within a piece. Reordering that would change which bytes move.
    const bool whole = to.size() == size && from.size() == size;
    if (whole) reorder_for(to, dst.at, from, src.at);
    const bool revisits_pages = whole && (out_of_order(to, dst.at) || out_of_order(from, src.at)) &&
                                !paired_layout::of(to, from);
    if ((in_place || !dst.span.overlaps(src.span)) && !revisits_pages) {
      main_.add(std::move(to), dst.at, std::move(from), src.at, size);
    } else if (to.contiguous() && from.contiguous() && dst.at.kind != memory_kind::file &&
               main_.by_cpu(dst.at, src.at)) {
      plan_.host_moves.push_back({to.base, from.base, size});
    } else {
      add_through_temporary(std::move(to), dst.at, std::move(from), src.at, size);
    }
  }

  // Whether the layout jumps back and forth in a file. Unless it can be paired with the other side
  // and reordered, every pass would read the same pages again; a dense temporary pairs with both.
  static bool out_of_order(const strided_layout& side, memory_location at) noexcept {
    const auto step = [](const axis& each) { return std::abs(each.stride); };
    return at.kind == memory_kind::file && !std::ranges::is_sorted(side.axes, {}, step);
  }

  // Orders the copy for the side that is slower to reach, so that this side is read or written in
  // long runs. A file is the slowest, then pageable memory, then pinned, then the GPU's own.
  static void reorder_for(strided_layout& dst, memory_location dst_at, strided_layout& src,
                          memory_location src_at, conversion cast = {}) {
    const auto nearness = [](memory_location at) {
      return at.kind == memory_kind::file
                 ? -1
                 : static_cast<int>(std::min(at.kind, memory_kind::managed));
    };
    if (nearness(src_at) < nearness(dst_at)) return reorder(src, dst, {cast.from, cast.to});
    reorder(dst, src, cast);
  }

  void add_through_temporary(strided_layout dst, memory_location dst_at, strided_layout src,
                             memory_location src_at, std::size_t size, conversion cast = {}) {
    int ordinal = on_gpu(src_at.kind) ? src_at.ordinal : plan_.ordinal;
    // A kernel converts, and can reach only its own GPU's memory.
    if (cast && on_gpu(dst_at.kind)) ordinal = dst_at.ordinal;
    if (!gpu_can_reach(dst_at.kind) || !gpu_can_reach(src_at.kind)) ordinal = cpu_ordinal;
    const std::size_t src_size = cast ? src.size() : size;
    const region& saved = work_.temporaries.emplace_back(temporaries_.take(src_size, ordinal));
    const strided_layout between{saved.span.low, src_size, {}};
    if (!plan_.first) plan_.first = std::make_unique<plan>(plan_.ordinal);
    router(*plan_.first, 1).add(between, saved.at, std::move(src), src_at, src_size);
    main_.add(std::move(dst), dst_at, between, saved.at, size, cast);
  }

  const strided_layout& blocks_of(const region& layer) const {
    return work_.layouts[layer.layout_number - 1];
  }

  std::ptrdiff_t distance(const region& from, const region& to) const {
    return static_cast<std::ptrdiff_t>(blocks_of(to).base - blocks_of(from).base);
  }

  // Which GPU or which file the region is in. All host memory counts as one place.
  static int home_of(const region& part) noexcept {
    return on_gpu(part.at.kind) || part.at.kind == memory_kind::file ? part.at.ordinal : 0;
  }

  bool alike(const region& a, const region& b) const {
    return b.span.size() != 0 && a.at.kind == b.at.kind && home_of(a) == home_of(b) &&
           blocks_of(a).same_shape(blocks_of(b));
  }

  // Puts blocks in a file's order, and large ones that cross the bus in the host's order, so that
  // neighbours there go as one.
  void sort_blocks() {
    if (work_.dsts.empty() || work_.dsts[0].span.size() == 0) return;
    const memory_kind to = work_.dsts[0].at.kind;
    const memory_kind from = work_.srcs[0].at.kind;
    if (to == memory_kind::file) return sort_pairs(work_.dst_index, work_.src_index);
    if (from == memory_kind::file) return sort_pairs(work_.src_index, work_.dst_index);
    const strided_layout& first = blocks_of(work_.dsts[0]);
    const std::size_t block_size = first.size() / first.axes.back().count * work_.dsts.size();
    if (on_gpu(to) == on_gpu(from) || block_size < tuning.engine_run_min ||
        block_size * work_.dst_index.size() < tuning.blocks_two_hops_min) {
      return;
    }
    if (on_gpu(to)) return sort_pairs(work_.src_index, work_.dst_index);
    sort_pairs(work_.dst_index, work_.src_index);
  }

  static void sort_pairs(ssize_array& lead, ssize_array& other) {
    std::vector<std::pair<std::ptrdiff_t, std::ptrdiff_t>> pairs(lead.size());
    for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = {lead[i], other[i]};
    std::ranges::sort(pairs);
    for (std::size_t i = 0; i < pairs.size(); ++i) std::tie(lead[i], other[i]) = pairs[i];
  }

  // Whether the layer's source must be saved first. Moving blocks within one array is common, and
  // needs no saving as long as no block is both read and written.
  bool layer_overlaps(std::size_t layer) {
    const region& dst = work_.dsts[layer];
    const region& src = work_.srcs[layer];
    if (!dst.span.overlaps(src.span)) return false;
    if (distance(dst, src) != 0 || !alike(dst, src)) return true;
    if (!indices_meet_) {
      ssize_array written = work_.dst_index;
      std::ranges::sort(written);
      indices_meet_ = std::ranges::any_of(work_.src_index, [&](std::ptrdiff_t index) {
        return std::ranges::binary_search(written, index);
      });
    }
    return *indices_meet_;
  }

  std::size_t geometry_hash(std::size_t layer) const {
    std::size_t hash = 0;
    const auto mix = [&](auto part) {
      hash = (hash ^ static_cast<std::size_t>(part)) * 0x100000001B3;
    };
    for (const region* side : {&work_.dsts[layer], &work_.srcs[layer]}) {
      mix(side->at.kind);
      mix(home_of(*side));
      mix(blocks_of(*side).run);
      for (const axis& each : blocks_of(*side).axes) {
        mix(each.count);
        mix(each.stride);
      }
    }
    return hash;
  }

  // The axis that steps from the first of these layers to each of them.
  axis layer_axis(const region_list& side, std::span<const hashed_layer> layers) {
    if (layers.size() == 1) return {1, 0};
    // Layers that interleave at a constant step need no list, and may then merge into longer runs.
    // Others must not, since they may be separate allocations that only happen to be neighbours.
    const std::ptrdiff_t step = distance(side[layers[0].second], side[layers[1].second]);
    const auto breaks_step = [&](const hashed_layer& a, const hashed_layer& b) {
      return !side[a.second].span.overlaps(side[b.second].span) ||
             distance(side[a.second], side[b.second]) != step;
    };
    if (std::ranges::adjacent_find(layers, breaks_step) == layers.end())
      return {layers.size(), step};
    std::vector<std::ptrdiff_t>& offsets = plan_.layer_offsets.emplace_back();
    offsets.reserve(layers.size());
    for (const hashed_layer& each : layers) {
      offsets.push_back(distance(side[layers[0].second], side[each.second]));
    }
    return {offsets.size(), 1, offsets.data()};
  }

  // Calls `add(dst, src)` with layouts over the layer's chosen blocks, a bounded number at a time.
  template <class Add>
  void for_each_slice(std::size_t layer, Add add) {
    strided_layout dst = blocks_of(work_.dsts[layer]);
    strided_layout src = blocks_of(work_.srcs[layer]);
    const std::ptrdiff_t dst_stride = dst.axes.back().stride;
    const std::ptrdiff_t src_stride = src.axes.back().stride;
    dst.axes.pop_back();
    src.axes.pop_back();
    reorder_for(dst, work_.dsts[layer].at, src, work_.srcs[layer].at);
    for (std::size_t first = 0; first < work_.dst_index.size(); first += most_indices_per_piece) {
      const std::size_t count = std::min(work_.dst_index.size() - first, most_indices_per_piece);
      strided_layout to = dst;
      strided_layout from = src;
      to.wrap({count, dst_stride, &work_.dst_index[first]});
      from.wrap({count, src_stride, &work_.src_index[first]});
      add(to, from);
    }
  }

  void add_layers(std::size_t layer, axis dst_layers, axis src_layers) {
    for_each_slice(layer, [&](strided_layout& dst, strided_layout& src) {
      dst.wrap(dst_layers);
      src.wrap(src_layers);
      main_.add(dst, work_.dsts[layer].at, src, work_.srcs[layer].at, dst.size());
    });
  }

  void add_overlapped_layer(std::size_t layer) {
    for_each_slice(layer, [&](const strided_layout& dst, const strided_layout& src) {
      add_through_temporary(dst, work_.dsts[layer].at, src, work_.srcs[layer].at, dst.size());
    });
  }

  request& work_;
  plan& plan_;
  temporary_source& temporaries_;
  router main_;
  std::optional<bool> indices_meet_;
};

}  // namespace

void make_plan(request& work, plan& result, temporary_source& temporaries) {
  planner builder(work, result, temporaries);
  switch (work.shape) {
    case request::form::fill: return builder.plan_fill();
    case request::form::pairs: return builder.plan_pairs();
    case request::form::gather:
      return work.casts.empty() ? builder.plan_series<role::destination>()
                                : builder.plan_cast_gather();
    case request::form::scatter: return builder.plan_series<role::source>();
    case request::form::blocks: return builder.plan_blocks();
    case request::form::checksums: return builder.plan_checksums();
  }
}

}  // namespace devbuf
