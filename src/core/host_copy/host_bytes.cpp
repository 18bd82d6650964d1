#include "core/host_copy/host_bytes.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/base/tuning.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace devbuf {
namespace {

// stream_lines() writes whole cache lines; `dst` is aligned to one. Call it only if can_stream().
#ifdef __x86_64__

bool can_stream() noexcept { return __builtin_cpu_supports("avx2"); }

[[gnu::target("avx2")]] void stream_lines(std::byte* dst, const std::byte* src,
                                          std::size_t size) noexcept {
  const address ahead = address_of(src) + tuning.lookahead;
  for (std::size_t i = 0; i < size; i += cache_line) {
    __builtin_prefetch(host_pointer(ahead + i), 0, 2);
    const auto* const from = reinterpret_cast<const __m256i*>(src + i);
    auto* const to = reinterpret_cast<__m256i*>(dst + i);
    const __m256i low = _mm256_loadu_si256(from);
    const __m256i high = _mm256_loadu_si256(from + 1);
    _mm256_stream_si256(to, low);
    _mm256_stream_si256(to + 1, high);
  }
}

#elif defined(__aarch64__)

bool can_stream() noexcept { return true; }

void stream_lines(std::byte* dst, const std::byte* src, std::size_t size) noexcept {
  using line = std::byte[cache_line];
  const address ahead = address_of(src) + tuning.lookahead;
  for (std::size_t i = 0; i < size; i += cache_line) {
    __builtin_prefetch(host_pointer(ahead + i), 0, 2);
    const auto* const from = reinterpret_cast<const std::uint8_t*>(src + i);
    // GCC has no intrinsic for the non-temporal store. The output tells it which bytes change.
    asm("stnp %q2, %q3, [%1]\n\tstnp %q4, %q5, [%1, #32]"
        : "=m"(*reinterpret_cast<line*>(dst + i))
        : "r"(dst + i), "w"(vld1q_u8(from)), "w"(vld1q_u8(from + 16)), "w"(vld1q_u8(from + 32)),
          "w"(vld1q_u8(from + 48)));
  }
}

#else

bool can_stream() noexcept { return false; }
void stream_lines(std::byte*, const std::byte*, std::size_t) noexcept {}

#endif

bool try_streaming(std::byte* dst, const std::byte* src, std::size_t size) noexcept {
  constexpr std::size_t shortest = 4 * cache_line;
  if (size < shortest || !can_stream()) return false;
  const std::size_t head = -address_of(dst) % cache_line;
  const std::size_t body = (size - head) / cache_line * cache_line;
  std::memcpy(dst, src, head);
  stream_lines(dst + head, src + head, body);
  std::memcpy(dst + head + body, src + head + body, size - head - body);
  return true;
}

// A constant width turns each memcpy into a move or two.
template <std::size_t Width>
void copy_narrow_rows(const rows& part) noexcept {
  for_each_row(part, [](address dst, address src) {
    std::memcpy(host_pointer(dst), host_pointer(src), Width);
  });
}

// Prefetches a few rows ahead, because the hardware prefetcher does not follow a source whose short
// rows have gaps between them.
void copy_wide_rows(const rows& part, stores how) noexcept {
  const bool gaps = std::cmp_greater(std::abs(part.src_pitch), part.width);
  const std::size_t fetched = gaps ? std::min(part.width, tuning.lookahead) : 0;
  const address ahead = (tuning.lookahead / part.width + 1) * static_cast<address>(part.src_pitch);
  // A row's last line is shared with other bytes, and so takes ordinary stores, which must read it.
  const bool ragged =
      how == stores::streaming && std::cmp_not_equal(part.dst_pitch, part.width) &&
      (part.dst | static_cast<address>(part.dst_pitch) | part.width) % cache_line != 0;
  const address ragged_ahead = 8 * static_cast<address>(part.dst_pitch) + part.width;
  for_each_row(part, [&](address dst, address src) {
    if (ragged) __builtin_prefetch(host_pointer(dst + ragged_ahead - 1), 1);
    for (std::size_t i = 0; i < fetched; i += cache_line) {
      __builtin_prefetch(host_pointer(src + ahead + i), 0, 2);
    }
    copy_bytes(dst, src, part.width, how);
  });
}

}  // namespace

bool use_wide_vectors() noexcept {
#ifdef __x86_64__
  return tuning.wide_vectors != 0 && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("f16c");
#elif defined(__aarch64__)
  return tuning.wide_vectors != 0;
#else
  return false;
#endif
}

void copy_bytes(address dst, address src, std::size_t size, stores how) noexcept {
  if (how == stores::streaming && try_streaming(host_pointer(dst), host_pointer(src), size)) return;
  std::memcpy(host_pointer(dst), host_pointer(src), size);
}

void copy_rows(const rows& part, stores how) noexcept {
  switch (part.width) {
    case 1: return copy_narrow_rows<1>(part);
    case 2: return copy_narrow_rows<2>(part);
    case 3: return copy_narrow_rows<3>(part);
    case 4: return copy_narrow_rows<4>(part);
    case 6: return copy_narrow_rows<6>(part);
    case 8: return copy_narrow_rows<8>(part);
    case 12: return copy_narrow_rows<12>(part);
    case 16: return copy_narrow_rows<16>(part);
    default: return copy_wide_rows(part, how);
  }
}

void copy_strided(const strided_layout& dst, const strided_layout& src, std::size_t begin,
                  std::size_t end, stores how) noexcept {
  for_each_rows(dst, src, begin, end, [how](const rows& part) { copy_rows(part, how); });
}

// Arm orders its streaming stores like any others, so the release that publishes them is enough.
void finish_stores([[maybe_unused]] stores how) noexcept {
#ifdef __x86_64__
  if (how == stores::streaming) _mm_sfence();
#endif
}

void fill_bytes(address dst, std::size_t size, const pattern& value) noexcept {
  std::byte* const out = host_pointer(dst);
  if (value.width() == 1) {
    std::memset(out, static_cast<int>(*value.data()), size);
    return;
  }
  std::size_t done = std::min(size, value.width());
  std::memcpy(out, value.data(), done);
  for (; done < size; done *= 2) std::memcpy(out + done, out, std::min(done, size - done));
}

}  // namespace devbuf
