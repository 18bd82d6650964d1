// `tiled_copy` in cuda/kernels/arguments.hpp explains X, Y, cells and joined rows.
#include "cuda/transfer/tiled.hpp"

#include <cstdlib>
#include <numeric>

#include "core/array/paired_layout.hpp"
#include "cuda/transfer/division.hpp"
#include "cuda/transfer/table.hpp"

namespace devbuf::cuda {
namespace {

constexpr std::size_t line_size = 128;          // the GPU's cache line
constexpr std::size_t largest_tile = 32 * kib;  // what a kernels::divisor can count

std::size_t magnitude(std::ptrdiff_t stride) noexcept {
  return static_cast<std::size_t>(std::abs(stride));
}

u32 log2_of(std::size_t power) noexcept { return static_cast<u32>(std::countr_zero(power)); }

kernels::divisor divisor_for(std::size_t value) noexcept {
  return {static_cast<u32>(value), static_cast<u32>(divide_up(std::size_t{1} << 31, value))};
}

// Works out the argument of one launch, in the order of the private functions.
class tiler {
 public:
  explicit tiler(const paired_layout& sorted) noexcept
      : pair_(sorted), src_bytes_(sorted.count() * sorted.src_item()) {}

  bool plan() noexcept {
    if (!choose_elements() || !choose_axes()) return false;
    choose_tile();
    if (tile_x_ * tile_y_ * cell_size() < tuning.tiled_tile_min) return false;
    describe_axes();
    describe_reading();
    describe_writing();
    return true;
  }

  const kernels::tiled_copy& arguments() const noexcept { return args_; }

  grid grid_for(link over) const noexcept {
    constexpr std::size_t words_per_thread = 4;
    const std::size_t size = (tile_y_ - 1) * pitch_ + (tile_x_ - 1) * src_x_ + cell_size();
    const std::size_t words = divide_up(size, word_size);
    const std::size_t threads = std::min<std::size_t>(
        divide_up(words, words_per_thread * warp_size) * warp_size, kernels::most_tiled_threads);
    // A block that writes is not reading, so the bus needs twice the threads of a plain copy.
    const std::size_t most_blocks =
        over == link::local ? INT32_MAX : 2 * tuning.bus_blocks * kernels::most_threads / threads;
    return {static_cast<unsigned>(std::min<std::size_t>(args_.tile_count, most_blocks)),
            static_cast<unsigned>(threads),
            kernels::skewed(static_cast<u32>(words * word_size), args_.skew_shift)};
  }

 private:
  using axis_list = decltype(paired_layout::axes);

  std::size_t cell_size() const noexcept { return cell_ * src_item_; }

  static std::size_t steps_in(const axis_list& axes) noexcept {
    std::size_t steps = 1;
    for (const paired_axis& each : axes) steps *= each.count;
    return steps;
  }

  paired_axis take_axis(paired_axis* which) noexcept {
    const paired_axis taken = *which;
    std::shift_left(which, pair_.axes.end(), 1);
    pair_.axes.pop_back();
    return taken;
  }

  // A plain copy's elements are the widest that everything is aligned to. A short first axis that
  // both sides share, in either direction, is the cell.
  bool choose_elements() noexcept {
    const std::size_t run = pair_.run();
    if (run != 1) take_axis(pair_.axes.begin());
    std::size_t dst_bits = pair_.dst;
    std::size_t src_bits = pair_.src;
    for (const paired_axis& each : pair_.axes) {
      dst_bits |= magnitude(each.dst);
      src_bits |= magnitude(each.src);
    }
    const std::size_t widest = std::size_t{1} << log2_of(dst_bits | src_bits | run | sizeof(u64));
    dst_item_ = pair_.cast ? pair_.dst_item() : widest;
    src_item_ = pair_.cast ? pair_.src_item() : widest;
    cell_ = pair_.cast ? run : run / widest;
    if (dst_bits % dst_item_ != 0 || src_bits % src_item_ != 0 || pair_.axes.empty()) return false;

    const paired_axis& first = pair_.axes[0];
    reversed_ = cell_ == 1 && pair_.axes.size() > 1 && std::cmp_equal(first.dst, dst_item_) &&
                std::cmp_equal(-first.src, src_item_) &&
                first.count * src_item_ <= tuning.permuted_run_max;
    if (reversed_) {
      cell_ = take_axis(pair_.axes.begin()).count;
      pair_.src -= (cell_ - 1) * src_item_;
    }
    return cell_size() <= std::min(tuning.permuted_run_max, line_size);
  }

