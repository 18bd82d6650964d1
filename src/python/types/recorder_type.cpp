// The Recorder class, which devbuf/_profile.py presents as a profile.
#include "core/plan/observer.hpp"
#include "python/binding/binding.hpp"

namespace devbuf::python {
namespace {

struct recorder_object : instance {
  static constexpr cls type_id = cls::recorder;
  recorder calls;
};

ref new_recorder(state& module) { return fresh<recorder_object>(module); }
void start_recording(recorder_object& self) { self.calls.start(); }
void stop_recording(recorder_object& self) { self.calls.stop(); }

ref records_of(recorder_object& self) {
  ref rows = steal(PyList_New(0));
  for (const call_record& each : self.calls.records()) {
    const ref row =
        tuple_of(each.operation, each.route_text(), call_record::kind_text(each.src_kinds),
                 call_record::kind_text(each.dst_kinds), each.nbytes, each.pieces, each.seconds,
                 each.reason_text());
    check(PyList_Append(rows.get(), row.get()));
  }
  return rows;
}

}  // namespace

void add_recorder_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"profile.start($self, /)", start_recording,
          "Records every thread's calls from now on.">(),
      def<"profile.stop($self, /)", stop_recording, "Records no more.">(),
      def<"profile.records($self, /)", records_of, "A list with a tuple for each call.">(),
      {}};
  static PyGetSetDef properties[] = {property<recorder_object>(
                                         "dropped", [](auto& self) { return self.calls.dropped(); },
                                         "How many calls came after it was full."),
                                     {}};
  add_type<recorder_object>(module, "devbuf._native.Recorder",
                            init<"Recorder()", new_recorder, "Keeps a bounded record of calls.">(),
                            {slot(Py_tp_methods, methods), slot(Py_tp_getset, properties)});
}

}  // namespace devbuf::python
