// Gives a Buffer's memory back for a while, and gets it again.
#include "core/memory/suspendable.hpp"
#include "python/types/buffers.hpp"

namespace devbuf::python {
namespace {

// The result is a reference of its own, since another thread may close the Buffer meanwhile.
intrusive_ptr<suspendable> whole_suspendable(buffer_object& self) {
  self.check_open();
  auto* const memory = self.owner_as<suspendable>();
  if (!memory) fail(failure::value, "the Buffer was not made with suspendable=True");
  if (memory->bytes().size() != self.array.nbytes)
    fail(failure::value, "this is a slice, and only the whole Buffer can be suspended or resumed");
  return intrusive_ptr<suspendable>::retain(memory);
}

}  // namespace

void suspend_buffer(buffer_object& self, PyObject* keep_bytes) {
  const bool keeping = keep_bytes == Py_None || is_true(keep_bytes);
  const intrusive_ptr<suspendable> memory = whole_suspendable(self);
  without_gil([&](cancel_token& stop) { memory->suspend(keeping, stop); });
}

void resume_buffer(buffer_object& self) {
  const intrusive_ptr<suspendable> memory = whole_suspendable(self);
  without_gil([&](cancel_token& stop) { memory->resume(stop); });
}

bool is_suspended(buffer_object& self) {
  self.check_open();
  const auto* const memory = self.owner_as<suspendable>();
  return memory ? memory->suspended() : suspendable::is_suspended(self.array.span());
}

}  // namespace devbuf::python
