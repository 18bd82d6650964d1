// What one block of the tiled kernel does. `tiled_copy` in arguments.hpp explains the words.
#pragma once

#include "cuda/kernels/primitives.hpp"

namespace devbuf::kernels {

DEVBUF_BODY u32 quotient(u32 number, divisor by) {
  return static_cast<u32>(u64{number} * by.inverse >> 31);
}

// Where one tile is, and how large. Those at the far edges are cut short.
struct tile_place {
  u64 x;
  u64 y;
  u64 dst;  // `dst` and `src` still lack the offset of each row
  u64 src;
  u32 src_rows;
  u32 src_row_size;
  u32 dst_rows;
  u32 dst_row_length;  // in elements
  u32 shared;          // the offset of its first element
};

DEVBUF_BODY tile_place place_of(const tiled_copy& args, u64 number) {
  const u64 y = divide(number, args.tiles_y) * args.tile_y;
  const u64 x = divide(number, args.tiles_x) * args.tile_x;
  const offsets outer = offsets_at(args.axes, args.y_end, args.depth, number);
  const u32 xs = args.x_count - x < args.tile_x ? static_cast<u32>(args.x_count - x) : args.tile_x;
  const u32 ys = args.y_count - y < args.tile_y ? static_cast<u32>(args.y_count - y) : args.tile_y;
  const u32 y_reach = (ys - 1) * static_cast<u32>(args.pitch < 0 ? -args.pitch : args.pitch);
  const u32 before_first = args.pitch < 0 ? y_reach : 0;
  return {x,
          y,
          args.dst + outer.dst + y * static_cast<u64>(args.dst_y),
          args.src + outer.src + x * args.src_x +
              (args.src_joined ? y * static_cast<u64>(i64{args.pitch}) - before_first : 0),
          args.src_joined ? 1 : ys,
          (xs - 1) * args.src_x + args.cell_size + (args.src_joined ? y_reach : 0),
          args.dst_joined ? 1 : xs,
          (args.dst_joined ? xs : ys) * args.period.value,
          before_first + args.first_short};
}

// An aligned word of the source. It is read bytewise if it sticks out at either end.
DEVBUF_BODY word load_within(const tiled_copy& args, u64 at) {
  if (at >= args.src_low && at + word_size <= args.src_high) return load<word>(at);
  word part{0, 0};
  DEVBUF_KEEP_ROLLED
  for (u32 i = 0; i < word_size; ++i) {
    const bool inside = at + i >= args.src_low && at + i < args.src_high;
    const u64 byte = inside ? u64{load<unsigned char>(at + i)} << (i % 8 * 8) : 0;
    part.low |= i < 8 ? byte : 0;
    part.high |= i < 8 ? 0 : byte;
  }
  return part;
}

// A word that is aligned only to four bytes. The parts beyond its first `size` bytes are not read.
DEVBUF_BODY word load_quarters(u64 at, u32 size) {
  u32 parts[4] = {};
  DEVBUF_UNROLL
  for (u32 i = 0; i < 4; ++i) {
    if (4 * i < size) parts[i] = load<u32>(at + u64{4} * i);
  }
  return {parts[0] | u64{parts[1]} << 32, parts[2] | u64{parts[3]} << 32};
}

// Copies the tile's source rows to shared memory, where each starts on a word. It reads only words
// that hold a byte of a row, but takes any small gaps between the elements along with them.
// `Alignment` is that of the rows: a word, four bytes, or one.
template <u32 Alignment>
DEVBUF_BODY void read_tile(const tiled_copy& args, const tile_place& place, rank thread) {
  constexpr u32 in_flight = Alignment == 1 ? 2 : 4;
  const u32 words =
      ((place.src_rows - 1) << args.row_shift) + (place.src_row_size + word_size - 1) / word_size;
  DEVBUF_KEEP_ROLLED
  for (u32 first = thread.index; first < words; first += in_flight * thread.count) {
    word low[in_flight] = {};
    word high[in_flight] = {};
    u32 shift[in_flight] = {};
    DEVBUF_UNROLL
    for (u32 k = 0; k < in_flight; ++k) {
      const u32 i = first + k * thread.count;
      const u32 row = i >> args.row_shift;
      const u32 column = (i - (row << args.row_shift)) * word_size;
      if (i >= words || column >= place.src_row_size) continue;
      u64 at = place.src + column;
      if (!args.src_joined) at += offsets_at(args.axes, args.x_end, args.y_end, place.y + row).src;
      if (Alignment == word_size) low[k] = load<word>(at);
      if (Alignment == 4) low[k] = load_quarters(at, place.src_row_size - column);
      if (Alignment != 1) continue;
      shift[k] = static_cast<u32>(at) % word_size;
      low[k] = load_within(args, at - shift[k]);
      if (shift[k] != 0 && column + word_size - shift[k] < place.src_row_size) {
        high[k] = load_within(args, at - shift[k] + word_size);
      }
    }
    DEVBUF_UNROLL
    for (u32 k = 0; k < in_flight; ++k) {
      const u32 i = first + k * thread.count;
      if (i >= words) continue;
      store_shared(skewed(i * word_size, args.skew_shift),
                   Alignment != 1 ? low[k] : shifted(low[k], high[k], shift[k]));
    }
  }
}

// Element number `q * period + r` of a destination row.
struct row_position {
  u32 q;
  u32 r;
};

DEVBUF_BODY row_position position_of(const tiled_copy& args, u32 element) {
  const u32 q = quotient(element, args.period);
  return {q, element - q * args.period.value};
}

// An element's offset in the tile, before skewed(). Negative steps wrap, and so still add up.
DEVBUF_BODY u32 offset_in_tile(const tiled_copy& args, const tile_place& place, u32 row,
                               row_position at) {
  return place.shared + row * args.src_x + at.q * static_cast<u32>(args.shared_long) +
         at.r * static_cast<u32>(args.shared_short);
}

// The word of a destination row that starts with element `first`.
template <u32 Size>
DEVBUF_BODY word gather_word(const tiled_copy& args, const tile_place& place, u32 row, u32 first) {
  word result{0, 0};
  if (args.even_steps) {
    const u32 at = skewed(offset_in_tile(args, place, row, {first, 0}), args.skew_shift);
    DEVBUF_UNROLL
    for (u32 i = 0; i < word_size / Size; ++i) {
      put_item<Size>(result, i,
                     load_shared<bits_of<Size>>(at + i * static_cast<u32>(args.shared_long)));
    }
    return result;
  }
  row_position position = position_of(args, first);
  u32 at = offset_in_tile(args, place, row, position);
  const auto short_step = static_cast<u32>(args.shared_short);
  const u32 wrap = static_cast<u32>(args.shared_long) - (args.period.value - 1) * short_step;
  DEVBUF_UNROLL
  for (u32 i = 0; i < word_size / Size; ++i) {
    put_item<Size>(result, i, load_shared<bits_of<Size>>(skewed(at, args.skew_shift)));
    const bool wraps = position.r + 1 == args.period.value;
    position.r = wraps ? 0 : position.r + 1;
    at += wraps ? wrap : short_step;
  }
  return result;
}

// Writes the destination's rows in aligned words. Eight neighbouring threads write one cache line,
// and the next eight a line of the next row, so that a warp reads from different banks.
template <u32 Size>
DEVBUF_BODY void write_words(const tiled_copy& args, const tile_place& place, rank thread) {
  constexpr u32 per_word = word_size / Size;
  constexpr u32 per_line = 8;
  const u32 length = place.dst_row_length;
  const u32 words = (length + per_word - 1) / per_word;
  const u32 lines = (words + per_line - 1) / per_line * args.rows.value;
  DEVBUF_KEEP_ROLLED
  for (u32 line = thread.index / per_line; line < lines; line += thread.count / per_line) {
    const u32 along = quotient(line, args.rows);
    const u32 row = line - along * args.rows.value;
    const u32 number = along * per_line + thread.index % per_line;
    if (row >= place.dst_rows || number >= words) continue;
    const u64 start = place.dst + offsets_at(args.axes, 0, args.x_end, place.x + row).dst;
    // The words are numbered from the row's first whole line, and wrap round to its start.
    const u32 boundary = words < per_line ? word_size : per_line * word_size;
    u32 first = (static_cast<u32>(-start) & (boundary - 1)) / Size + number * per_word;
    if (first >= words * per_word) first -= words * per_word;
    if (first + per_word <= length) {
      store(start + u64{first} * Size, gather_word<Size>(args, place, row, first));
      continue;
    }
    // What is left at the row's end, and what came before its first whole word.
    DEVBUF_KEEP_ROLLED
    for (u32 i = first; i < first + per_word; ++i) {
      const u32 element = i < words * per_word ? i : i - words * per_word;
      if (element >= length) continue;
      const u32 at = offset_in_tile(args, place, row, position_of(args, element));
      store(start + u64{element} * Size, load_shared<bits_of<Size>>(skewed(at, args.skew_shift)));
    }
  }
}

DEVBUF_BODY u64 load_shared_item(u32 at, u32 size) {
  switch (size) {
    case 1: return load_shared<unsigned char>(at);
    case 2: return load_shared<unsigned short>(at);
    case 4: return load_shared<u32>(at);
    default: return load_shared<u64>(at);
  }
}

// Writes one element at a time, for rows with gaps and for conversions.
DEVBUF_BODY void write_items(const tiled_copy& args, const tile_place& place, rank thread) {
  const u32 count = place.dst_rows * args.row_length.value;
  DEVBUF_KEEP_ROLLED
  for (u32 i = thread.index; i < count; i += thread.count) {
    const u32 row = quotient(i, args.row_length);
    const u32 element = i - row * args.row_length.value;
    if (element >= place.dst_row_length) continue;
    const row_position position = position_of(args, element);
    const u64 bits = load_shared_item(
        skewed(offset_in_tile(args, place, row, position), args.skew_shift), args.src_item);
    const u64 at = place.dst + offsets_at(args.axes, 0, args.x_end, place.x + row).dst +
                   position.q * static_cast<u64>(args.dst_long) +
                   position.r * static_cast<u64>(args.dst_short);
    store_part(at, {args.cast ? convert_item(args.cast, bits) : bits, 0}, args.dst_item);
  }
}

DEVBUF_BODY void run_tiled_copy(const tiled_copy& args, rank block) {
  for (u64 i = block.index; i < args.tile_count; i += block.count) {
    const tile_place place = place_of(args, i);
    in_phase([&](rank thread) {
      if (args.src_alignment == word_size) return read_tile<word_size>(args, place, thread);
      if (args.src_alignment >= 4) return read_tile<4>(args, place, thread);
      read_tile<1>(args, place, thread);
    });
    in_phase([&](rank thread) {
      switch (args.by_words ? args.dst_item : 0) {
        case 1: return write_words<1>(args, place, thread);
        case 2: return write_words<2>(args, place, thread);
        case 4: return write_words<4>(args, place, thread);
        case 8: return write_words<8>(args, place, thread);
        default: return write_items(args, place, thread);
      }
    });
  }
}

}  // namespace devbuf::kernels
