// Where PyTorch's objects keep what devbuf needs on every call, or on a thread without the GIL.
// PyTorch does not publish these layouts, so they are found by experiment on objects of our own.
#pragma once

#include <cstdint>
#include <optional>

#include "core/base/address.hpp"
#include "python/binding/ref.hpp"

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

// Where a storage object records its address and size. If that cannot be found, the storage's
// methods are called instead. See import_caches.
class storage_layout {
 public:
  // Sets `watch.start` and `watch.size` if it can, and returns the storage's bytes.
  extent read(PyObject* storage, storage_watch& watch);

 private:
  void learn(PyObject* storage);

  ref type_;                                 // the storage class that the rest is about
  std::optional<std::size_t> pointer_word_;  // of the Python object, which points to the C++ one
  std::optional<std::size_t> start_word_;    // these two are of the C++ object
  std::size_t size_word_ = 0;
};

// Where a tensor records its version, and that it is lazily negated. Each index counts from the
// start of an object, and is 0 if the field was not found.
struct tensor_layout {
  // For an instance of torch.Tensor. Anything else gets a layout with no version.
  static tensor_layout of(PyObject* tensor);

  // These two need their field to have been found, and do not need the GIL.
  bool is_negated(PyObject* tensor) const noexcept;
  void raise_version(PyObject* tensor) const noexcept;

  bool lacks_version_field() const noexcept { return has_version && version_index == 0; }

  bool has_version = false;
  std::uint8_t pointer_word = 0;   // of the Python object, which points to the C++ one
  std::uint8_t negation_word = 0;  // these two are of the C++ object
  std::uint8_t counter_word = 0;   // which points to the counter that a tensor's views share
  std::uint8_t negation_shift = 0;
  std::uint8_t version_index = 0;  // of the counter, in 32-bit steps
};

// While it lives, one of the context managers in torch._C is in force on this thread.
class torch_scope : immovable {
 public:
  // A null name makes it do nothing.
  explicit torch_scope(const char* name, PyObject* argument = nullptr) {
    if (name) [[unlikely]]
      enter(name, argument);
  }
  ~torch_scope() {
    if (manager_) [[unlikely]]
      leave();
  }

 private:
  void enter(const char* name, PyObject* argument);
  void leave() noexcept;

  ref manager_;
};

// An attribute of torch._C.
ref torch_native(const char* name);

// Has PyTorch raise the tensor's version, if it has one.
void increment_version(PyObject* tensor);

// Empty for the storage of a wrapper subclass, which raises when it is asked for its address.
extent ask_storage(PyObject* storage);

// Clears the exception that is set, unless it is one that must reach the user, such as Ctrl-C.
void ignore_refusal();

}  // namespace devbuf::python
