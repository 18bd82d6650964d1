// What the kernels' bodies are built from. The bodies are plain C++, so that the test driver can
// run them on the CPU. Whoever includes them first defines:
//
//   DEVBUF_BODY                         Marks a function.
//   DEVBUF_GLOBAL                       Marks a constant that lies in global memory.
//   DEVBUF_UNROLL, DEVBUF_KEEP_ROLLED   Mark a loop.
//   load<T>(at), store(at, value)       Reach global memory.
//   load_shared<T>, store_shared        Reach the block's shared memory, by offset.
//   in_phase(step)                      Has each thread of the block run `step(its rank)`, and then
//                                       wait for the others.
#pragma once

#include "cuda/kernels/arguments.hpp"

namespace devbuf::kernels {

// An index and a count: of a thread in its team, block or grid, or a team or a block in the grid.
struct rank {
  u32 index;
  u32 count;
};

DEVBUF_BODY rank team_of(rank thread, u32 shift) {
  return {thread.index >> shift, thread.count >> shift};
}
DEVBUF_BODY rank place_in_team(rank thread, u32 shift) {
  return {thread.index & ((1U << shift) - 1), 1U << shift};
}

// The widest load or store.
struct alignas(word_size) word {
  u64 low;
  u64 high;
};

// A team writes `size` bytes, taking each word from `read(offset)`. Each thread has four loads in
// flight before its first store, which is what lets a few SMs fill the bus.
template <class Word, class Read>
DEVBUF_BODY void move_words(u64 dst, u32 size, rank member, Read read) {
  const u32 step = member.count * static_cast<u32>(sizeof(Word));
  u32 at = member.index * static_cast<u32>(sizeof(Word));
  for (; at + 3 * step < size; at += 4 * step) {
    const Word a = read(at);
    const Word b = read(at + step);
    const Word c = read(at + 2 * step);
    const Word d = read(at + 3 * step);
    store(dst + at, a);
    store(dst + at + step, b);
    store(dst + (at + 2 * step), c);
    store(dst + (at + 3 * step), d);
  }
  for (; at < size; at += step) store(dst + at, read(at));
}

// The 16 bytes that start `shift` bytes into two neighbouring words.
DEVBUF_BODY word shifted(word a, word b, u32 shift) {
  const u64 first = shift < 8 ? a.low : a.high;
  const u64 second = shift < 8 ? a.high : b.low;
  const u64 third = shift < 8 ? b.low : b.high;
  const u32 bits = shift % 8 * 8;
  if (bits == 0) return {first, second};
  return {first >> bits | second << (64 - bits), second >> bits | third << (64 - bits)};
}

// These two move the first `size` bytes of a word. That is a power of two, and divides the address.
DEVBUF_BODY word load_part(u64 at, u32 size) {
  switch (size) {
    case 1: return {load<unsigned char>(at), 0};
    case 2: return {load<unsigned short>(at), 0};
    case 4: return {load<u32>(at), 0};
    case 8: return {load<u64>(at), 0};
    default: return load<word>(at);
  }
}

DEVBUF_BODY void store_part(u64 at, word value, u32 size) {
  switch (size) {
    case 1: return store(at, static_cast<unsigned char>(value.low));
    case 2: return store(at, static_cast<unsigned short>(value.low));
    case 4: return store(at, static_cast<u32>(value.low));
    case 8: return store(at, value.low);
    default: return store(at, value);
  }
}

// Sets element `i` of a word, whose bits there are still zero. `bits` may have more above its size.
template <u32 Size>
DEVBUF_BODY void put_item(word& into, u32 i, u64 bits) {
  (i * Size < 8 ? into.low : into.high) |= u64{static_cast<bits_of<Size>>(bits)}
                                           << (i * Size % 8 * 8);
}

template <u32 Size>
DEVBUF_BODY bits_of<Size> item_at(word from, u32 i) {
  return static_cast<bits_of<Size>>((i * Size < 8 ? from.low : from.high) >> (i * Size % 8 * 8));
}

DEVBUF_BODY tile load_tile(u64 table, u32 index) {
  const u64 at = table + index * sizeof(tile);
  return {load<u64>(at), load<u64>(at + 8), load<u64>(at + 16)};
}

// Divides `value` in place and returns the remainder. Division is slow, and the divisor is often 1.
DEVBUF_BODY u64 divide(u64& value, u64 divisor) {
  if (divisor == 1) return 0;
  const u64 whole = value;
  value = whole / divisor;
  return whole - value * divisor;
}

// How far a step is from the first, on each side.
struct offsets {
  u64 dst;
  u64 src;
};

// The offsets at `step` through the axes from `first`, which is the innermost, up to `end`.
DEVBUF_BODY offsets offsets_at(const paired_axis* axes, u32 first, u32 end, u64 step) {
  offsets sum{0, 0};
  DEVBUF_KEEP_ROLLED
  for (u32 i = first; i < end; ++i) {
    const u64 along = i + 1 == end ? step : divide(step, axes[i].count);
    sum.dst += along * static_cast<u64>(axes[i].dst);
    sum.src += along * static_cast<u64>(axes[i].src);
  }
  return sum;
}

}  // namespace devbuf::kernels
