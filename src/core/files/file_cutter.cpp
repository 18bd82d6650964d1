#include "core/files/file_cutter.hpp"

#include <algorithm>

#include "core/base/tuning.hpp"

namespace devbuf {
namespace {

// Cuts one piece. In all its layouts, `dst` is the side in the file.
class cutter {
 public:
  cutter(const file_piece& whole, open_file& file, std::size_t capacity, chunk_source& chunks)
      : writing_(whole.writes()),
        memory_at_(whole.memory_at()),
        end_(extent_of(whole, whole.file_side()).high),
        file_(file),
        capacity_(capacity),
        chunks_(chunks),
        one_allocation_(
            !whole.strided ||
            std::ranges::none_of((writing_ ? whole.strided->src : whole.strided->dst).axes,
                                 &axis::index)) {}

  void cut_pair(paired_layout pair) {
    if (!writing_) pair = pair.mirrored();
    pair.sort_by_dst();
    // An axis of layers has a stride of 1, so it sorts inside the axis of blocks. But it is the
    // blocks of one layer that are neighbours in the file.
    if (const std::size_t n = pair.axes.size(); n >= 2 && pair.axes[n - 2].dst_index)
      std::swap(pair.axes[n - 2], pair.axes[n - 1]);
    cut(pair);
  }

  void cut_rows(const rows& block) {
    paired_layout pair{block.dst, block.src, {}, {}};
    pair.wrap({block.width, 1, 1});
    pair.wrap({block.count, block.dst_pitch, block.src_pitch});
    cut_pair(pair);
  }

 private:
  // The ends of a piece are often cached, as when a header has been read, so look further in.
  file_chunk& chunk_for(address start) {
    file_chunk& chunk = chunks_.current();
    chunk.turn_to(file_, start + std::min(end_ - std::min(start, end_), capacity_) / 2);
    return chunk;
  }

  static paired_layout steps_of(const paired_layout& box, std::size_t first, std::size_t count) {
    paired_layout part = box;
    part.axes.pop_back();
    part.wrap_part(box.axes.back(), first, count);
    return part;
  }

  void cut(const paired_layout& box) {
    const std::size_t gap = chunk_for(box.dst).widest_gap();
    std::size_t reach = box.dst_item();
    std::size_t step_reach = reach;  // of one step along the outermost axis
    for (const paired_axis& each : box.axes) {
      const auto stride = static_cast<std::size_t>(each.dst);
      if (each.dst_index || stride > reach + gap || (writing_ && stride != reach)) {
        for (std::size_t i = 0; i < box.axes.back().count; ++i) cut(steps_of(box, i, 1));
        return;
      }
      step_reach = std::exchange(reach, reach + (each.count - 1) * stride);
    }
    if (reach <= chunk_for(box.dst).room_at(box.dst)) return add(box, reach);
    if (!box.axes.empty()) return cut_across_chunks(box, step_reach);
    chunks_.submit();
    cut(box);
  }

  // For a box without wide gaps: gives each chunk as many steps of the outermost axis as fit.
  void cut_across_chunks(const paired_layout& box, std::size_t step_reach) {
    const paired_axis& outer = box.axes.back();
    const auto stride = static_cast<std::size_t>(outer.dst);
    for (std::size_t first = 0; first < outer.count;) {
      const address start = box.dst + first * stride;
      const std::size_t room = chunk_for(start).room_at(start);
      if (step_reach <= room) {
        const std::size_t fit = stride == 0 ? outer.count : (room - step_reach) / stride + 1;
        const std::size_t count = std::min(fit, outer.count - first);
        add(steps_of(box, first, count), step_reach + (count - 1) * stride);
        first += count;
      } else if (step_reach <= capacity_ / 4) {
        chunks_.submit();
      } else {
        cut(steps_of(box, first++, 1));
      }
    }
  }

  void add(const paired_layout& box, std::size_t reach) {
    chunks_.add({box, reach, memory_at_, std::exchange(started_, true) && one_allocation_});
  }

