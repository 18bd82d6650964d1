// The kinds of memory, and the numbers and names of the devices that have them.
#pragma once

#include <cstdint>
#include <string>

namespace devbuf {

// The first five kinds have the numbers that devbuf.h gives them. The last two are what a protocol
// tells us before the driver has been asked; locate() replaces them.
enum class memory_kind : std::uint8_t {
  pageable,
  pinned,
  managed,
  device,
  file,          // its addresses are made up; see core/backend/file_address_range.hpp
  unknown_host,  // pageable or pinned
  unknown_gpu,   // pinned, managed or device
};

constexpr bool on_gpu(memory_kind kind) noexcept {
  return kind == memory_kind::device || kind == memory_kind::managed;
}

// Whether a GPU can use such memory, so that work on it can outlast the call that queued that work.
constexpr bool gpu_can_reach(memory_kind kind) noexcept {
  return kind == memory_kind::pinned || on_gpu(kind);
}

// The name that users see: "device", "managed", "pinned", "host" or "file".
const char* kind_name(memory_kind kind) noexcept;

// A GPU is known by its CUDA ordinal, and the cpu by cpu_ordinal.
inline constexpr int cpu_ordinal = -1;

// Gives a label such as "cpu" or "cuda:1".
std::string device_label(int ordinal);

}  // namespace devbuf
