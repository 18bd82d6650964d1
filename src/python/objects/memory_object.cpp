#include "python/objects/memory_object.hpp"

#include "core/memory/suspendable.hpp"
#include "core/ops/locate.hpp"
#include "core/ops/ordering.hpp"
#include "python/protocols/array_interface.hpp"
#include "python/protocols/dlpack_import.hpp"

namespace devbuf::python {
namespace {

ref to_numpy(memory_object& self, PyObject* type, PyObject* copy) {
  self.locate_gpu();
  self.check_has_address(failure::type);
  if (self.array.kind == memory_kind::device) {
    fail(failure::type, "NumPy cannot reach device memory; use devbuf.copy or tobytes()");
  }
  const ref numpy = steal_from([] { return PyImport_ImportModule("numpy"); });
  return call(attribute(numpy.get(), is_true(copy) ? "array" : "asarray").get(), self.object(),
              type);
}

void track(memory_object& self) noexcept {
  if (PyObject_GC_IsTracked(self.object()) == 0) PyObject_GC_Track(self.object());
}

}  // namespace

void memory_object::check_has_address(failure kind) const {
  check_open();
  if (array.kind != memory_kind::file) return;
  fail(kind,
       "a file's bytes are not in memory; read them first, with devbuf.copy, "
       "Buffer.copy_to() or devbuf.safetensors.load");
}

const intrusive_ptr<memory_owner>& memory_object::checked_owner() {
  check_open();
  if (resizable) check_tensor(*tensor_of(*this));
  if (!owner && array.immutable) hold(held_export::make(source.get()));
  return owner;
}

void memory_object::hold(intrusive_ptr<held_export> exported) noexcept {
  take_export(*this, std::move(exported));
  track(*this);
}

void memory_object::hold_memory_of(memory_object& other) {
  other.checked_owner();
  static_cast<ownership&>(*this) = other;
  shared = other.shared;
  allocation = other.allocation;
  if (source || owner_as<held_export>()) track(*this);
}

void memory_object::locate_gpu() {
  check_open();
  if (array.kind != memory_kind::unknown_gpu) return;
  view located = array;
  intrusive_ptr<memory_owner> pin = without_gil([&](cancel_token&) { return locate(located); });
  // Another thread may have done the same meanwhile, and be reading the result without the GIL.
  if (array.kind != memory_kind::unknown_gpu) return;
  if (pin) owner = join(std::move(pin), owner);
  array.kind = located.kind;
  array.ordinal = located.ordinal;
  array.readonly = located.readonly;
}

std::optional<stream_handle> memory_object::ask_producer(consumer user) {
  switch (query.by) {
    case producer_query::way::current_stream:
      locate_gpu();
      return current_stream_of(query.exchange, array.ordinal, user);
    case producer_query::way::cuda_interface:
      return read_interface_stream(
          *module, attribute(source.get(), (*module)[word::dunder_cuda_array_interface]).get());
    case producer_query::way::dlpack: return order_by_dlpack(*module, source.get(), user);
    case producer_query::way::none: break;
  }
  return {};
}

memory_object::exported memory_object::begin_export(const export_order& order) {
  give_pointer();
  exported result{owner, false};
  const bool inheritable = shared && !on_gpu(array.kind);
  const bool needs_driver =
      array.ordinal != cpu_ordinal && !inheritable && !back_ends.gpus_if_started();
  const stream_choice choice{nullptr, order.consumer, array.ordinal};
  const auto producer = order.wanted ? ask_producer({&choice}) : std::nullopt;
  const bool to_order = order.wanted && (producer || busy_streams::any());
  if (!to_order && !needs_driver) return result;
  without_gil([&](cancel_token& stop) {
    if (needs_driver) back_ends.gpus();  // refuses after a fork
    if (!to_order) return;
    const intrusive_ptr<stream> waiter =
        choice.given() ? choice.resolve() : intrusive_ptr<stream>();
    result.pending = order_export(array, producer, waiter.get(), stop);
  });
  // A signal handler may have freed the tensor during the wait.
  if (resizable) check_tensor(*tensor_of(*this));
  return result;
}

void open_to_peers(const view& array) {
  gpu_platform* const gpus =
      array.kind == memory_kind::device ? back_ends.gpus_if_started() : nullptr;
  if (!gpus || !gpus->at(array.ordinal).closed_to_peers) [[likely]]
    return;
  const auto open = [&](cancel_token&) { gpus->at(array.ordinal).open_to_peers(); };
  if (has_gil()) return without_gil(open);
  open(never_cancel);
}

address memory_object::give_pointer() {
  check_has_address(failure::buffer);
  suspendable::check_resident(array.span());
  if (!checked_owner()) return array.data;
  owner->note_export();
  open_to_peers(array);
  check_open();  // another thread may have closed the Buffer while the GIL was released
  return array.data;
}

int memory_object::traverse(visitproc visit, void* arg) const {
  Py_VISIT(source.get());
  const held_export* const held = owner_as<held_export>();
  return held ? held->traverse(visit, arg) : 0;
}

PyMethodDef numpy_method() noexcept {
  return def<"__array__($self, /, dtype=None, copy=None)", to_numpy,
             "A NumPy array over host-reachable memory; a TypeError for device memory.">();
}

}  // namespace devbuf::python
