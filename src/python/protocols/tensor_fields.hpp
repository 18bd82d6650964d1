// What an import records of a PyTorch tensor. python/torch finds and uses these fields.
#pragma once

#include <cstdint>

#include "core/base/address.hpp"

namespace devbuf::python {

// The part of a PyTorch storage that an import relies on, and where the storage records its bytes.
struct storage_watch {
  extent needed;  // from the storage's start to the end of the tensor; empty if nothing is watched
  // Null if this PyTorch's fields could not be found. The storage must then be asked, with the GIL.
  const std::uintptr_t* start = nullptr;
  const std::uintptr_t* size = nullptr;

  bool holds(extent storage) const noexcept {
    return storage.low == needed.low && storage.contains(needed);
  }

  // PyTorch may be changing the fields on another thread.
  extent storage_now() const noexcept {
    const address low = __atomic_load_n(start, __ATOMIC_RELAXED);
    return {low, low + __atomic_load_n(size, __ATOMIC_RELAXED)};
  }
};

// Where a tensor records its version, and that it is lazily negated. Each index counts from the
// start of an object, and is 0 if the field was not found.
struct tensor_layout {
  bool lacks_version_field() const noexcept { return has_version && version_index == 0; }

  bool has_version = false;
  std::uint8_t pointer_word = 0;   // of the Python object, which points to the C++ one
  std::uint8_t negation_word = 0;  // of the C++ object, as counter_word is
  std::uint8_t counter_word = 0;   // points to the version counter that a tensor's views share
  std::uint8_t negation_shift = 0;
  std::uint8_t version_index = 0;  // of the counter, in 32-bit steps
};

}  // namespace devbuf::python
