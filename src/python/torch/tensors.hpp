// What a PyTorch tensor needs beyond its protocols. An export neither keeps a tensor's bytes alive
// nor says whether there are any. All of this needs the GIL.
#pragma once

#include "core/ops/held_memory.hpp"
#include "python/protocols/imported.hpp"
#include "python/torch/probes.hpp"

namespace devbuf::python {

// Null unless the memory is a tensor's.
inline held_export* tensor_of(const ownership& memory) noexcept {
  return memory.resizable ? memory.resizable->as<held_export>() : nullptr;
}

inline void take_export(ownership& memory, intrusive_ptr<held_export> exported) noexcept {
  memory.resizable = exported->is_watched_tensor() ? exported.get() : nullptr;
  memory.owner = std::move(exported);
}

// Fills in the type_hints that apply only to PyTorch's tensors.
void inspect_tensor_type(state& module, PyObject* tensor, type_hints& hints);

// Describes a tensor, holds its storage, and *watches* that: notes where its address and size are
// recorded. A tensor whose bytes are absent, or are not its values, is refused.
void import_tensor(state& module, storage_layout& layout, PyObject* tensor, const type_hints& hints,
                   imported& out);

// For Buffer.from_address: holds and watches the tensor's storage, if the bytes lie in it.
void adopt_owner(state& module, storage_layout& layout, const type_hints& hints, extent bytes,
                 held_export& held);

// Throws a ValueError if a watched tensor's bytes have moved.
void check_tensor(const held_export& held);

// Throws the ValueError for a use that needs a field of PyTorch's which was not found.
[[noreturn]] void refuse_unknown_layout();

}  // namespace devbuf::python
