// What is known about another library's type.
#pragma once

#include "python/binding/abi.hpp"
#include "python/protocols/dlpack_abi.hpp"
#include "python/protocols/tensor_fields.hpp"

namespace devbuf::python {

// The protocols that a type seems to speak. They are only hints: an instance may decline any of
// them, or have more than its type shows.
struct type_hints {
  const dlpack::exchange_api* exchange = nullptr;
  // We call these methods on every PyTorch tensor. If they are C functions, this saves looking them
  // up.
  PyCFunction is_neg = nullptr;
  PyCFunction untyped_storage = nullptr;
  tensor_layout layout;
  bool cuda_interface = false;
  bool buffer = false;
  bool dlpack = false;
  bool array_interface = false;

  bool byte_container = false;  // bytes, bytearray, memoryview or mmap
  bool ndarray = false;         // exactly numpy.ndarray, and no subclass
  bool torch = false;           // a PyTorch tensor, whose lazy flags can change what its bytes mean
  bool custom_tensor = false;   // a subclass that intercepts methods, or has its own export
  bool signed_bytes = false;    // a byte container that calls its bytes int8
  bool jax = false;             // immutable, though its capsules do not say so

  bool any() const noexcept {
    return exchange || cuda_interface || buffer || dlpack || array_interface;
  }
};

}  // namespace devbuf::python