  bool choose_axes() noexcept {
    // The gaps in a source row are read with it, so they must be small.
    const auto is_near = [](std::size_t stride, std::size_t used) {
      return stride >= used && stride <= std::max<std::size_t>(2 * used, word_size);
    };
    y_.push_back(take_axis(pair_.axes.begin()));
    pitch_ = magnitude(y_[0].src);
    auto* const nearest = std::ranges::min_element(
        pair_.axes, {}, [](const paired_axis& each) { return magnitude(each.src) - 1; });
    const bool has_x = nearest != pair_.axes.end() && is_near(magnitude(nearest->src), cell_size());
    if (is_near(pitch_, cell_size()) && (!has_x || pitch_ <= magnitude(nearest->src))) {
      // Both sides run along Y, but the source has gaps or runs backwards. X stays empty.
      src_joined_ = true;
      return true;
    }
    if (!has_x) return false;
    if (nearest->src < 0) pair_.flip(*nearest);
    x_.push_back(take_axis(nearest));
    src_x_ = magnitude(x_[0].src);

    const std::size_t x_size = (x_[0].count - 1) * src_x_ + cell_size();
    const std::size_t y_size = y_[0].count * magnitude(y_[0].dst);
    src_joined_ = x_size < line_size && is_near(pitch_, x_size);
    dst_joined_ = !src_joined_ && cell_ == 1 && y_size < line_size && x_[0].dst > 0 &&
                  is_near(magnitude(x_[0].dst), y_size);
    // Short rows are lengthened with the axes that continue them.
    for (bool grew = !src_joined_ && !dst_joined_; grew;) {
      grew = extend(y_, &paired_axis::dst);
      grew = extend(x_, &paired_axis::src) || grew;
    }
    return true;
  }

  bool extend(axis_list& group, std::ptrdiff_t paired_axis::* side) noexcept {
    const std::size_t reach = steps_in(group) * magnitude(group[0].*side);
    auto* const next = std::ranges::find_if(
        pair_.axes, [&](const paired_axis& each) { return magnitude(each.*side) == reach; });
    if (reach >= tuning.tiled_row || next == pair_.axes.end()) return false;
    if (next->*side < 0) pair_.flip(*next);
    group.push_back(take_axis(next));
    return true;
  }

  void choose_tile() noexcept {
    // A smaller copy takes smaller tiles, so that it still has some for every SM.
    constexpr std::size_t tiles_wanted = 2048;
    const std::size_t most_bytes = std::min(tuning.tiled_tile, largest_tile);
    const std::size_t capacity =
        std::clamp(std::bit_floor(src_bytes_ / tiles_wanted), most_bytes / 4, most_bytes);
    // At most `most` steps. If that cuts the axes, the next tile should start on a word.
    const auto fit = [](std::size_t count, std::size_t most, std::size_t multiple) {
      if (most > multiple) most -= most % multiple;
      return std::clamp<std::size_t>(most, 1, count);
    };
    const std::size_t xs = steps_in(x_);
    const std::size_t ys = steps_in(y_);
    if (src_joined_) {
      tile_x_ = xs;
      tile_y_ = fit(ys, capacity / pitch_, line_size);
      return;
    }
    // The destination's rows get a whole cache line first, if Y is that long.
    const std::size_t rows =
        dst_joined_ ? ys : std::min(ys, divide_up(line_size, cell_ * dst_item_));
    const std::size_t room = std::bit_floor(capacity / rows);
    const std::size_t longest = rows == ys ? room : std::min(room, tuning.tiled_row);
    pitch_ = std::max(std::min(std::bit_ceil(xs * src_x_), longest),
                      std::bit_ceil(std::max<std::size_t>(src_x_, word_size)));
    tile_x_ = fit(xs, pitch_ / src_x_, word_size / std::gcd(src_x_, word_size));
    tile_y_ = dst_joined_ ? ys : fit(ys, capacity / pitch_, word_size);
  }

  void describe_axes() noexcept {
    args_.dst = pair_.dst;
    args_.src = args_.src_low = pair_.src;
    args_.src_high = pair_.src + cell_size();
    for (const axis_list* group : {&x_, &y_, &pair_.axes}) {
      for (const paired_axis& each : *group) {
        args_.axes[args_.depth++] = {each.count, each.dst, each.src};
        (each.src < 0 ? args_.src_low : args_.src_high) +=
            (each.count - 1) * static_cast<u64>(each.src);
      }
    }
    args_.x_end = static_cast<u32>(x_.size());
    args_.y_end = static_cast<u32>(x_.size() + y_.size());
    args_.x_count = steps_in(x_);
    args_.y_count = steps_in(y_);
    args_.tile_x = static_cast<u32>(tile_x_);
    args_.tile_y = static_cast<u32>(tile_y_);
    args_.tiles_x = divide_up(args_.x_count, tile_x_);
    args_.tiles_y = divide_up(args_.y_count, tile_y_);
    args_.tile_count = args_.tiles_x * args_.tiles_y * steps_in(pair_.axes);
  }

