// What a PyTorch tensor needs beyond its protocols. Its export does not keep its bytes, and does
// not say whether it has any. All of this needs the GIL.
#pragma once

#include <optional>

#include "python/protocols/imported.hpp"

namespace devbuf::python {

// Where a storage object records its address and size. Reading them there costs nothing, and works
// on a thread without the GIL. PyTorch does not publish the layout, so it is found by experiment,
// once. If that fails, the storage's methods are called instead. See import_caches.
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

// Where a tensor records that it is lazily negated. Its is_neg() releases the GIL, and so takes a
// quarter of the time of reading a tensor. This too is found by experiment. See import_caches.
class negation_flag {
 public:
  // Empty if the method must be asked. The tensor's is_neg must be PyTorch's own.
  std::optional<bool> read(PyObject* tensor);

 private:
  void learn();

  bool tried_ = false;
  std::size_t pointer_word_ = 0;  // of the Python object, which points to the C++ one
  std::size_t word_ = 0;          // of the C++ object
  std::uintptr_t bit_ = 0;        // 0 unless it was found
};

// While it lives, a tensor subclass's __torch_function__ is not called on this thread.
class plain_tensor_scope : immovable {
 public:
  explicit plain_tensor_scope(bool wanted) {
    if (wanted) [[unlikely]]
      enter();
  }
  ~plain_tensor_scope() {
    if (manager_) [[unlikely]]
      leave();
  }

 private:
  void enter();
  void leave() noexcept;

  ref manager_;
};

// Finishes an import that a protocol has begun: holds and watches the storage, and refuses a tensor
// whose bytes are absent or are not its values.
void adopt_tensor(state& module, storage_layout& layout, negation_flag& negation, PyObject* tensor,
                  const type_hints& hints, imported& out);

// For Buffer.from_address: does the same if the bytes lie in the tensor's storage.
void adopt_owner(state& module, storage_layout& layout, const type_hints& hints, extent bytes,
                 held_export& held);

// Throws a ValueError with the remedy, if the tensor is of a kind that has no plain bytes.
void explain_tensor(state& module, PyObject* tensor);

// Throws a ValueError if a watched tensor's bytes have moved.
void check_tensor(const held_export& held);

// PyTorch's current stream on that GPU, for releases that have no exchange table.
stream_handle current_torch_stream(int ordinal);

}  // namespace devbuf::python
