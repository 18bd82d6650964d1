// Buffer's and Array's __cuda_array_interface__ and __array_interface__.
#include "core/ops/locate.hpp"
#include "python/objects/memory_object.hpp"
#include "python/protocols/array_interface.hpp"

namespace devbuf::python {
namespace {

ref describe(const view& array, address data) {
  ref interface = steal(PyDict_New());
  set_item(interface, "version", newest_interface_version);
  set_item(interface, "shape", array.shape);
  set_item(interface, "strides", array.c_contiguous ? none() : to_python(array.strides));
  set_item(interface, "typestr", typestr(array.type));
  set_item(interface, "data", tuple_of(data, array.readonly));
  return interface;
}

// Not every consumer reads the `stream` entry, but most run on the legacy default stream. So that
// stream is made to wait for pending work, and is the one that we name.
ref export_cuda_interface(memory_object& self) {
  self.locate_gpu();
  self.check_has_address(failure::attribute);
  view located = self.array;
  intrusive_ptr<memory_owner> pin = without_gil([&](cancel_token&) { return locate(located); });
  if (located.kind != memory_kind::pinned && !on_gpu(located.kind)) {
    fail(failure::attribute, "a GPU cannot reach pageable memory; see Buffer.pin");
  }
  auto [owner, pending] = self.begin_export({.consumer = legacy_handle});
  // This protocol never says when an export ends, and its consumers hold only our object. So the
  // object keeps the memory for the rest of its life, even if it is closed.
  if (pin) pin->note_export();
  if (!self.lent || pin) self.lent = join(std::move(pin), std::move(owner));
  ref interface = describe(self.array, self.array.nbytes != 0 ? self.array.data : 0);
  set_item(interface, "stream", pending ? to_python(legacy_handle) : none());
  return interface;
}

ref export_host_interface(memory_object& self) {
  self.locate_gpu();
  self.check_has_address(failure::attribute);
  if (self.array.kind == memory_kind::device)
    fail(failure::attribute, "the host cannot reach device memory");
  self.begin_export({});
  return describe(self.array, self.array.data);
}

}  // namespace

PyGetSetDef cuda_interface_property() noexcept {
  return property<memory_object>(
      cuda_interface_name, [](auto& self) { return export_cuda_interface(self); },
      "Version 3, for memory that a GPU can reach.");
}

PyGetSetDef host_interface_property() noexcept {
  return property<memory_object>(
      host_interface_name, [](auto& self) { return export_host_interface(self); },
      "Version 3, for memory that the host can reach.");
}

}  // namespace devbuf::python
