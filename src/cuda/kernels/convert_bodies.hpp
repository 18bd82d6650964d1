// What one thread of the converting kernel does.
#pragma once

#include "cuda/kernels/primitives.hpp"

namespace devbuf::kernels {

// `count` elements, and the bytes from each to the next on the two sides.
struct item_row {
  u64 dst;
  u64 src;
  u32 count;
  i64 dst_step;
  i64 src_step;
};

// load_item() and store_item() take any alignment.
DEVBUF_BODY u64 load_item(u64 at, u32 size) {
  if ((at & (size - 1)) == 0) return load_part(at, size < 8 ? size : 8).low;
  u64 bits = 0;
  DEVBUF_KEEP_ROLLED
  for (u32 i = 0; i < size; ++i) bits |= u64{load<unsigned char>(at + i)} << (8 * i);
  return bits;
}

DEVBUF_BODY void store_item(u64 at, u64 bits, u32 size) {
  if ((at & (size - 1)) == 0) return store_part(at, {bits, 0}, size < 8 ? size : 8);
  DEVBUF_KEEP_ROLLED
  for (u32 i = 0; i < size; ++i) store(at + i, static_cast<unsigned char>(bits >> (8 * i)));
}

// A few elements in registers, on their way from one type to another. A loop for each pair of types
// would take the driver seconds to compile. So they go in steps, through an int32 or a float32,
// just as convert_item does.
template <u32 ToSize, u32 FromSize, u32 Count>
struct item_batch {
  bits_of<(ToSize == 8 || FromSize == 8 ? 8 : 4)> items[Count];
  scalar type;

  template <scalar To, scalar From>
  DEVBUF_BODY void step_if(bool wanted) {
    if (!wanted || type != From) return;
    DEVBUF_UNROLL
    for (auto& item : items)
      item = static_cast<bits_of<size_of(To)>>(convert_item({To, From}, item));
    type = To;
  }

  template <scalar... From>
  DEVBUF_BODY void widen() {
    (step_if<is_float(From) ? scalar::float32 : scalar::int32, From>(size_of(From) == FromSize),
     ...);
  }

  template <scalar From, scalar... To>
  DEVBUF_BODY void finish(scalar to) {
    (step_if<To, From>(size_of(To) == ToSize && to == To), ...);
  }

