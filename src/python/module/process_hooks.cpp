#include "python/module/process_hooks.hpp"

#include <pthread.h>

#include "core/base/settings.hpp"
#include "core/host_copy/workers.hpp"
#include "core/memory/shared_memory.hpp"
#include "core/memory/suspendable.hpp"
#include "core/stream/busy_streams.hpp"
#include "cuda/device/platform.hpp"
#include "cuda/driver/nvtx.hpp"
#include "host/cpu.hpp"
#include "host/file_opening.hpp"
#include "host/linux_numa.hpp"
#include "host/linux_pages.hpp"
#include "host/thread_count.hpp"
#include "python/binding/gil.hpp"
#include "python/c_api/completion.hpp"

namespace devbuf::python {
namespace {

// Background work must go on until every atexit handler has run, including those registered before
// ours, which run after it. atexit drops its handlers once it has run them all. So ours only arms a
// capsule, whose destructor does the stopping.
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

}  // namespace

void connect_back_ends() {
  back_ends = {host::cpu,
               cuda::gpus,
               cuda::gpus_if_present,
               cuda::gpus_if_started,
               cuda::gpus_if_in_use,
               host::open_for_buffer};
  pages = host::system_pages();
  numa = host::system_numa();
  workers::count_threads = host::count_threads;
  workers::prepare_thread = host::prepare_worker;
  back_ends.cpu();  // made now, so that no fork can catch it half made

  observation::configure(switched_on("DEVBUF_TRACE", false), cuda::nvtx_ranges());
}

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

}  // namespace devbuf::python
