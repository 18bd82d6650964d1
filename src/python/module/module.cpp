// devbuf._native: everything that the package exports, apart from the asyncio glue.
#include "core/base/tuning.hpp"
#include "python/c_api/table.hpp"
#include "python/module/process_hooks.hpp"
#include "python/ops/batches.hpp"
#include "python/ops/operations.hpp"
#include "python/protocols/importer.hpp"
#include "python/types/arrays.hpp"
#include "python/types/batch_type.hpp"
#include "python/types/buffers.hpp"
#include "python/types/completion_queue.hpp"
#include "python/types/cursor.hpp"
#include "python/types/devices.hpp"
#include "python/types/event_type.hpp"
#include "python/types/recorder_type.hpp"
#include "python/types/sharing.hpp"
#include "python/types/ssize_array_type.hpp"
#include "python/types/stream_type.hpp"

namespace devbuf::python {
namespace {

// The state, with the parts whose types the binding layer cannot know.
struct whole_state : state {
  whole_state() noexcept { imports = &caches; }

  import_caches caches;
  c_api::table c_table;
};

whole_state& whole_state_of(PyObject* module) noexcept {
  return static_cast<whole_state&>(state_of(module));
}

std::size_t tune(state& /*module*/, PyObject* name, PyObject* value) {
  std::size_t* const threshold = find_threshold(text_of(name));
  if (!threshold) fail(failure::value, "there is no threshold named '", text_of(name), "'");
  return value == Py_None ? *threshold : std::exchange(*threshold, to_size(value, "value"));
}

void intern_words(state& self) {
  std::size_t i = 0;
#define DEVBUF_WORD(name) self.words[i++] = steal(PyUnicode_InternFromString(#name));
#define DEVBUF_DUNDER(name) self.words[i++] = steal(PyUnicode_InternFromString("__" #name "__"));
  DEVBUF_WORDS(DEVBUF_WORD)
  DEVBUF_DUNDERS(DEVBUF_DUNDER)
#undef DEVBUF_WORD
#undef DEVBUF_DUNDER
}

void populate(PyObject* module) {
  connect_back_ends();
  intern_words(state_of(module));
  for (const auto add : {add_exceptions, add_devices, add_stream_type, add_event_type,
                         add_buffer_type, add_array_type, add_ssize_array_type, add_operations,
                         add_batches, add_completion_queue_type, add_cursor_type, add_sharing,
                         add_batch_type, add_recorder_type}) {
    add(module);
  }
  add_c_api(module, whole_state_of(module).c_table);
  static PyMethodDef functions[] = {
      def<"_tune($module, /, name, value=None)", tune,
          "Returns a route threshold, and changes it. For sweeps; unchecked.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
  check(PyModule_AddStringConstant(module, "__version__", DEVBUF_VERSION));
  install_process_hooks(module);
}

int execute(PyObject* module) noexcept {
  state& self = *new (PyModule_GetState(module)) whole_state;
  // Holds are released by one background thread, which can take only the main interpreter's GIL.
  if (PyInterpreterState_GetID(PyInterpreterState_Get()) != 0) {
    PyErr_SetString(PyExc_ImportError, "devbuf works only in the main interpreter");
    return -1;
  }
  // The threads have stopped for good, and what is still held belongs to the old interpreter.
  if (process_exiting) {
    PyErr_SetString(
        PyExc_ImportError,
        "devbuf cannot be imported once its interpreter has exited; start a new process");
    return -1;
  }
  return entry(self, "import devbuf", -1, [&] {
    populate(module);
    return 0;
  });
}

int traverse(PyObject* module, visitproc visit, void* arg) noexcept {
  const state& self = state_of(module);
  for (const ref& each : self.classes) Py_VISIT(each.get());
  Py_VISIT(self.wait_for.get());
  return self.imports->types.traverse(visit, arg);
}

int clear(PyObject* module) noexcept {
  state& self = state_of(module);
  for (ref& each : self.classes) each = {};
  self.wait_for = {};
  self.imports->types.clear();
  return 0;
}

void destroy(void* module) noexcept {
  std::destroy_at(&whole_state_of(static_cast<PyObject*>(module)));
}

}  // namespace
}  // namespace devbuf::python

PyMODINIT_FUNC PyInit__native() {  // NOLINT(bugprone-reserved-identifier)
  using namespace devbuf::python;
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(execute)},
#ifdef Py_GIL_DISABLED
                                     {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
                                     {}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT,
                                "devbuf._native",
                                "Fills and copies GPU memory.",
                                sizeof(whole_state),
                                nullptr,
                                slots,
                                traverse,
                                clear,
                                destroy};
  return PyModuleDef_Init(&definition);
}
