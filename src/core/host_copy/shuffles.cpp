#include "core/host_copy/shuffles.hpp"

#include <array>
#include <cstring>
#include <utility>

#include "core/host_copy/host_bytes.hpp"

namespace devbuf {
namespace {

// Every processor that we run on has vectors of this size.
constexpr std::size_t vector_size = 16;

// Transposes squares that are one vector on a side, in registers.
template <std::size_t Width>
struct squares {
  static constexpr std::size_t side = vector_size / Width;
  using vector [[gnu::vector_size(vector_size)]] = bits_of<Width>;

  // Takes items from `a` and `b` in turn, starting at item `First` of each.
  template <std::size_t First, std::size_t... Lane>
  static vector zip(vector a, vector b, std::index_sequence<Lane...> /*lanes*/) noexcept {
    return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * side)...);
  }

  // Zipping the upper rows with the lower ones, log2(side) times over, transposes them.
  [[gnu::always_inline]] static void turn(address dst, address dst_pitch, address src,
                                          address src_pitch) noexcept {
    vector now[side];
#pragma GCC unroll 16
    for (std::size_t i = 0; i < side; ++i) {
      std::memcpy(&now[i], host_pointer(src + i * src_pitch), vector_size);
    }
#pragma GCC unroll 4
    for (std::size_t done = 1; done < side; done *= 2) {
      vector next[side];
#pragma GCC unroll 8
      for (std::size_t i = 0; i < side / 2; ++i) {
        next[2 * i] = zip<0>(now[i], now[i + side / 2], std::make_index_sequence<side>());
        next[2 * i + 1] =
            zip<side / 2>(now[i], now[i + side / 2], std::make_index_sequence<side>());
      }
#pragma GCC unroll 16
      for (std::size_t i = 0; i < side; ++i) now[i] = next[i];
    }
#pragma GCC unroll 16
    for (std::size_t i = 0; i < side; ++i) {
      std::memcpy(host_pointer(dst + i * dst_pitch), &now[i], vector_size);
    }
  }

  // The last square on each axis is moved back to end with the axis, and so repeats some items.
  static void transpose(address dst, address src, const paired_axis& along,
                        const paired_axis& across) noexcept {
    constexpr std::size_t rows_ahead = 16;
    const auto dst_pitch = static_cast<address>(across.dst);
    const auto src_pitch = static_cast<address>(along.src);
    const std::size_t last_row = along.count - side;
    const std::size_t last_column = across.count - side;
    for (std::size_t i = 0; i < last_row + side; i += side) {
      const std::size_t row = std::min(i, last_row);
      for (std::size_t j = 0; j < last_column + side; j += side) {
        const std::size_t column = std::min(j, last_column);
        const address from = src + row * src_pitch + column * Width;
        // The hardware prefetcher cannot follow so many short rows.
        if (j * Width % cache_line == 0) {
          for (std::size_t k = 0; k < side; ++k) {
            __builtin_prefetch(host_pointer(from + (rows_ahead + k) * src_pitch), 0, 2);
          }
        }
        turn(dst + column * dst_pitch + row * Width, dst_pitch, from, src_pitch);
      }
    }
  }
};

// What happens to a short axis, such as the channels of an image or of sound.
enum class channel_move : std::uint8_t {
  split,    // HWC to CHW
  merge,    // CHW to HWC
  reverse,  // BGR to RGB
};

// Reverses the channels of as many whole pixels as fit a vector at a time, and returns how many it
// has done. A vector's last bytes may reach into the next pixel, which a later store puts right.
template <std::size_t Width, std::size_t Channels, std::size_t... Byte>
std::size_t reverse_vectors(address dst, address src, std::size_t count,
                            std::index_sequence<Byte...> /*bytes*/) noexcept {
  using vector [[gnu::vector_size(vector_size)]] = std::uint8_t;
  constexpr std::size_t pixel = Width * Channels;
  constexpr auto source_of = [](std::size_t byte) {
    const std::size_t channel = byte % pixel / Width;
    return (byte - channel * Width + (Channels - 1 - channel) * Width) % vector_size;
  };
  std::size_t done = 0;
  for (; done * pixel + vector_size <= count * pixel; done += vector_size / pixel) {
    vector bytes;
    std::memcpy(&bytes, host_pointer(src + done * pixel), vector_size);
    bytes = __builtin_shufflevector(bytes, bytes, source_of(Byte)...);
    std::memcpy(host_pointer(dst + done * pixel), &bytes, vector_size);
  }
  return done;
}

