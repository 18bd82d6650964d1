// What a PyTorch tensor needs beyond its protocols. Its export does not keep its bytes, and does
// not say whether it has any. All of this needs the GIL.
#pragma once

#include "python/protocols/imported.hpp"

namespace devbuf::python {

// While the result lives, a tensor subclass's __torch_function__ is not called on this thread.
inline torch_scope as_plain_tensor(const type_hints& hints) {
  return torch_scope(hints.custom_tensor ? "DisableTorchFunctionSubclass" : nullptr);
}

// Describes a tensor from its attributes, for releases that have no exchange table. Their other
// protocols refuse some element types, and mishandle a GPU that is not the current one.
void import_by_attributes(state& module, PyObject* tensor, imported& out);

// Finishes an import that a protocol has begun: holds and watches the storage, and refuses a tensor
// whose bytes are absent or are not its values.
void adopt_tensor(state& module, storage_layout& layout, PyObject* tensor, const type_hints& hints,
                  imported& out);

// For Buffer.from_address: does the same if the bytes lie in the tensor's storage.
void adopt_owner(state& module, storage_layout& layout, const type_hints& hints, extent bytes,
                 held_export& held);

// Throws a ValueError with the remedy, if the tensor is of a kind that has no plain bytes.
void explain_tensor(state& module, PyObject* tensor);

// Throws a ValueError if a watched tensor's bytes have moved.
void check_tensor(const held_export& held);

// Throws the ValueError for a use that needs a field of PyTorch's which was not found.
[[noreturn]] void refuse_unknown_layout();

}  // namespace devbuf::python
