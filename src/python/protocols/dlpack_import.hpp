// Takes arrays through DLPack.
#pragma once

#include "python/protocols/imported.hpp"

namespace devbuf::python {

// Finds the exchange table in a type's __dlpack_c_exchange_api__, which may be null. Gives null if
// there is no table of a major version that we know.
const dlpack::exchange_api* find_exchange_api(const ref& capsule) noexcept;

void import_by_exchange_api(PyObject* object, const type_hints& hints, imported& out);
void import_capsule(PyObject* capsule, imported& out);

// False if the object has no __dlpack__.
bool import_by_dlpack(state& module, PyObject* object, const type_hints& hints, imported& out);

// A library's current stream on that GPU. A null table stands for a PyTorch that has none.
stream_handle current_stream_of(const dlpack::exchange_api* api, int ordinal, consumer user);

// For each use of an existing Array: calls __dlpack__ again, only so that the producer makes a
// stream wait for its work. Returns that stream.
std::optional<stream_handle> order_by_dlpack(state& module, PyObject* object, consumer user);

}  // namespace devbuf::python
