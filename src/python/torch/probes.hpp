// Where PyTorch's objects keep what devbuf needs on every call, or on a thread without the GIL.
// PyTorch does not publish these layouts, so they are found by experiment on objects of our own.
#pragma once

#include <optional>

#include "python/protocols/held_export.hpp"

namespace devbuf::python {

// Where a storage object records its address and size. If that cannot be found, the storage's
// methods are called instead. See import_caches.
class storage_layout {
 public:
  // Sets `watch.start` and `watch.size` if it can, and returns the storage's bytes.
  extent read(PyObject* storage, storage_watch& watch);

 private:
  void learn(PyObject* storage);

  ref type_;                                 // the class that the offsets below are for
  std::optional<std::size_t> pointer_word_;  // of the Python object, which points to the C++ one
  std::optional<std::size_t> start_word_;    // this and size_word_ are in the C++ object
  std::size_t size_word_ = 0;
};

// Finds the fields of torch.Tensor. An object of another class gets a layout with no version.
tensor_layout probe_tensor(PyObject* tensor);

// Reads Tensor.is_neg() without the GIL. `layout.negation_word` must have been found.
bool is_negated(const tensor_layout& layout, PyObject* tensor) noexcept;

// Autograd compares versions to find that a tensor which it saved has been written since. This
// needs the GIL only if the version's field was not found.
void raise_version(const held_export& tensor);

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

// A storage's bytes, from its methods. Empty for a wrapper subclass's, whose data_ptr() raises.
extent ask_storage(PyObject* storage);

// Clears the exception that is set, unless it is one that must reach the user, such as Ctrl-C.
void ignore_refusal();

}  // namespace devbuf::python
