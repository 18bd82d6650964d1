// Copies and fills of host memory on the calling thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/array/pattern.hpp"
#include "core/array/strided_layout.hpp"

namespace devbuf {

// Streaming stores skip the cache, and so the read of each line that an ordinary store needs.
// They pay when the destination is far larger than the cache.
enum class stores : std::uint8_t { cached, streaming };

constexpr stores stores_for(std::size_t bytes, std::size_t streaming_min) noexcept {
  return bytes >= streaming_min ? stores::streaming : stores::cached;
}

// A function with this attribute may use AVX2 and F16C. Call it only if use_wide_vectors(). Every
// aarch64 processor has NEON, so there the attribute is empty.
#ifdef __x86_64__
#define DEVBUF_WIDE_VECTORS gnu::target("avx2,f16c")
#else
#define DEVBUF_WIDE_VECTORS
#endif
bool use_wide_vectors() noexcept;

// The two sides of a copy must not overlap. Streaming stores need finish_stores() afterwards.
void copy_bytes(address dst, address src, std::size_t size, stores how) noexcept;
void copy_rows(const rows& part, stores how) noexcept;
void copy_strided(const strided_layout& dst, const strided_layout& src, std::size_t begin,
                  std::size_t end, stores how) noexcept;

// Makes this thread's streaming stores visible to other threads and to the GPU.
void finish_stores(stores how) noexcept;

// The size need not be a multiple of the pattern's width.
void fill_bytes(address dst, std::size_t size, const pattern& value) noexcept;

}  // namespace devbuf
