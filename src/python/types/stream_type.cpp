#include "python/types/stream_type.hpp"

#include <algorithm>
#include <climits>

#include "python/types/devices.hpp"

namespace devbuf::python {
namespace {

template <class Work>
auto with_stream(const stream_object& self, Work work) {
  return without_gil(
      [&](cancel_token& stop) { return work(*self.choice.resolve_all(stop), stop); });
}

ref new_stream(state& module, PyObject* spec, PyObject* priority) {
  const device_choice where(module, spec);
  const std::ptrdiff_t asked = priority == Py_None ? 0 : to_ssize(priority, "priority");
  const auto rank = static_cast<int>(std::clamp<std::ptrdiff_t>(asked, INT_MIN, INT_MAX));
  fresh<stream_object> made(module);
  made->bind(
      without_gil([&](cancel_token&) { return bound_stream::create(where.resolve(), rank); }));
  return made;
}

void synchronize(stream_object& self) {
  with_stream(self, [](stream& it, cancel_token& stop) { it.synchronize(stop); });
}

ref record(stream_object& self, PyObject* timing) {
  fresh<event_object> made(*self.module);
  made->timing = is_true(timing);
  with_stream(self, [&](stream& it, cancel_token& stop) {
    made->recorded = it.record(made->timing, stop);
  });
  return made;
}

void wait(stream_object& self, PyObject* other) {
  if (other == Py_None) refuse_type("event_or_stream", "an Event or a stream", other);
  if (const auto* const given = as_if<event_object>(*self.module, other)) {
    return with_stream(
        self, [&](stream& it, cancel_token& stop) { it.wait(*given->recorded.point, stop); });
  }
  const stream_choice earlier = read_stream(*self.module, other);
  without_gil([&](cancel_token& stop) { self.choice.wait_for(earlier, stop); });
}

stream_handle give_out(stream_object& self) {
  return without_gil([&](cancel_token& stop) { return self.choice.give_out(stop); });
}

ref protocol(stream_object& self) {
  if (self.choice.known && self.choice.known->home.ordinal == cpu_ordinal) {
    fail(failure::type, "a cpu stream is not a CUDA stream");
  }
  return tuple_of(0, give_out(self));
}

int ordinal_of(const stream_object& self) {
  return without_gil([&](cancel_token&) { return self.choice.home_ordinal(); });
}

int priority_of(const stream_object& self) {
  return without_gil([&](cancel_token&) { return self.choice.resolve()->backend().priority(); });
}

std::string stream_repr(stream_object& self) {
  return concat("<devbuf.Stream on ", device_label(ordinal_of(self)),
                self.choice.handle ? concat(", wrapping ", hex{*self.choice.handle}) : "", ">");
}

}  // namespace

ref wrap_stream(class_state owner_class, PyObject* object, PyObject* spec) {
  state& module = owner_class.module;
  if (object == Py_None) refuse_type("obj", "a stream or a handle", object);
  const stream_choice given = read_stream(module, object);
  const device_choice where(module, spec);
  const auto* const ours = as_if<stream_object>(module, object);
  if (ours && (given.known || !where.given())) {
    if (where.given()) without_gil([&](cancel_token&) { given.check_belongs_to(where.resolve()); });
    return ref::borrow(object);
  }
  fresh<stream_object> made(module);
  made->bind(without_gil([&](cancel_token&) {
    return bound_stream::wrap(given, where.given() ? &where.resolve() : nullptr);
  }));
  made->foreign = ours ? ours->foreign : ref::borrow(object);
  PyObject_GC_Track(made.get());
  return made;
}

ref wait_for(state& module) {
  const object_guard guard(module[cls::stream].get());
  if (!module.wait_for) {
    const ref glue = steal_from([] { return PyImport_ImportModule("devbuf._completions"); });
    module.wait_for = attribute(glue.get(), "wait_for");
  }
  return module.wait_for;
}

PyObject* await_in_asyncio(PyObject* self) noexcept {
  state& module = *as<instance>(self).module;
  return entry(module, "await", [&] { return call(wait_for(module).get(), self); });
}

void add_stream_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"Stream.wrap($type, /, obj, device=None)", wrap_stream,
          "A Stream over another library's stream, or over a handle.">(),
      def<"Stream.synchronize($self, /)", synchronize,
          "Waits for the work queued so far, and releases its holds.">(),
      def<"Stream.record($self, /, *, timing=False)", record,
          "An Event that is done once the work queued so far is.">(),
      def<"Stream.wait($self, /, event_or_stream)", wait,
          "Puts later work behind an event, or behind a stream's work so far.">(),
      def<"Stream.__cuda_stream__($self, /)", protocol,
          "The (version, handle) that other libraries ask for.">(),
      {}};
  static PyGetSetDef properties[] = {
      property<stream_object>(
          "device", [](auto& self) { return make_device(*self.module, ordinal_of(self)); },
          "The stream's Device."),
      property<stream_object>(
          "priority", [](auto& self) { return priority_of(self); },
          "CUDA's priority, of which a lower number comes first; 0 on cpu."),
      property<stream_object>(
          "handle", [](auto& self) { return give_out(self); },
          "The CUstream as an integer; 0 on cpu."),
      property<stream_object>(
          "done",
          [](auto& self) {
            return with_stream(self, [](stream& it, cancel_token&) { return it.done(); });
          },
          "Whether all queued work is over."),
      {}};
  add_type<stream_object>(
      module, "devbuf.Stream",
      init<"Stream(device=None, *, priority=0)", new_stream,
           "A new non-blocking stream. It can be awaited.\n\n"
           "A lower priority number comes first. It is clamped to the device's range.">(),
      {slot(Py_tp_repr, slot_call<"Stream", stream_repr>), slot(Py_am_await, await_in_asyncio),
       slot(Py_tp_methods, methods), slot(Py_tp_getset, properties)});
}

}  // namespace devbuf::python
