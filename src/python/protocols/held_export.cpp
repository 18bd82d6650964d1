#include "python/protocols/held_export.hpp"

namespace devbuf::python {
namespace {

// Released objects that wait for reuse. They hold no Python objects, and the GIL guards the list.
// Without a GIL it stays empty, since malloc's own cache for each thread is quicker than a lock.
constexpr std::size_t most_spares = free_threaded ? 0 : 16384;
constinit intrusive_list<held_export> spare_list;
constinit std::size_t spares = 0;

template <class Tensor>
void call_deleter(Tensor*& held) {
  Tensor* const tensor = std::exchange(held, nullptr);
  if (tensor && tensor->deleter) tensor->deleter(tensor);
}

}  // namespace

intrusive_ptr<held_export> held_export::make(PyObject* object) {
  held_export* made = spare_list.pop_front();
  if (made) {
    --spares;
    made->revive();
    // A batch takes thousands of spares, which have left the CPU's L1 cache since their last use.
    if (const held_export* const next = spare_list.front()) __builtin_prefetch(next, 1);
  } else {
    made = new held_export;
  }
  made->object = ref::borrow(object);
  return intrusive_ptr<held_export>::adopt(made);
}

memory_state held_export::state_of_memory() const noexcept {
  if (!is_watched_tensor()) return memory_state::fixed;
  if (!watch.start) return memory_state::unknown;
  return watch.holds(watch.storage_now()) ? memory_state::resizable : memory_state::moved;
}

int held_export::traverse(visitproc visit, void* arg) const {
  // The collector cannot see other references, such as those of queued work. If there are any,
  // report nothing, so that it takes the objects to be reachable from outside.
  if (use_count() != 1) return 0;
  Py_VISIT(object.get());
  Py_VISIT(extra.get());
  Py_VISIT(stand_in.get());
  // Before 3.13, collecting a memoryview that is still exported crashes.
  if (buffer.obj && !PyMemoryView_Check(buffer.obj)) Py_VISIT(buffer.obj);
  return 0;
}

void held_export::clean_up() noexcept {
  park_on_exit([this] {
    if (buffer.obj) PyBuffer_Release(&buffer);
    call_deleter(versioned);
    call_deleter(legacy);
    return 0;
  });
  watch = {};
  stand_in = {};
  extra = {};
  object = {};
  if (spares == most_spares) {
    delete this;
    return;
  }
  spare_list.push_front(*this);
  ++spares;
}

}  // namespace devbuf::python
