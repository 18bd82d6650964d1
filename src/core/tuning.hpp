// Every threshold that picks a route or sizes a transfer. docs/benchmarks.md has the sweeps.
#pragma once

#include <cstddef>
#include <string_view>

namespace devbuf {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

// clang-format off
#define DEVBUF_THRESHOLDS(X)                                                                       \
  X(direct_upload_max, 32 * kib)                                                                   \
  X(bus_direct_min, 4 * mib)                                                                       \
  X(local_direct_min, 32 * mib)                                                                    \
  X(bus_kernel_pieces, 3)                                                                          \
  X(local_kernel_pieces, 2)                                                                        \
  X(pitched_row_min, 16 * kib)                                                                     \
  X(bus_blocks, 8)                                                                                 \
  X(bus_tile, 16 * kib)                                                                            \
  X(local_tile, 16 * kib)                                                                          \
  X(fill_blocks_per_sm, 64)                                                                        \
  X(chunk_min, 256 * kib)                                                                          \
  X(chunk_max, 4 * mib)                                                                            \
  X(chunks_wanted, 8)                                                                              \
  X(ring_bytes, 28 * mib)                                                                          \
  X(grain_min, 64 * kib)                                                                           \
  X(grain_max, 256 * kib)                                                                          \
  X(threaded_min, 256 * kib)                                                                       \
  X(helpers_max, 15)                                                                               \
  X(streaming_up_min, 4 * mib)                                                                     \
  X(streaming_down_min, 4 * mib)                                                                   \
  X(streaming_host_min, 16 * mib)                                                                  \
  X(gil_bytes_max, 32 * kib)                                                                       \
  X(loop_bytes_max, 256 * kib)
// clang-format on

struct thresholds {
#define DEVBUF_FIELD(name, value) std::size_t name = value;
  DEVBUF_THRESHOLDS(DEVBUF_FIELD)
#undef DEVBUF_FIELD
};

// Constant in normal use. The sweeps that measure a threshold, and the tests that force each route
// in turn, change it between calls.
inline constinit thresholds tuning;

// Null for an unknown name.
inline std::size_t* find_threshold(std::string_view wanted) noexcept {
#define DEVBUF_MATCH(name, value) \
  if (wanted == #name) return &tuning.name;
  DEVBUF_THRESHOLDS(DEVBUF_MATCH)
#undef DEVBUF_MATCH
  return nullptr;
}

}  // namespace devbuf
