// Addresses, and ranges of them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace devbuf {

// With CUDA's unified addressing, one number names a byte on the host or on any GPU. An address is
// an integer so that nobody dereferences a GPU address by accident.
using address = std::uintptr_t;

inline constexpr std::size_t cache_line = 64;

constexpr std::size_t divide_up(std::size_t a, std::size_t b) noexcept { return (a + b - 1) / b; }

constexpr std::size_t round_up(std::size_t size, std::size_t step) noexcept {
  return divide_up(size, step) * step;
}

inline std::byte* host_pointer(address at) noexcept { return reinterpret_cast<std::byte*>(at); }
inline address address_of(const void* pointer) noexcept {
  return reinterpret_cast<address>(pointer);
}

// Addresses from `low` up to, but not including, `high`.
struct extent {
  address low = 0;
  address high = 0;

  std::size_t size() const noexcept { return high - low; }
  bool overlaps(const extent& other) const noexcept {
    return std::max(low, other.low) < std::min(high, other.high);
  }
  bool contains(const extent& other) const noexcept {
    return low <= other.low && other.high <= high;
  }
};

}  // namespace devbuf