  DEVBUF_BODY void convert_to(scalar to) {
    widen<scalar::boolean, scalar::uint8, scalar::int8, scalar::uint16, scalar::int16,
          scalar::float8_e4m3fn, scalar::float8_e5m2, scalar::float16, scalar::bfloat16>();
    step_if<scalar::float32, scalar::int32>(FromSize < 4 && is_float(to));
    finish<scalar::float32, scalar::float8_e4m3fn, scalar::float8_e5m2, scalar::float16,
           scalar::bfloat16, scalar::float64>(to);
    finish<scalar::int32, scalar::int64>(to);
    if (FromSize == 4) finish<scalar::int32, scalar::float64>(to);
    if (FromSize == 4) finish<scalar::uint32, scalar::float64>(to);
    if (FromSize == 8) finish<scalar::float64, scalar::float32>(to);
  }
};

// Converts as many whole groups as the row has, if it is dense and aligned. A group is what one
// load and one store move. Returns the number of elements done.
template <u32 ToSize, u32 FromSize>
DEVBUF_BODY u32 convert_groups(const item_row& row, conversion cast, rank member) {
  constexpr u32 wider = ToSize > FromSize ? ToSize : FromSize;
  constexpr u32 group = wider == 1 ? 8 : word_size / wider;
  constexpr u32 in_flight = group == 8 ? 2 : 4;
  constexpr u32 dst_size = group * ToSize;
  constexpr u32 src_size = group * FromSize;
  const bool aligned = row.dst % dst_size == 0 && row.src % src_size == 0;
  if (!aligned || row.dst_step != ToSize || row.src_step != FromSize) return 0;
  const u32 groups = row.count / group;
  DEVBUF_KEEP_ROLLED
  for (u32 first = member.index; first < groups; first += in_flight * member.count) {
    word loaded[in_flight] = {};
    DEVBUF_UNROLL
    for (u32 k = 0; k < in_flight; ++k) {
      const u32 i = first + k * member.count;
      if (i < groups) loaded[k] = load_part(row.src + u64{i} * src_size, src_size);
    }
    item_batch<ToSize, FromSize, in_flight * group> batch{{}, cast.from};
    DEVBUF_UNROLL
    for (u32 j = 0; j < in_flight * group; ++j) {
      batch.items[j] = item_at<FromSize>(loaded[j / group], j % group);
    }
    batch.convert_to(cast.to);
    DEVBUF_UNROLL
    for (u32 k = 0; k < in_flight; ++k) {
      word result{0, 0};
      DEVBUF_UNROLL
      for (u32 j = 0; j < group; ++j) put_item<ToSize>(result, j, batch.items[k * group + j]);
      const u32 i = first + k * member.count;
      if (i < groups) store_part(row.dst + u64{i} * dst_size, result, dst_size);
    }
  }
  return groups * group;
}

DEVBUF_BODY u32 convert_any_groups(const item_row& row, conversion cast, rank member) {
  switch (size_of(cast.to) << 4 | size_of(cast.from)) {
    case 0x11: return convert_groups<1, 1>(row, cast, member);
    case 0x21: return convert_groups<2, 1>(row, cast, member);
    case 0x41: return convert_groups<4, 1>(row, cast, member);
    case 0x81: return convert_groups<8, 1>(row, cast, member);
    case 0x22: return convert_groups<2, 2>(row, cast, member);
    case 0x42: return convert_groups<4, 2>(row, cast, member);
    case 0x82: return convert_groups<8, 2>(row, cast, member);
    case 0x24: return convert_groups<2, 4>(row, cast, member);
    case 0x84: return convert_groups<8, 4>(row, cast, member);
    default: return convert_groups<4, 8>(row, cast, member);
  }
}

// The elements that convert_groups() leaves go one element at a time, with two loads in flight.
DEVBUF_BODY void convert_row(const item_row& row, conversion cast, rank member) {
  const auto load_at = [&](u32 i) {
    return i < row.count
               ? load_item(row.src + i * static_cast<u64>(row.src_step), size_of(cast.from))
               : 0;
  };
  u32 i = convert_any_groups(row, cast, member) + member.index;
  DEVBUF_KEEP_ROLLED
  for (u64 next = load_at(i); i < row.count; i += member.count) {
    const u64 now = next;
    next = load_at(i + member.count);
    store_item(row.dst + i * static_cast<u64>(row.dst_step), convert_item(cast, now),
               size_of(cast.to));
  }
}

DEVBUF_BODY item_row row_of_tile(const converting_copy& args, u64 number) {
  const paired_axis& inner = args.axes[0];
  if (args.tiles != 0) {
    const tile listed = load_tile(args.tiles, static_cast<u32>(number));
    return {listed.dst, listed.src, static_cast<u32>(listed.size), inner.dst, inner.src};
  }
  const u64 first =
      (args.depth == 1 ? number : divide(number, args.tiles_per_row)) * args.tile_items;
  const u64 left = inner.count - first;
  const offsets row = offsets_at(args.axes, 1, args.depth, number);
  return {args.dst + row.dst + first * static_cast<u64>(inner.dst),
          args.src + row.src + first * static_cast<u64>(inner.src),
          static_cast<u32>(left < args.tile_items ? left : args.tile_items), inner.dst, inner.src};
}

DEVBUF_BODY void run_converting_copy(const converting_copy& args, rank thread) {
  const rank team = team_of(thread, args.team_shift);
  for (u64 i = team.index; i < args.tile_count; i += team.count) {
    convert_row(row_of_tile(args, i), args.cast, place_in_team(thread, args.team_shift));
  }
}

}  // namespace devbuf::kernels
