#include "core/host_copy/packed_layout.hpp"

#include <algorithm>

#include "core/base/pages.hpp"
#include "core/base/tuning.hpp"
#include "core/base/workers.hpp"
#include "core/host_copy/host_boxes.hpp"

namespace devbuf {

packed_layout::packed_layout(const piece_list& pieces, direction way) : pieces_(pieces), way_(way) {
  constexpr std::size_t word = 16;
  const auto add = [&](address dst, address src, std::size_t bytes) {
    if (way != direction::across) size_ += ((way == direction::up ? dst : src) - size_) % word;
    offsets_.push_back(size_);
    size_ += bytes;
  };
  offsets_.reserve(pieces.flat.size() + pieces.strided.size());
  one_run_ = way != direction::across && pieces.strided.empty();
  address next = 0;
  for (const piece& part : pieces.flat) {
    const address gpu = way == direction::up ? part.dst : part.src;
    const bool follows = way == direction::up ? part.dst_follows : part.src_follows;
    one_run_ = one_run_ && (next == 0 || (follows && gpu == next));
    next = gpu + part.size;
    add(part.dst, part.src, part.size);
  }
  for (const strided_piece& part : pieces.strided) {
    // A range must never end within an element that is to be converted.
    if (part.cast) {
      size_ += -size_ % word;
      add(0, 0, size_of_piece(part));
    } else {
      add(part.dst.base, part.src.base, part.end);
    }
  }
}

// The staging memory holds the type of the GPU's side.
std::size_t packed_layout::size_of_piece(const strided_piece& part) const noexcept {
  return way_ == direction::down ? part.src_bytes() : part.end;
}

// Calls one of the visitors for each piece in the range, with the piece, its offset in the packed
// bytes, and the start and end of the range within it.
template <class Flat, class Strided>
void packed_layout::visit(std::size_t begin, std::size_t end, Flat flat, Strided strided) const {
  const std::size_t flats = pieces_.flat.size();
  const auto after =
      static_cast<std::size_t>(std::ranges::upper_bound(offsets_, begin) - offsets_.begin());
  for (std::size_t i = after == 0 ? 0 : after - 1; i < offsets_.size() && offsets_[i] < end; ++i) {
    const std::size_t offset = offsets_[i];
    const std::size_t size =
        i < flats ? pieces_.flat[i].size : size_of_piece(pieces_.strided[i - flats]);
    const std::size_t from = std::max(begin, offset) - offset;
    const std::size_t to = std::min(end - offset, size);
    if (from >= to) continue;
    if (i < flats) {
      flat(pieces_.flat[i], offset, from, to);
    } else {
      strided(pieces_.strided[i - flats], offset, from, to);
    }
  }
}

// Calls `each(extent)` for each contiguous run of the destination that is long enough to be worth
// faulting in ahead.
template <class Run>
void packed_layout::visit_destination(std::size_t begin, std::size_t end, Run each) const {
  extent run;
  const auto add = [&](address dst, std::size_t from, std::size_t to) {
    if (dst + from != run.high) {
      if (run.size() >= tuning.fault_in_run_min) each(run);
      run.low = dst + from;
    }
    run.high = dst + to;
  };
  visit(
      begin, end,
      [&](const piece& part, std::size_t, std::size_t from, std::size_t to) {
        add(part.dst, from, to);
      },
      [&](const strided_piece& part, std::size_t, std::size_t from, std::size_t to) {
        if (!part.dst.contiguous()) return;
        const std::size_t packed_item =
            size_of(way_ == direction::down ? part.cast.from : part.cast.to);
        const auto in_dst = [&](std::size_t at) {
          return at / packed_item * size_of(part.cast.to);
        };
        add(part.dst.base, in_dst(from), in_dst(to));
      });
  if (run.size() >= tuning.fault_in_run_min) each(run);
}

std::size_t packed_layout::fault_in(std::size_t begin, cancel_token& stop) const {
  const std::size_t size = std::min(size_ - begin, tuning.fault_in_window);
  if (size < tuning.fault_in_min) return size_;
  // Probe the middle, since an allocator or the previous call may have touched the start.
  const std::size_t middle = begin + size / 2;
  bool fresh = false;
  visit_destination(middle, middle + huge_page + 1,
                    [&](extent run) { fresh = fresh || pages.are_new(run); });
  if (!fresh) return size_;
  parallel_for(size, huge_page, stop, [&](std::size_t from, std::size_t to) {
    visit_destination(begin + from, begin + to, pages.populate);
  });
  return begin + size;
}

void packed_layout::copy_on_host(std::size_t begin, std::size_t end, address origin,
                                 stores how) const noexcept {
  const bool up = way_ == direction::up;
  const bool down = way_ == direction::down;
  host_converter converter;
  visit(
      begin, end,
      [&](const piece& part, std::size_t offset, std::size_t from, std::size_t to) {
        const address staged = origin + offset;
        copy_bytes((up ? staged : part.dst) + from, (down ? staged : part.src) + from, to - from,
                   how);
      },
      [&](const strided_piece& part, std::size_t offset, std::size_t from, std::size_t to) {
        if (!up && !down && try_copy_boxes(part, from, to, how, converter)) return;
        const strided_layout staged{origin + offset, size_of_piece(part), {}};
        const strided_layout& dst = up ? staged : part.dst;
        const strided_layout& src = down ? staged : part.src;
        if (!part.cast) return copy_strided(dst, src, from, to, how);
        const std::size_t item = size_of(down ? part.cast.from : part.cast.to);
        converter.convert(dst, src, from / item, to / item, part.cast, how);
      });
  finish_stores(how);
}

void packed_layout::list_for_gpu(std::size_t begin, std::size_t end, address origin,
                                 piece_list& out) const {
  const bool up = way_ == direction::up;
  const auto add_flat = [&](address gpu, address staged, std::size_t size, bool follows,
                            bool host_to_pinned) {
    out.append({up ? gpu : staged, up ? staged : gpu, size, follows, follows, host_to_pinned});
  };
  if (one_run_) {
    const piece& first = pieces_.flat[0];
    begin = std::max(begin, offsets_[0]);
    return add_flat((up ? first.dst : first.src) + begin - offsets_[0], origin + begin, end - begin,
                    false, first.host_to_pinned);
  }
  visit(
      begin, end,
      [&](const piece& part, std::size_t offset, std::size_t from, std::size_t to) {
        add_flat((up ? part.dst : part.src) + from, origin + offset + from, to - from,
                 up ? part.dst_follows : part.src_follows, part.host_to_pinned);
      },
      [&](const strided_piece& part, std::size_t offset, std::size_t from, std::size_t to) {
        const strided_layout& gpu = up ? part.dst : part.src;
        const strided_layout staged{origin + offset, size_of_piece(part), {}};
        if (gpu.contiguous()) {
          add_flat(gpu.base + from, staged.base + from, to - from, false, part.host_to_pinned);
        } else {
          out.strided.push_back(
              {up ? gpu : staged, up ? staged : gpu, from, to, part.host_to_pinned});
        }
      });
}

}  // namespace devbuf