// With the number of channels known, the compiler vectorises this function's loop.
template <channel_move Move, std::size_t Width, std::size_t Channels>
[[gnu::flatten]] void move_channels(address dst, address src, const paired_axis& along,
                                    const paired_axis& across) noexcept {
  using item [[gnu::may_alias, gnu::aligned(1)]] = bits_of<Width>;
  constexpr bool splitting = Move == channel_move::split;
  const std::size_t count = splitting ? along.count : across.count;
  const auto pitch = static_cast<address>(splitting ? across.dst : along.src);
  std::size_t first = 0;
  if constexpr (Move == channel_move::reverse) {
    src -= (Channels - 1) * Width;
    // The compiler would split the channels and merge them again, which takes three times as long.
    if (use_wide_vectors()) {
      first = reverse_vectors<Width, Channels>(dst, src, count,
                                               std::make_index_sequence<vector_size>());
    }
  }
  const auto plane = [pitch](address start, std::size_t channel) {
    return reinterpret_cast<item*>(start + channel * pitch);
  };
  auto* const to = reinterpret_cast<item*>(dst);
  const auto* const from = reinterpret_cast<const item*>(src);
#ifndef __clang__
#pragma GCC ivdep
#endif
  for (std::size_t i = first; i < count; ++i) {
#pragma GCC unroll 4
    for (std::size_t c = 0; c < Channels; ++c) {
      if constexpr (splitting) {
        plane(dst, c)[i] = from[i * Channels + c];
      } else if constexpr (Move == channel_move::merge) {
        to[i * Channels + c] = plane(src, c)[i];
      } else {
        to[i * Channels + c] = from[i * Channels + Channels - 1 - c];
      }
    }
  }
}

template <channel_move Move, std::size_t Width, std::size_t Channels>
[[gnu::flatten, DEVBUF_WIDE_VECTORS]] void move_channels_wide(address dst, address src,
                                                              const paired_axis& along,
                                                              const paired_axis& across) noexcept {
  move_channels<Move, Width, Channels>(dst, src, along, across);
}

constexpr std::size_t most_channels = 4;

template <channel_move Move, std::size_t Width>
shuffle channel_loop(std::size_t channels) noexcept {
  constexpr std::array plain{move_channels<Move, Width, 2>, move_channels<Move, Width, 3>,
                             move_channels<Move, Width, 4>};
  constexpr std::array wide{move_channels_wide<Move, Width, 2>, move_channels_wide<Move, Width, 3>,
                            move_channels_wide<Move, Width, 4>};
  return (use_wide_vectors() ? wide : plain)[channels - 2];
}

template <std::size_t Width>
shuffle shuffle_of_width(const paired_axis& along, const paired_axis& across) noexcept {
  constexpr auto width = static_cast<std::ptrdiff_t>(Width);
  // Whether `stride` steps over exactly the channels, and there are enough steps to pay for a loop.
  const auto packed = [](const paired_axis& channels, std::size_t steps, std::ptrdiff_t stride) {
    return channels.count <= most_channels && steps >= vector_size &&
           std::cmp_equal(stride, channels.count * Width);
  };
  if (along.dst != width) return nullptr;
  if constexpr (Width <= 4) {
    using enum channel_move;
    const bool merged = packed(along, across.count, across.dst);
    if (merged && along.src == -width && across.src == across.dst)
      return channel_loop<reverse, Width>(along.count);
    if (merged && across.src == width) return channel_loop<merge, Width>(along.count);
    if (across.src == width && packed(across, along.count, along.src))
      return channel_loop<split, Width>(across.count);
  }
  const bool roomy = std::min(along.count, across.count) >= squares<Width>::side;
  return across.src == width && roomy ? squares<Width>::transpose : nullptr;
}

}  // namespace

shuffle shuffle_for(std::size_t width, const paired_axis& along,
                    const paired_axis& across) noexcept {
  switch (width) {
    case 1: return shuffle_of_width<1>(along, across);
    case 2: return shuffle_of_width<2>(along, across);
    case 4: return shuffle_of_width<4>(along, across);
    case 8: return shuffle_of_width<8>(along, across);
    default: return nullptr;
  }
}

}  // namespace devbuf