  const bool writing_;
  const memory_location memory_at_;
  const address end_;
  open_file& file_;
  const std::size_t capacity_;
  chunk_source& chunks_;
  const bool one_allocation_;  // of the side in memory; a list of layers may be several
  bool started_ = false;
};

void cut_piece(const file_piece& whole, const request& work, std::size_t capacity,
               chunk_source& chunks) {
  cutter steps(whole, work.file_at(whole.file_at()), capacity, chunks);
  const strided_piece* const bytes = whole.strided.get();
  if (!bytes) return steps.cut_rows({whole.dst, whole.src, 0, 0, whole.size, 1});
  if (bytes->is_whole()) {
    if (const auto pair = paired_layout::of(bytes->dst, bytes->src, bytes->cast))
      return steps.cut_pair(*pair);
  }
  // A piece that converts is always whole, and can always be paired.
  for_each_rows(bytes->dst, bytes->src, 0, bytes->end,
                [&](const rows& block) { steps.cut_rows(block); });
}

// Takes the pieces of the first file off the list.
std::span<const file_piece> take_file(std::span<const file_piece>& pieces) noexcept {
  const auto file_number = [](const file_piece& each) {
    return each.file_address() / file_address_range::size;
  };
  const std::span taken(pieces.begin(),
                        std::ranges::upper_bound(pieces, file_number(pieces[0]), {}, file_number));
  pieces = pieces.subspan(taken.size());
  return taken;
}

// What is left to write to one file.
struct unwritten {
  std::span<const file_piece> pieces;
  std::size_t done = 0;  // bytes of the first piece

  // Calls `cut(piece)` up to the file's next multiple of `stripe`. A strided piece stays whole.
  template <class Cut>
  void cut_stripe(std::size_t stripe, Cut cut) {
    std::size_t left = stripe - file_address_range::offset_of(pieces[0].dst + done) % stripe;
    while (left != 0 && !pieces.empty()) {
      const file_piece& next = pieces[0];
      const std::size_t size = next.strided ? next.size : std::min(left, next.size - done);
      if (next.strided) {
        cut(next);
      } else {
        cut({next.dst + done, next.src + done, size, next.dst_at, next.src_at, {}});
      }
      left -= std::min(left, size);
      done += size;
      if (done == next.size) *this = {pieces.subspan(1)};
    }
  }
};

}  // namespace

// Writes to the page cache take turns on their file's lock, so only several files can keep several
// threads busy. Hence the files take turns, and what one gets in its turn is a *stripe*.
void cut_pieces(std::span<const file_piece> pieces, const request& work, std::size_t capacity,
                chunk_source& chunks) {
  const auto cut = [&](const file_piece& each) { cut_piece(each, work, capacity, chunks); };
  const std::size_t width = files_at_once(pieces);
  if (width == 1) return static_cast<void>(std::ranges::for_each(pieces, cut));
  std::vector<unwritten> files;
  while (!pieces.empty() || !files.empty()) {
    while (!pieces.empty() && files.size() < width) files.push_back({take_file(pieces)});
    for (unwritten& each : files) each.cut_stripe(tuning.file_stripe, cut);
    std::erase_if(files, [](const unwritten& each) { return each.pieces.empty(); });
  }
}

std::size_t files_at_once(std::span<const file_piece> pieces) noexcept {
  if (!pieces[0].writes()) return 1;
  std::size_t count = 0;
  for (; !pieces.empty() && count < tuning.files_at_once; ++count) take_file(pieces);
  return count;
}

extent extent_of(const file_piece& whole, role side) noexcept {
  const address base = side == role::destination ? whole.dst : whole.src;
  if (!whole.strided) return {base, base + whole.size};
  const strided_layout& layout =
      side == role::destination ? whole.strided->dst : whole.strided->src;
  extent covered{base, base + layout.run};
  for (const axis& each : layout.axes) {
    auto steps = std::ranges::minmax_result<std::ptrdiff_t>{0, std::ptrdiff_t(each.count - 1)};
    if (each.index) steps = std::ranges::minmax(std::span(each.index, each.count));
    const auto [low, high] = std::minmax({steps.min * each.stride, steps.max * each.stride});
    covered.low += static_cast<address>(low);
    covered.high += static_cast<address>(high);
  }
  return covered;
}

}  // namespace devbuf
