// The life of devbuf._native, the extension module: its import, forks and exit.
#include <pthread.h>

#include "core/base/settings.hpp"
#include "core/base/tuning.hpp"
#include "core/memory/shared_memory.hpp"
#include "core/memory/suspendable.hpp"
#include "core/stream/reaper.hpp"
#include "cuda/device/platform.hpp"
#include "cuda/driver/nvtx.hpp"
#include "host/system.hpp"
#include "python/binding/binding.hpp"
#include "python/c_api/completion.hpp"
#include "python/c_api/table.hpp"
#include "python/importer/import_caches.hpp"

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

// Background work must go on until every atexit handler has run, including those registered before
// ours, which run after it. atexit drops its handlers once it has run them all. So ours only gives
// a capsule a destructor, which stops the threads.
PyObject* arm(PyObject* capsule, PyObject* /*unused*/) {
  PyCapsule_SetDestructor(capsule, [](PyObject*) {
    without_gil([](cancel_token&) {
      reaper::stop();
      cuda::finish_compiling();
      c_api::completion::stop();
    });
  });
  return none().release();
}

PyObject* finish_file_writes(PyObject* /*module*/, PyObject* /*unused*/) {
  without_gil([](cancel_token&) { reaper::finish_file_writes(); });
  return none().release();
}

// A child of multiprocessing may end without running the atexit handlers. It either imports devbuf
// itself or is forked from a process that has, and multiprocessing is loaded by either time.
PyObject* watch_children(PyObject* /*unused*/, PyObject* /*unused*/) {
  if (!loaded_module("multiprocessing.util")) return none().release();
  return park_on_exit([] { return PyImport_ImportModule("devbuf._children"); });
}

void install_child_hooks(PyObject* module) {
  static PyMethodDef functions[] = {
      {"_finish_file_writes", finish_file_writes, METH_NOARGS,
       "_finish_file_writes($module, /)\n--\n\nDoes what exit does for queued writes to files."},
      {}};
  check(PyModule_AddFunctions(module, functions));
  static PyMethodDef before_fork{"_watch_children", watch_children, METH_NOARGS, nullptr};
  const ref hook = steal(PyCFunction_New(&before_fork, nullptr));
  const ref keywords = steal(PyDict_New());
  set_item(keywords, "before", hook);
  const ref posix = steal(PyImport_ImportModule("posix"));
  steal(PyObject_Call(attribute(posix.get(), "register_at_fork").get(), steal(PyTuple_New(0)).get(),
                      keywords.get()));
  call(hook.get());
}

void in_forked_child() {
  reaper::after_fork();
  shared_memory::after_fork();
  suspendable::after_fork();
  registry_lock.unlock();
}

// Fills in the tables through which the core reaches the layers that it cannot include.
void connect_back_ends() {
  back_ends = {host::cpu,
               cuda::gpus,
               cuda::gpus_if_present,
               cuda::gpus_if_started,
               cuda::gpus_if_in_use,
               host::open_for_buffer};
  pages = host::system_pages();
  back_ends.cpu();  // made now, so that no fork can catch it half made

  observation::configure(switched_on("DEVBUF_TRACE", false), cuda::nvtx_ranges());
}

// Registers the handlers for fork and exit, and gives the reaper its way to take the GIL.
void install_process_hooks(PyObject* module) {
  install_child_hooks(module);
  static PyMethodDef at_exit{"_prepare_to_stop", arm, METH_NOARGS, nullptr};
  const ref capsule = steal(PyCapsule_New(&at_exit, nullptr, nullptr));
  const ref atexit = steal(PyImport_ImportModule("atexit"));
  call(attribute(atexit.get(), "register").get(),
       steal(PyCFunction_New(&at_exit, capsule.get())).get());
  if (reaper::run_python_releases) return;
  pthread_atfork([] { registry_lock.lock(); }, [] { registry_lock.unlock(); }, in_forked_child);
  reaper::run_python_releases = [] {
    const PyGILState_STATE before = park_on_exit(PyGILState_Ensure);
    run_python_releases();
    PyGILState_Release(before);
  };
}

void populate(PyObject* module) {
  connect_back_ends();
  intern_words(state_of(module));
  state_of(module).torch_streams = steal(PyDict_New());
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
