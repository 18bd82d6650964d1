#include "python/importer/import_caches.hpp"

#include <memory>

namespace devbuf::python {
namespace {

constexpr char caches_name[] = "devbuf.import_caches";
constinit thread_local import_caches* threads_caches = nullptr;

// After a fork or at exit, Python clears a thread's state from another thread.
void destroy_caches(PyObject* capsule) noexcept {
  auto* const caches = static_cast<import_caches*>(PyCapsule_GetPointer(capsule, caches_name));
  if (threads_caches == caches) threads_caches = nullptr;
  delete caches;
}

}  // namespace

// The PyThreadState owns the caches, since a thread_local's destructor runs without the GIL.
import_caches& this_threads_caches() {
  if (threads_caches) [[likely]]
    return *threads_caches;
  PyObject* const owner = PyThreadState_GetDict();
  if (!owner) throw std::bad_alloc();
  auto made = std::make_unique<import_caches>();
  const ref capsule = steal(PyCapsule_New(made.get(), caches_name, destroy_caches));
  import_caches* const caches = made.release();
  check(PyDict_SetItemString(owner, caches_name, capsule.get()));
  return *(threads_caches = caches);
}

}  // namespace devbuf::python
