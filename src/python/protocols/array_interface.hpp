// Reads __cuda_array_interface__ and __array_interface__.
#pragma once

#include "python/protocols/imported.hpp"

namespace devbuf::python {

inline constexpr int newest_interface_version = 3;
inline constexpr const char* cuda_interface_name = "__cuda_array_interface__";
inline constexpr const char* host_interface_name = "__array_interface__";

// Whether a CUDA array interface says which stream to wait for. Before version 3 it could not.
bool names_its_stream(state& module, PyObject* interface);
std::optional<stream_handle> read_interface_stream(state& module, PyObject* interface);
bool says_readonly(state& module, PyObject* interface);

void import_cuda_interface(state& module, PyObject* object, const ref& interface, imported& out);
void import_host_interface(state& module, PyObject* object, const ref& interface, imported& out);

}  // namespace devbuf::python
