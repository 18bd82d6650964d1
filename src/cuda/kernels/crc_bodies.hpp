// What one block of the CRC-32 kernel does. core/array/crc_polynomial.hpp has the mathematics.
//
// A block reads its tile in rows of one word for each thread. Every 32-bit column keeps a remainder
// of its own, which at each row is multiplied by a constant and has that row's bits added. At the
// end the columns are multiplied into place and summed. Zeros ahead of the data change no
// remainder, so the rows are counted back from the tile's last whole word.
#pragma once

#include "core/array/crc_polynomial.hpp"
#include "cuda/kernels/primitives.hpp"

namespace devbuf::kernels {

// With five-bit digits, each of a digit's 32 products is in a bank of shared memory of its own. So
// a warp's look-ups never conflict, whatever the data.
using crc_table = crc::product_table<5>;

constexpr u32 crc_row = crc_threads * word_size;

// The CRC's tables are worked out at compile time, and loaded with the module.
struct crc_constants {
  constexpr crc_constants() {
    const u32 per_word = crc::x_to(u64{8} * word_size);
    u32 weight = crc::x_to_32;
    for (u32& each : weights) {
      each = weight;
      weight = crc::multiply(weight, per_word);
    }
  }

  crc_table next_row{crc::x_to(u64{8} * crc_row)};
  crc_table next_column{crc::x_to_32};
  u32 weights[crc_threads] = {};  // weights[n] is for a word with n words after it
};
DEVBUF_GLOBAL constexpr crc_constants crc_factors;

// Where things are in shared memory. The tile goes first, so that the tables are not aligned to
// their rows. Otherwise NVRTC turns each look-up's free addition into an OR that costs a cycle.
constexpr u32 crc_tile_at = 0;
constexpr u32 crc_next_row_at = crc_tile_at + sizeof(crc_tile);
constexpr u32 crc_next_column_at = crc_next_row_at + sizeof(crc_table);
constexpr u32 crc_sums_at = crc_next_column_at + sizeof(crc_table);
static_assert(crc_sums_at + 4 * crc_threads == crc_shared_bytes);

struct alignas(word_size) crc_columns {
  u32 at[4];
};

DEVBUF_BODY u32 times_table(u32 table_at, u32 value) {
  return crc_table::times(value, [=](u32 first, u32 digit) {
    return load_shared<u32>(table_at + 4 * first + 4 * digit);
  });
}

// A word that ends with the few bytes from `start` to `end`, and has zeros before them.
DEVBUF_BODY crc_columns first_word(u64 start, u64 end) {
  word bytes{0, 0};
  DEVBUF_KEEP_ROLLED
  for (u64 at = start; at < end; ++at) {
    bytes = shifted(bytes, {load<unsigned char>(at), 0}, 1);
  }
  return {{item_at<4>(bytes, 0), item_at<4>(bytes, 1), item_at<4>(bytes, 2), item_at<4>(bytes, 3)}};
}

// One thread's part of the remainder of the bytes from `start` to `end`, which is aligned. The
// thread's last word has `after` words after it.
DEVBUF_BODY u32 column_remainder(u64 start, u64 end, u32 after) {
  const auto size = static_cast<u32>(end - start);
  if (after * word_size >= size) return 0;
  // The rows go in whole batches, of which the first may begin with zeros. All threads have as many
  // batches, so that a warp's loads stay side by side.
  const u32 batches = (size - 1) / (crc_rows_at_once * crc_row) + 1;
  const u32 words = size / word_size;
  u64 at = end - u64{after + 1} * word_size - u64{batches * crc_rows_at_once - 1} * crc_row;
  const u64 whole_from = end - u64{words} * word_size;
  const crc_columns part =
      after == words % crc_threads ? first_word(start, whole_from) : crc_columns{};
  crc_columns rows[crc_rows_at_once];
  DEVBUF_UNROLL
  for (crc_columns& row : rows) {
    row = at + word_size == whole_from ? part : crc_columns{};
    if (at >= whole_from) row = load<crc_columns>(at);
    at += crc_row;
  }
  crc_columns sums{};
  DEVBUF_KEEP_ROLLED
  for (u32 left = batches; left != 0; --left) {
    DEVBUF_UNROLL
    for (crc_columns& row : rows) {
      DEVBUF_UNROLL
      for (u32 i = 0; i < 4; ++i) sums.at[i] = times_table(crc_next_row_at, sums.at[i]) ^ row.at[i];
      if (left > 1) row = load<crc_columns>(at);
      at += crc_row;
    }
  }

  u32 sum = sums.at[0];
  DEVBUF_UNROLL
  for (u32 i = 1; i < 4; ++i) sum = times_table(crc_next_column_at, sum) ^ sums.at[i];
  return crc::multiply(sum, crc_factors.weights[after]);
}

// Where the tile's last whole word ends, or its start if no word ends within it.
DEVBUF_BODY u64 end_of_words(const crc_tile& mine) {
  const u64 end = (mine.start + mine.size) / word_size * word_size;
  return end > mine.start ? end : mine.start;
}

DEVBUF_BODY void run_table_crc(const table_crc& args, rank block) {
  const u64 entry = args.tiles + block.index * sizeof(crc_tile);
  in_phase([&](rank thread) {
    const u32 i = thread.index;
    if (i < crc_table::digits * crc_table::values) {
      store_shared(crc_next_row_at + 4 * i, crc_factors.next_row.products[i]);
      store_shared(crc_next_column_at + 4 * i, crc_factors.next_column.products[i]);
    } else if (i == crc_threads - 1) {
      // The entry is across the bus, so only one thread fetches it.
      store_shared(crc_tile_at, load<crc_tile>(entry));
    }
  });
  in_phase([&](rank thread) {
    const auto mine = load_shared<crc_tile>(crc_tile_at);
    store_shared(crc_sums_at + 4 * thread.index,
                 column_remainder(mine.start, end_of_words(mine), crc_threads - 1 - thread.index));
  });
  in_phase([&](rank thread) {
    if (thread.index != 0) return;
    auto mine = load_shared<crc_tile>(crc_tile_at);
    u32 sum = 0;
    for (u32 i = 0; i < 4 * crc_threads; i += word_size) {
      const auto four = load_shared<crc_columns>(crc_sums_at + i);
      sum ^= four.at[0] ^ four.at[1] ^ four.at[2] ^ four.at[3];
    }
    DEVBUF_KEEP_ROLLED
    for (u64 at = end_of_words(mine); at < mine.start + mine.size; ++at) {
      sum = crc::times_x(sum ^ load<unsigned char>(at), 8);
    }
    mine.remainder = sum;
    store(entry, mine);
  });
}

}  // namespace devbuf::kernels
