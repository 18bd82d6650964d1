// Queues a fill of memory that the GPU can reach.
#pragma once

#include <cstring>

#include "core/plan/plan.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

template <class Word>
Word as_word(const pattern& value) noexcept {
  Word word = 0;
  std::memcpy(&word, value.data(), sizeof word);
  return word;
}

// Some GPUs see registered host memory at another address than the host does. The driver's copies
// translate that themselves, but its memsets do not.
inline address memset_address(const context& ctx, memory_kind kind, address at) {
  if (kind != memory_kind::pinned || ctx.pins_keep_address) [[likely]]
    return at;
  CUdeviceptr mapped = 0;
  driver.device_pointer(&mapped, host_pointer(at), 0U);
  return mapped;
}

// Call this in a context_scope. pattern::is_word_for() must hold for the call's value and range.
[[gnu::always_inline]] inline void queue_memset(const context& ctx, CUstream raw,
                                                const direct_call& call) {
  const address dst = memset_address(ctx, call.kind, call.dst);
  switch (call.value->width()) {
    case 1: driver.set8(dst, as_word<std::uint8_t>(*call.value), call.size, raw); break;
    case 2: driver.set16(dst, as_word<std::uint16_t>(*call.value), call.size / 2, raw); break;
    default: driver.set32(dst, as_word<std::uint32_t>(*call.value), call.size / 4, raw);
  }
}

void queue_fill(const target& on, const fill_piece& fill);

}  // namespace devbuf::cuda
