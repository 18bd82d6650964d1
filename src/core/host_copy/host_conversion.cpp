#include "core/host_copy/host_conversion.hpp"

#include <array>
#include <cstring>
#include <utility>

#include "core/array/conversion.hpp"
#include "core/base/tuning.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace devbuf {
namespace {

using convert_loop = void (*)(std::byte*, const std::byte*, std::size_t) noexcept;

// The compiler vectorises this loop, for whichever instructions its caller may use.
template <scalar To, scalar From>
[[gnu::flatten]] void convert_items(std::byte* __restrict dst, const std::byte* __restrict src,
                                    std::size_t count) noexcept {
  for (std::size_t i = 0; i < count; ++i) {
    bits_of<size_of(From)> item = 0;
    std::memcpy(&item, src + i * sizeof item, sizeof item);
    const auto result = static_cast<bits_of<size_of(To)>>(convert_item({To, From}, item));
    std::memcpy(dst + i * sizeof result, &result, sizeof result);
  }
}

template <scalar To, scalar From>
[[gnu::flatten, DEVBUF_WIDE_VECTORS]] void convert_items_wide(std::byte* __restrict dst,
                                                              const std::byte* __restrict src,
                                                              std::size_t count) noexcept {
  std::size_t i = 0;
#ifdef __x86_64__
  // F16C gives the same bits as convert_item, for NaNs too.
  if constexpr (To == scalar::float16 && From == scalar::float32) {
    for (; i + 8 <= count; i += 8) {
      const __m256 singles = _mm256_loadu_ps(reinterpret_cast<const float*>(src + 4 * i));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(dst + 2 * i),
                       _mm256_cvtps_ph(singles, _MM_FROUND_TO_NEAREST_INT));
    }
  } else if constexpr (To == scalar::float32 && From == scalar::float16) {
    for (; i + 8 <= count; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(src + 2 * i));
      _mm256_storeu_ps(reinterpret_cast<float*>(dst + 4 * i), _mm256_cvtph_ps(halves));
    }
  }
#elif defined(__aarch64__)
  // NEON gives the same bits as convert_item. It loads and stores bytes, which need no alignment.
  [[maybe_unused]] auto* const to = reinterpret_cast<std::uint8_t*>(dst);
  [[maybe_unused]] const auto* const from = reinterpret_cast<const std::uint8_t*>(src);
  if constexpr (To == scalar::float16 && From == scalar::float32) {
    for (; i + 8 <= count; i += 8) {
      const float32x4_t low = vreinterpretq_f32_u8(vld1q_u8(from + 4 * i));
      const float32x4_t high = vreinterpretq_f32_u8(vld1q_u8(from + 4 * i + 16));
      vst1q_u8(to + 2 * i, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(low), high)));
    }
  } else if constexpr (To == scalar::float32 && From == scalar::float16) {
    for (; i + 8 <= count; i += 8) {
      const float16x8_t halves = vreinterpretq_f16_u8(vld1q_u8(from + 2 * i));
      vst1q_u8(to + 4 * i, vreinterpretq_u8_f32(vcvt_f32_f16(vget_low_f16(halves))));
      vst1q_u8(to + 4 * i + 16, vreinterpretq_u8_f32(vcvt_high_f32_f16(halves)));
    }
  }
#endif
  convert_items<To, From>(dst + i * size_of(To), src + i * size_of(From), count - i);
}

constexpr std::size_t scalar_count = static_cast<std::size_t>(scalar::float64) + 1;

// The plain and the wide loop for the pair of types with this number.
template <std::size_t Pair>
constexpr std::array<convert_loop, 2> loops_of_pair() noexcept {
  constexpr auto to = static_cast<scalar>(Pair / scalar_count);
  constexpr auto from = static_cast<scalar>(Pair % scalar_count);
  if constexpr (is_allowed({to, from})) {
    return {convert_items<to, from>, convert_items_wide<to, from>};
  }
  return {};
}

convert_loop loop_for(conversion cast) noexcept {
  static constexpr auto loops = []<std::size_t... Pair>(std::index_sequence<Pair...>) {
    return std::array{loops_of_pair<Pair>()...};
  }(std::make_index_sequence<scalar_count * scalar_count>());
  const std::size_t pair =
      static_cast<std::size_t>(cast.to) * scalar_count + static_cast<std::size_t>(cast.from);
  return loops[pair][use_wide_vectors() ? 1 : 0];
}

// Elements are converted this many at a time, through buffers that stay in the first-level cache.
constexpr std::size_t items_per_step = 256;
using step_buffer = std::array<std::byte, items_per_step * sizeof(double)>;

}  // namespace

void host_converter::convert(address dst, address src, std::size_t count, conversion cast,
                             stores how) noexcept {
  if (!saved_) {
    std::fegetenv(&saved_.emplace());
    std::fesetenv(FE_DFL_ENV);
#ifdef __aarch64__
    // glibc leaves two modes as they were: one drops NaNs' payloads, and one redefines float16.
    asm volatile("msr fpcr, xzr" ::: "memory");
#endif
  }
  const convert_loop loop = loop_for(cast);
  const std::size_t dst_item = size_of(cast.to);
  const std::size_t src_item = size_of(cast.from);
  alignas(cache_line) step_buffer converted;
  // The first step ends on a cache line, so that later streaming stores fill whole ones.
  std::size_t step = items_per_step - dst % cache_line / dst_item;
  for (; count != 0; count -= step, step = items_per_step) {
    step = std::min(step, count);
    for (std::size_t i = 0; i < step * src_item; i += cache_line) {
      __builtin_prefetch(host_pointer(src + tuning.lookahead + i), 0, 2);
    }
    loop(how == stores::streaming ? converted.data() : host_pointer(dst), host_pointer(src), step);
    if (how == stores::streaming)
      copy_bytes(dst, address_of(converted.data()), step * dst_item, how);
    dst += step * dst_item;
    src += step * src_item;
  }
}

void host_converter::convert(const strided_layout& dst, const strided_layout& src,
                             std::size_t first, std::size_t last, conversion cast,
                             stores how) noexcept {
  const std::size_t dst_item = size_of(cast.to);
  const std::size_t src_item = size_of(cast.from);
  const std::size_t step = dst.contiguous() && src.contiguous() ? last - first : items_per_step;
  step_buffer gathered;
  step_buffer converted;
  for (; first < last; first += step) {
    const std::size_t end = std::min(first + step, last);
    const address from = src.contiguous() ? src.base + first * src_item : address_of(&gathered);
    const address to = dst.contiguous() ? dst.base + first * dst_item : address_of(&converted);
    if (!src.contiguous()) {
      copy_strided({from - first * src_item, end * src_item, {}}, src, first * src_item,
                   end * src_item, stores::cached);
    }
    convert(to, from, end - first, cast, dst.contiguous() ? how : stores::cached);
    if (!dst.contiguous()) {
      copy_strided(dst, {to - first * dst_item, end * dst_item, {}}, first * dst_item,
                   end * dst_item, how);
    }
  }
}

}  // namespace devbuf
