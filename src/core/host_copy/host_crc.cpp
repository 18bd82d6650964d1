#include "core/host_copy/host_crc.hpp"

#include <array>
#include <bit>
#include <cstring>

#include "core/base/tuning.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace devbuf::crc {
namespace {

static_assert(std::endian::native == std::endian::little);

template <class T>
T read(address at) noexcept {
  T value;
  std::memcpy(&value, host_pointer(at), sizeof value);
  return value;
}

constexpr product_table<8> word_table(x_to_32);

u32 times_x_to_32(u32 value) noexcept {
  return product_table<8>::times(
      value, [](u32 first, u32 digit) { return word_table.products[first + digit]; });
}

u32 by_table(u32 remainder, address at, std::size_t size) noexcept {
  for (; size >= 4; at += 4, size -= 4) remainder = times_x_to_32(remainder ^ read<u32>(at));
  for (; size != 0; ++at, --size) {
    // A byte in the top digit is 24 powers lower, so the table multiplies it by x^8.
    const u32 digit = (remainder ^ read<unsigned char>(at)) % 256;
    remainder = (remainder >> 8) ^ word_table.products[3 * 256 + digit];
  }
  return remainder;
}

#ifdef __x86_64__

bool has_instructions() noexcept { return __builtin_cpu_supports("pclmul"); }

// *Folding* replaces 16 bytes by a product that has the same remainder when it is added to the 16
// bytes that lie `Distance` further on. So the data shrinks, and is never divided. Each half is
// multiplied by a factor of its own. In this bit order, the carry-less product of 64 bits and 32
// comes out 33 powers too high.
template <u64 Distance>
constexpr std::array<u64, 2> folding_factors{x_to(8 * Distance + 64 - 33), x_to(8 * Distance - 33)};

template <u64 Distance>
[[gnu::target("pclmul")]] __m128i fold(__m128i lane, __m128i onto) noexcept {
  const auto factors = std::bit_cast<__m128i>(folding_factors<Distance>);
  return _mm_clmulepi64_si128(lane, factors, 0x00) ^ _mm_clmulepi64_si128(lane, factors, 0x11) ^
         onto;
}

// The bytes that are folded side by side, so that no multiplication waits for the one before.
constexpr std::size_t block = 2 * cache_line;

void prefetch_block(address at) noexcept {
  __builtin_prefetch(host_pointer(at), 0, 2);
  __builtin_prefetch(host_pointer(at + cache_line), 0, 2);
}

// fold_blocks() and its AVX2 form fold the block at `lanes` onto each block from `at` to `end`.
[[gnu::target("pclmul")]] void fold_blocks(__m128i* lanes, address at, address end) noexcept {
  __m128i sums[block / 16];
  std::memcpy(sums, lanes, block);
  for (const std::size_t ahead = tuning.lookahead; at != end; at += block) {
    prefetch_block(at + ahead);
#pragma GCC unroll 8
    for (std::size_t i = 0; i < block / 16; ++i) {
      sums[i] = fold<block>(sums[i], read<__m128i>(at + 16 * i));
    }
  }
  std::memcpy(lanes, sums, block);
}

[[gnu::target("avx2,vpclmulqdq")]] void fold_blocks_in_pairs(__m128i* lanes, address at,
                                                             address end) noexcept {
  const __m256i factors =
      _mm256_broadcastsi128_si256(std::bit_cast<__m128i>(folding_factors<block>));
  __m256i sums[block / 32];
  std::memcpy(sums, lanes, block);
  for (const std::size_t ahead = tuning.lookahead; at != end; at += block) {
    prefetch_block(at + ahead);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < block / 32; ++i) {
      sums[i] = _mm256_clmulepi64_epi128(sums[i], factors, 0x00) ^
                _mm256_clmulepi64_epi128(sums[i], factors, 0x11) ^
                _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at) + i);
    }
  }
  std::memcpy(lanes, sums, block);
}