  // The alignment, up to a word, of every row on that side. The axes from `first` up to `end` are
  // those that a row runs along, and `cut` is how far one tile moves it on.
  u32 row_alignment(u64 base, i64 kernels::paired_axis::* side, u32 first, u32 end,
                    std::size_t cut) const noexcept {
    u64 bits = base | cut;
    for (u32 i = 0; i < args_.depth; ++i) {
      if (i < first || i >= end) bits |= static_cast<u64>(args_.axes[i].*side);
    }
    return 1U << log2_of(bits | word_size);
  }

  void describe_reading() noexcept {
    const bool backwards = src_joined_ && y_[0].src < 0;
    args_.src_x = static_cast<u32>(src_x_);
    args_.pitch = backwards ? -static_cast<int>(pitch_) : static_cast<int>(pitch_);
    args_.cell_size = static_cast<u32>(cell_size());
    args_.row_shift = src_joined_ ? kernels::no_shift : log2_of(pitch_ / word_size);
    args_.src_joined = src_joined_;
    const std::size_t cut = src_joined_ ? (args_.tiles_y > 1 ? tile_y_ * pitch_ : 0)
                                        : (args_.tiles_x > 1 ? tile_x_ * src_x_ : 0);
    args_.src_alignment =
        row_alignment(args_.src | args_.src_high | (backwards ? pitch_ : 0),
                      &kernels::paired_axis::src, 0, src_joined_ ? args_.y_end : args_.x_end, cut);
  }

  void describe_writing() noexcept {
    const std::size_t period = dst_joined_ ? tile_y_ : cell_;
    const auto item_step = static_cast<int>(src_item_);
    args_.dst_joined = dst_joined_;
    args_.cast = pair_.cast;
    args_.dst_item = static_cast<u32>(dst_item_);
    args_.src_item = static_cast<u32>(src_item_);
    args_.period = divisor_for(period);
    args_.rows = divisor_for(dst_joined_ ? 1 : tile_x_);
    args_.row_length = divisor_for((dst_joined_ ? tile_x_ : tile_y_) * period);
    args_.first_short = reversed_ ? static_cast<u32>(cell_size() - src_item_) : 0;
    args_.shared_short = dst_joined_ ? args_.pitch : reversed_ ? -item_step : item_step;
    args_.shared_long = dst_joined_ ? static_cast<int>(src_x_) : args_.pitch;
    args_.dst_y = y_[0].dst;
    args_.dst_short = dst_joined_ ? y_[0].dst : static_cast<i64>(dst_item_);
    args_.dst_long = dst_joined_ ? x_[0].dst : y_[0].dst;
    args_.by_words = !pair_.cast && std::cmp_equal(args_.dst_short, dst_item_) &&
                     std::cmp_equal(args_.dst_long, period * dst_item_);

    // The padding of skewed() goes between one thread's rows and the next thread's.
    const std::size_t rows_per_thread = args_.by_words && period == 1 ? word_size / dst_item_ : 1;
    const bool skews = args_.pitch > 0 && std::has_single_bit(pitch_);
    args_.skew_shift =
        skews ? log2_of(std::max(rows_per_thread * pitch_, line_size)) : kernels::no_shift;
    const std::size_t cut = args_.tiles_y > 1 ? tile_y_ * dst_item_ : 0;
    args_.even_steps =
        period == 1 && (!skews || word_size == row_alignment(args_.dst, &kernels::paired_axis::dst,
                                                             args_.x_end, args_.y_end, cut));
  }

  paired_layout pair_;  // its axes are those that are not yet in the cell, in X or in Y
  std::size_t src_bytes_;
  axis_list x_;
  axis_list y_;
  std::size_t dst_item_ = 0;
  std::size_t src_item_ = 0;
  std::size_t cell_ = 0;  // in elements
  bool reversed_ = false;
  bool src_joined_ = false;
  bool dst_joined_ = false;
  std::size_t src_x_ = 0;
  std::size_t pitch_ = 0;  // without its sign
  std::size_t tile_x_ = 0;
  std::size_t tile_y_ = 0;
  kernels::tiled_copy args_{};
};

}  // namespace

bool try_launch_tiled(const target& on, const strided_piece& part, link over) {
  const bool short_runs = std::min(part.dst.run, part.src.run) <= tuning.permuted_run_max;
  if (!short_runs || part.end < tuning.tiled_min || !part.is_whole()) return false;
  std::optional<paired_layout> pair = paired_layout::of(part.dst, part.src, part.cast);
  if (!pair || pair->indexed()) return false;
  pair->sort_by_dst();
  tiler tiles(*pair);
  if (!tiles.plan()) return false;
  table(on, 0).launch(tiles.grid_for(over), tiles.arguments(), part.end, route::tiled);
  return true;
}

}  // namespace devbuf::cuda
