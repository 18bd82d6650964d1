#include "python/types/stream_type.hpp"

namespace devbuf::python {
namespace {

// Returns `ask(cancel token)`, without the GIL. A failure that is raised here is not printed later.
template <class Ask>
auto ask_event(const Ask& ask) {
  try {
    return without_gil(ask);
  } catch (const std::exception&) {
    failed_work::note_raised(std::current_exception());
    throw;
  }
}

void synchronize_event(event_object& self) {
  ask_event([&](cancel_token& stop) { self.recorded.wait(stop); });
}

bool done(event_object& self) {
  return ask_event([&](cancel_token&) { return self.recorded.poll(); });
}

double elapsed(event_object& self, PyObject* other) {
  auto* const later = as_if<event_object>(*self.module, other);
  if (!later) refuse_type("later", "an Event", other);
  if (!self.timing || !later->timing) {
    fail(failure::value, "both events must come from record(timing=True)");
  }
  if (&self.recorded.on->home != &later->recorded.on->home) {
    fail(failure::value, "the events are on ", device_label(self.recorded.on->home.ordinal),
         " and ", device_label(later->recorded.on->home.ordinal), ", whose clocks differ");
  }
  return ask_event([&](cancel_token& stop) {
    self.recorded.wait(stop);
    later->recorded.wait(stop);
    return self.recorded.point->seconds_until(*later->recorded.point);
  });
}

std::string event_repr(event_object& self) {
  return concat("<devbuf.Event on ", device_label(self.recorded.on->home.ordinal), ">");
}

}  // namespace

void add_event_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"Event.synchronize($self, /)", synchronize_event,
          "Waits for the work before the event, and releases its holds.">(),
      def<"Event.elapsed($self, /, later)", elapsed,
          "The seconds from this event to a later one. Waits for both.">(),
      {}};
  static PyGetSetDef properties[] = {property<event_object>(
                                         "done", [](auto& self) { return done(self); },
                                         "Whether the work before the event is over."),
                                     {}};
  add_type<event_object>(
      module, "devbuf.Event",
      {"A point in a stream's work, from Stream.record(). It can be awaited."},
      {slot(Py_tp_repr, slot_call<"Event", event_repr>), slot(Py_am_await, await_in_asyncio),
       slot(Py_tp_methods, methods), slot(Py_tp_getset, properties)});
}

}  // namespace devbuf::python
