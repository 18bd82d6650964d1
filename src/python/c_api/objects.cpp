// The C interface's functions that take or make Python objects, and so need the GIL.
#include "core/ops/locate.hpp"
#include "core/ops/ordering.hpp"
#include "core/plan/checks.hpp"
#include "python/c_api/handles.hpp"
#include "python/c_api/status.hpp"
#include "python/c_api/table.hpp"
#include "python/ops/operand.hpp"
#include "python/types/buffers.hpp"
#include "python/types/stream_type.hpp"

namespace devbuf::python::c_api {
namespace {

// An entry that needs the GIL. It runs `body(module state)`, and fails with a Python exception.
template <class Result, class Body>
Result object_entry(const devbuf_api* api, const char* operation, Result on_error,
                    Body body) noexcept {
  if (!api) {
    PyErr_Format(PyExc_ValueError, "%s: api is null", operation);
    return on_error;
  }
  state& module = *static_cast<const table*>(api)->module;
  return entry<Result>(module, operation, on_error, [&] { return body(module); });
}

// The operations run without the GIL, so PyTorch's allocator is told now, ahead of the work.
void protect(state& module, devbuf_memory& memory, const stream_choice& choice) {
  tensor_uses uses;
  uses.add(*tensor_of(memory), memory.array.ordinal, {&choice}, false);
  if (uses.empty()) return;
  memory.described_on =
      without_gil([&](cancel_token&) { return choice.resolve(memory.array.ordinal); });
  uses.tell_allocator(module, *memory.described_on, true, true);
}

devbuf_memory* describe(const devbuf_api* api, PyObject* object, const devbuf_stream* on,
                        std::uint32_t flags) noexcept {
  return object_entry<devbuf_memory*>(api, "describe", nullptr, [&](state& module) {
    required(object, "operand");
    if (flags > (DEVBUF_UNORDERED | DEVBUF_FIND_PINNED | DEVBUF_ALLOW_FILES))
      fail(failure::value, "unknown flags");
    const bool ordered = (flags & DEVBUF_UNORDERED) == 0;
    const stream_choice& choice = choice_of(on);
    auto made = std::make_unique_for_overwrite<devbuf_memory>();
    view& array = made->array;
    imported got{array, {ordered ? &choice : nullptr}};
    const auto ours = as_memory(module, object);
    if (ours) {
      if (ours->file() && (flags & DEVBUF_ALLOW_FILES) == 0) {
        fail(failure::buffer,
             "a file's bytes are not in memory; read them first, with copy_to(), or in C pass "
             "DEVBUF_ALLOW_FILES");
      }
      if (ordered) got.producer = ours->ask_producer(got.user);
      ours->checked_owner();
      static_cast<held_memory&>(*made) = *ours;
    } else {
      import_foreign(module, object, got);
      take_export(*made, std::move(got.owner));
    }
    if (const held_export* const tensor = made->unheld ? nullptr : tensor_of(*made);
        tensor && (!tensor->watch.start || tensor->layout.lacks_version_field())) {
      refuse_unknown_layout();
    }
    const bool tracked = ordered && ours && busy_streams::any();
    const bool waits = ordered && array.nbytes != 0 && (got.producer || tracked);
    const bool unknown =
        array.kind == memory_kind::unknown_gpu || (flags & DEVBUF_FIND_PINNED) != 0;
    if (waits || unknown) {
      without_gil([&](cancel_token& stop) {
        if (unknown) made->owner = join(locate(array), made->owner);
        if (waits) order_use(array, got.producer, tracked, choice, stop);
      });
    }
    if (on_gpu(array.kind)) check_stream_reaches(choice, array.ordinal);
    if (ours) open_to_peers(array);  // now, since inspect() must never block
    if (on && made->resizable && !made->unheld && on_gpu(array.kind))
      protect(module, *made, choice);
    return made.release();
  });
}

void release_now(devbuf_memory* memory) noexcept {
  if (!memory) return;
  const unpinning when = unpinning_for(*memory);
  const int ordinal = memory->array.ordinal;
  intrusive_ptr<memory_owner> owner = std::move(memory->owner);
  delete memory;
  give_up(std::move(owner), ordinal, when);
}

int stream_from_object(const devbuf_api* api, PyObject* object, devbuf_stream** result) noexcept {
  return object_entry(api, "stream_from_object", -1, [&](state& module) {
    required(result, "out");
    if (&required(object, "object") == Py_None) {
      *result = nullptr;
      return 0;
    }
    const ref wrapped = wrap_stream({module}, object, Py_None);
    const auto& found = as<stream_object>(wrapped.get());
    *result = new_stream_handle({found, held_export::make(found.foreign.get())});
    return 0;
  });
}

PyObject* buffer_for(state& module, const devbuf_memory& memory) {
  check_contiguous(memory.array, "memory");
  auto made = buffer_over(module, memory.array, 0, memory.array.nbytes);
  static_cast<ownership&>(*made) = memory;
  return made.release();
}

PyObject* make_buffer(const devbuf_api* api, const devbuf_memory* memory) noexcept {
  return object_entry<PyObject*>(api, "make_buffer", nullptr, [&](state& module) {
    return buffer_for(module, required(memory, "memory"));
  });
}

PyObject* wrap_as_buffer(const devbuf_api* api, const devbuf_piece* bytes, devbuf_deleter deleter,
                         void* context) noexcept {
  deleter_call pending(deleter, context);
  return object_entry<PyObject*>(api, "wrap_buffer", nullptr, [&](state& module) {
    return buffer_for(module, *without_gil([&](cancel_token&) {
                        return wrap_memory(bytes, std::move(pending));
                      }));
  });
}

PyObject* raise_error(const devbuf_api* api, const devbuf_error* given) noexcept {
  return object_entry<PyObject*>(api, "raise_error", nullptr, [&](state& module) {
    raise(module, to_error(sized(given, "the error")));
    return nullptr;
  });
}

}  // namespace

void add_objects(devbuf_api& api) noexcept {
  api.describe = describe;
  api.release_now = release_now;
  api.stream_from_object = stream_from_object;
  api.make_buffer = make_buffer;
  api.wrap_buffer = wrap_as_buffer;
  api.raise_error = raise_error;
}

}  // namespace devbuf::python::c_api
