#include "core/memory/suspendable.hpp"
#include "core/ops/locate.hpp"
#include "core/ops/ordering.hpp"
#include "core/plan/checks.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/operand.hpp"
#include "python/types/buffers.hpp"
#include "python/types/devices.hpp"
#include "python/types/sharing.hpp"

namespace devbuf::python {
namespace {

memory_kind read_kind(PyObject* kind) {
  if (kind == Py_None) return memory_kind::device;
  if (!PyUnicode_Check(kind)) refuse_type("kind", "a str", kind);
  const std::string_view name = text_of(kind);
  for (const memory_kind each :
       {memory_kind::device, memory_kind::pinned, memory_kind::managed, memory_kind::pageable}) {
    if (name == kind_name(each)) return each;
  }
  fail(failure::value, "unknown kind '", name, "'; use 'device', 'pinned', 'managed' or 'host'");
}

enum class feature : std::uint8_t { none, shareable, suspendable };

feature read_feature(memory_kind kind, bool shareable, bool can_suspend) {
  if (shareable && can_suspend)
    fail(failure::value, "a Buffer cannot be both shareable and suspendable");
  if (shareable && kind == memory_kind::managed)
    fail(failure::value, "managed memory cannot be shareable; use 'device', 'pinned' or 'host'");
  if (can_suspend && (kind == memory_kind::managed || kind == memory_kind::pinned))
    fail(failure::value, kind_name(kind), " memory cannot be suspendable; use 'device' or 'host'");
  return shareable ? feature::shareable : can_suspend ? feature::suspendable : feature::none;
}

// `choose(stream or null)` names the device, without the GIL.
template <class Choose>
ref allocate(state& module, std::size_t size, memory_kind kind, feature wanted,
             const stream_choice& choice, Choose choose) {
  fresh<buffer_object> made(module);
  intrusive_ptr<shared_memory> shared;
  without_gil([&](cancel_token& stop) {
    const intrusive_ptr<stream> hint = choice.given() ? choice.resolve() : intrusive_ptr<stream>();
    if (hint && hint->captured_now()) {
      refuse_capture("memory cannot be allocated for a stream", "allocate before the capture");
    }
    device& home = choose(hint.get());
    if (wanted == feature::none) [[likely]] {
      made->allocate(home, kind, size, stop);
    } else if (wanted == feature::shareable) {
      shared = shared_memory::create(home, kind, size, stop);
    } else {
      intrusive_ptr<suspendable> memory = suspendable::create(home, size, stop);
      made->array.set_allocated(memory->bytes().low, size, kind, home.ordinal);
      made->owner = std::move(memory);
    }
  });
  if (shared) hold_shared(*made, std::move(shared), size);
  return made;
}

// Learns from the driver what the memory is, and waits for its producer.
void locate_origin(buffer_object& self, std::optional<stream_handle> producer) {
  intrusive_ptr<memory_owner> pin = without_gil([&](cancel_token& stop) {
    intrusive_ptr<memory_owner> found = locate(self.array);
    if (producer) order_export(self.array, producer, nullptr, stop);
    return found;
  });
  if (pin) self.owner = join(std::move(pin), self.owner);
}

fresh<buffer_object> wrap(state& module, PyObject* object) {
  const stream_choice no_stream;
  view described;
  imported got{described, {&no_stream}};
  const auto ours = as_memory(module, object);
  if (ours) {
    got.producer = ours->ask_producer(got.user);
  } else {
    import_foreign(module, object, got);
  }
  const view& array = ours ? ours->array : described;
  check_contiguous(array, "operand");
  auto made = buffer_over(module, array, 0, array.nbytes);
  if (ours) {
    made->hold_memory_of(*ours);
  } else {
    made->hold(std::move(got.owner));
  }
  locate_origin(*made, got.producer);
  return made;
}

}  // namespace

fresh<buffer_object> buffer_over(state& module, const view& whole, std::size_t offset,
                                 std::size_t size) {
  fresh<buffer_object> made(module);
  made->array.set_part(whole, offset, size);
  return made;
}

ref new_buffer(state& module, PyObject* nbytes, PyObject* device_spec, PyObject* kind,
               PyObject* stream_argument, PyObject* shareable, PyObject* can_suspend) {
  const std::size_t size = to_size(nbytes, "nbytes");
  const memory_kind wanted = read_kind(kind);
  const feature extra = read_feature(wanted, shareable != Py_None && is_true(shareable),
                                     can_suspend != Py_None && is_true(can_suspend));
  const stream_choice choice = read_stream(module, stream_argument);
  const device_choice where(module, device_spec);
  return allocate(module, size, wanted, extra, choice, [&](const stream* hint) -> device& {
    return hint && !where.given() && wanted != memory_kind::pageable ? hint->home
                                                                     : where.resolve_for(wanted);
  });
}

ref allocate_buffer(state& module, std::size_t size, PyObject* device_spec, PyObject* kind) {
  return new_buffer(module, to_python(size).get(), device_spec, kind, Py_None, Py_None, Py_None);
}

ref allocate_like(state& module, const view& model, PyObject* stream_argument) {
  const memory_kind kind = model.kind == memory_kind::file ? memory_kind::pageable : model.kind;
  return allocate(module, model.nbytes, kind, feature::none, read_stream(module, stream_argument),
                  [&](const stream*) -> device& { return device_at(model.ordinal); });
}

ref wrap_buffer(class_state owner_class, PyObject* object) {
  return wrap(owner_class.module, object);
}

ref pin_buffer(class_state owner_class, PyObject* object) {
  const device_choice where(owner_class.module, Py_None);
  auto made = wrap(owner_class.module, object);
  view& array = made->array;
  made->check_has_address(failure::value);
  if (on_gpu(array.kind)) {
    fail(failure::value, "only host memory can be pinned, and this is ", kind_name(array.kind),
         " memory");
  }
  // After a resume the GPU would go on using the old pages, while the host saw new ones.
  if (suspendable::covers(array.span()))
    fail(failure::value, "suspendable memory cannot be pinned");
  if (array.kind == memory_kind::pinned) return made;
  // Other calls find a pin by its addresses, and must be able to see that its tensor has moved.
  if (made->resizable && !tensor_of(*made)->watch.start && !made->unheld) refuse_unknown_layout();
  int ordinal = cpu_ordinal;
  intrusive_ptr<memory_owner> owner = made->owner;
  without_gil([&](cancel_token&) {
    device& home = where.resolve();
    ordinal = home.ordinal;
    if (ordinal == cpu_ordinal || array.nbytes == 0) return;
    owner = back_ends.gpus().pin(array.span(), array.readonly, std::move(owner), home);
  });
  if (ordinal == cpu_ordinal) return made;
  made->owner = std::move(owner);
  array.kind = memory_kind::pinned;
  array.ordinal = static_cast<std::int16_t>(ordinal);
  return made;
}

ref buffer_from_address(class_state owner_class, PyObject* pointer, PyObject* nbytes,
                        PyObject* owner_object) {
  const address start = to_address(pointer, "ptr");
  const std::size_t size = to_size(nbytes, "nbytes");
  fresh<buffer_object> made(owner_class.module);
  made->array.set_bytes(start, size);
  made->array.measure();
  // A Buffer's own memory is held, so that closing it cannot pull the memory away.
  if (const auto ours = as_memory(owner_class.module, owner_object)) {
    made->hold_memory_of(*ours);
    if (!ours->array.span().contains(made->array.span())) {
      made->shared = nullptr;
      made->allocation = {};
    }
  } else {
    state& module = owner_class.module;
    intrusive_ptr<held_export> held = held_export::make(owner_object);
    if (const type_hints hints = caches_of(module).types.hints_for(module, owner_object);
        hints.torch) {
      adopt_owner(module, caches_of(module).storages, hints, made->array.span(), *held);
    }
    made->hold(std::move(held));
  }
  locate_origin(*made, {});
  return made;
}

}  // namespace devbuf::python