[[gnu::target("pclmul")]] u32 by_instructions(u32 remainder, address at,
                                              std::size_t size) noexcept {
  if (size < 32) return by_table(remainder, at, size);
  const address end = at + size;
  __m128i sum = read<__m128i>(at) ^ _mm_cvtsi32_si128(static_cast<int>(remainder));
  if (size >= 2 * block) {
    __m128i lanes[block / 16];
    std::memcpy(lanes, host_pointer(at), block);
    lanes[0] = sum;
    const bool in_pairs = tuning.crc_vector_max >= 32 && __builtin_cpu_supports("avx2") &&
                          __builtin_cpu_supports("vpclmulqdq");
    (in_pairs ? fold_blocks_in_pairs : fold_blocks)(lanes, at + block, end - size % block);
    sum = lanes[0];
    for (std::size_t i = 1; i < block / 16; ++i) sum = fold<16>(sum, lanes[i]);
    at = end - size % block;
  } else {
    at += 16;
  }
  for (; end - at >= 16; at += 16) sum = fold<16>(sum, read<__m128i>(at));
  return by_table(by_table(0, address_of(&sum), 16), at, end - at);
}

[[gnu::target("pclmul")]] u32 multiply_by_instructions(u32 a, u32 b) noexcept {
  const __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(a), _mm_cvtsi64_si128(b), 0);
  // The product has 63 bits. Its low half has the high powers.
  const u64 bits = static_cast<u64>(_mm_cvtsi128_si64(product)) << 1;
  return times_x_to_32(static_cast<u32>(bits)) ^ static_cast<u32>(bits >> 32);
}

#elif defined(__aarch64__)

bool has_instructions() noexcept { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }

// GCC and Clang spell the target attribute for the intrinsic differently.
u32 after_word(u32 remainder, u64 word) noexcept {
  asm volatile(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(remainder) : "r"(word));
  return remainder;
}

// Each instruction waits two or three cycles for the one before, so three parts go side by side.
u32 by_instructions(u32 remainder, address at, std::size_t size) noexcept {
  constexpr std::size_t part = 4 * kib;
  for (; size >= 3 * part; at += 3 * part, size -= 3 * part) {
    u32 second = 0;
    u32 third = 0;
    for (address word = at; word != at + part; word += 8) {
      remainder = after_word(remainder, read<u64>(word));
      second = after_word(second, read<u64>(word + part));
      third = after_word(third, read<u64>(word + 2 * part));
    }
    remainder = after_zeros(after_zeros(remainder, part) ^ second, part) ^ third;
  }
  for (; size >= 8; at += 8, size -= 8) remainder = after_word(remainder, read<u64>(at));
  return by_table(remainder, at, size);
}

u32 multiply_by_instructions(u32 a, u32 b) noexcept {
  u64 bits = 0;
  for (u32 i = 0; i < 32; ++i) bits ^= u64{a & (1U << i)} * b << 1;
  // The low half has the high powers.
  return after_word(0, bits << 32) ^ static_cast<u32>(bits >> 32);
}

#else

bool has_instructions() noexcept { return false; }
constexpr auto by_instructions = by_table;
constexpr auto multiply_by_instructions = multiply;

#endif

bool use_instructions() noexcept { return tuning.crc_vector_max != 0 && has_instructions(); }

// Entry i is the factor for 2^i bytes.
constexpr std::array<u32, 64> byte_powers = [] {
  std::array<u32, 64> powers{x_to(8)};
  for (std::size_t i = 1; i < powers.size(); ++i)
    powers[i] = multiply(powers[i - 1], powers[i - 1]);
  return powers;
}();

}  // namespace

u32 after_bytes(u32 remainder, address start, std::size_t size) noexcept {
  return (use_instructions() ? by_instructions : by_table)(remainder, start, size);
}

u32 after_zeros(u32 remainder, std::size_t size) noexcept {
  const auto times = use_instructions() ? multiply_by_instructions : multiply;
  for (; size != 0; size &= size - 1) {
    remainder = times(remainder, byte_powers[static_cast<std::size_t>(std::countr_zero(size))]);
  }
  return remainder;
}

}  // namespace devbuf::crc
