// What the host passes to each kernel. NVRTC has no standard headers, so this includes none.
#pragma once

#include "core/array/item_conversion.hpp"

namespace devbuf::kernels {

// Each kernel, its argument, and the function that a thread of it runs.
#define DEVBUF_THREAD_KERNELS(X)                                  \
  X(copy_table, table_copy, run_table_copy)                       \
  X(copy_few, inline_copy, run_inline_copy)                       \
  X(copy_strided, strided_copy<few_axes>, run_strided_copy)       \
  X(copy_deep_strided, strided_copy<most_axes>, run_strided_copy) \
  X(convert_items, converting_copy, run_converting_copy)          \
  X(fill_range, range_fill, run_range_fill)                       \
  X(fill_strided, strided_fill<few_axes>, run_strided_fill)       \
  X(fill_deep_strided, strided_fill<most_axes>, run_strided_fill)

// The kernels whose threads cooperate. The function of each is that of a whole block.
#define DEVBUF_BLOCK_KERNELS(X)             \
  X(copy_tiled, tiled_copy, run_tiled_copy) \
  X(crc_tiles, table_crc, run_table_crc)

#define DEVBUF_KERNELS(X) DEVBUF_THREAD_KERNELS(X) DEVBUF_BLOCK_KERNELS(X)

// A launch costs more the larger its argument is, so each strided kernel comes in two sizes.
constexpr u32 few_axes = 5;
constexpr u32 most_axes = 64;
constexpr u32 most_inline_tiles = 32;
constexpr u32 most_threads = 1024;
constexpr u32 most_tiled_threads = 256;
constexpr u32 most_paired_axes = 48;  // each is longer than 1, and no memory has 2^48 bytes
constexpr u32 word_size = 16;

// A kernel's work is cut into tiles: short contiguous copies. Each is moved by a *team* of 1 to 32
// neighbouring threads.
struct tile {
  u64 dst;
  u64 src;
  u64 size;
};

// Any number of tiles, listed in a table.
struct table_copy {
  u64 tiles;  // the table's address, in pinned memory
  u32 count;
  u32 team_shift;  // log2 of the team's size
};

// A few tiles, passed in the argument itself so that they need no table.
struct inline_copy {
  u32 count;
  u32 team_shift;
  tile tiles[most_inline_tiles];
};

// `axis` and `strided_layout` mirror the structs of core/array/strided_layout.hpp.
struct axis {
  u64 count;
  i64 stride;
  u64 index;  // the address of `count` steps in pinned memory, or 0
};

template <u32 Axes>
struct strided_layout {
  u64 base;
  u64 units_per_run;  // see tiling
  u32 depth;
  axis axes[Axes];
};

// How a strided copy is cut into tiles. A *unit* is the longest stretch that is contiguous on both
// sides. Each unit holds `tiles_per_unit` tiles, of which the last may be short. Only the bytes
// from `begin` to `end` are moved.
struct tiling {
  u64 unit;
  u64 tile_size;
  u64 tiles_per_unit;
  u64 first_tile;
  u64 end_tile;
  u64 begin;
  u64 end;
  u32 team_shift;
};

template <u32 Axes>
struct strided_copy {
  tiling tiles;
  strided_layout<Axes> dst;
  strided_layout<Axes> src;
};

// This mirrors the struct of core/array/paired_layout.hpp.
struct paired_axis {
  u64 count;
  i64 dst;
  i64 src;
};

// A copy that converts each element. Its tiles are listed in a table, where a tile's size counts
// elements. Without a table they are cut from the first axis, at each step of the others.
struct converting_copy {
  conversion cast;
  u32 team_shift;
  u64 tile_count;
  u64 tiles;  // the table's address in pinned memory, or 0
  u64 dst;
  u64 src;
  u64 tile_items;
  u64 tiles_per_row;
  u32 depth;
  paired_axis axes[most_paired_axes];
};

// Divides a number below 2^15 by a multiplication.
struct divisor {
  u32 value;
  u32 inverse;  // 2^31 / value, rounded up
};

// A permuted copy. *X* is one or more axes that the source runs along, and *Y* one or more that the
// destination runs along. A block reads a tile of X by Y into shared memory in the source's order,
// and writes it out in the destination's. So both sides are touched in long rows.
//
// At each (x, y) lie one or a few elements, such as a pixel's channels. Where X is short, the
// source's rows lie end to end and are read as one; they are then said to be *joined*. The same
// goes for a short Y and the destination's rows.
struct tiled_copy {
  u64 dst;
  u64 src;
  u64 src_low;  // the source's lowest byte, and the one after its highest
  u64 src_high;
  u64 x_count;
  u64 y_count;
  u64 tiles_x;
  u64 tiles_y;
  u64 tile_count;
  u32 tile_x;
  u32 tile_y;

  // Reading.
  u32 src_x;       // bytes from one x to the next, in the source and in shared memory
  int pitch;       // bytes from one y to the next in shared memory, and in a joined source
  u32 cell_size;   // the source's bytes at one (x, y)
  u32 row_shift;   // log2 of the words in a row of shared memory
  u32 skew_shift;  // see skewed()
  bool src_joined;
  u32 src_alignment;  // a power of two that divides where each row starts, and where the last ends

  // Writing. Element number `q * period + r` of a row is `q` long steps and `r` short ones into it.
  bool dst_joined;
  bool by_words;    // the rows have no gaps, and nothing is converted
  bool even_steps;  // the elements of each word are evenly spaced in shared memory
  conversion cast;
  u32 dst_item;
  u32 src_item;
  divisor period;
  divisor rows;        // in a whole tile
  divisor row_length;  // of a whole tile, in elements
  u32 first_short;     // where r = 0 is in its cell, which is not 0 if the cell is reversed
  int shared_short;
  int shared_long;
  i64 dst_short;
  i64 dst_long;
  i64 dst_y;

  // The axes of X, then those of Y, then the others.
  u32 x_end;
  u32 y_end;
  u32 depth;
  paired_axis axes[most_paired_axes];
};

// Where a byte of a tile is kept in shared memory. A word of padding after every 2^shift bytes puts
// the rows that a warp reads at once into different banks.
constexpr u32 skewed(u32 offset, u32 shift) { return offset + (offset >> shift) * word_size; }
constexpr u32 no_shift = 31;

struct pattern {
  u32 width;
  unsigned char bytes[256];
};

// A fill of contiguous memory. The grid's number of threads must be a multiple of the pattern's
// width.
struct range_fill {
  u64 dst;
  u64 size;
  pattern value;
};

template <u32 Axes>
struct strided_fill {
  tiling tiles;
  strided_layout<Axes> dst;
  u32 word;  // bytes per store: a power of two up to 16 that divides every address and size
  pattern value;
};

// Contiguous bytes at any address, whose CRC-32 remainder one block works out, starting from zero.
struct alignas(word_size) crc_tile {
  u64 start;
  u32 size;
  u32 remainder;
};

// The CRC kernel has a block for each tile of a table in pinned memory, and leaves its results
// there. So it needs no memory on the GPU.
struct table_crc {
  u64 tiles;
};

constexpr u32 crc_threads = 256;
constexpr u32 crc_rows_at_once = 4;  // loads that each thread has in flight
constexpr u32 crc_shared_bytes = (2 * 7 * 32 + crc_threads) * sizeof(u32) + sizeof(crc_tile);

}  // namespace devbuf::kernels
