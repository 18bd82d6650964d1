// Where a Buffer's pages are: given back for a while, or for managed memory, on which device.
#include "core/memory/suspendable.hpp"
#include "python/objects/streams.hpp"
#include "python/types/buffers.hpp"
#include "python/types/devices.hpp"

namespace devbuf::python {
namespace {

// The result is a reference of its own, since another thread may close the Buffer meanwhile.
intrusive_ptr<suspendable> whole_suspendable(buffer_object& self) {
  self.check_open();
  auto* const memory = dynamic_cast<suspendable*>(self.keep.get());
  if (!memory) fail(failure::value, "the Buffer was not made with suspendable=True");
  if (memory->bytes().size() != self.array.nbytes)
    fail(failure::value, "this is a slice, and only the whole Buffer can be suspended or resumed");
  return intrusive_ptr<suspendable>::retain(memory);
}

bool has_managed_bytes(const buffer_object& self) {
  self.check_open();
  return self.array.kind == memory_kind::managed && self.array.nbytes != 0;
}

}  // namespace

void suspend_buffer(buffer_object& self, PyObject* keep) {
  const bool keeping = keep == Py_None || is_true(keep);
  const intrusive_ptr<suspendable> memory = whole_suspendable(self);
  without_gil([&](cancel_token& stop) { memory->suspend(keeping, stop); });
}

void resume_buffer(buffer_object& self) {
  const intrusive_ptr<suspendable> memory = whole_suspendable(self);
  without_gil([&](cancel_token& stop) { memory->resume(stop); });
}

bool is_suspended(buffer_object& self) {
  self.check_open();
  const auto* const memory = dynamic_cast<suspendable*>(self.keep.get());
  return memory ? memory->suspended() : suspendable::is_suspended(self.array.span());
}

void prefetch_buffer(buffer_object& self, PyObject* device_spec, PyObject* stream_argument) {
  const device_choice where(*self.module, device_spec);
  const stream_choice choice = read_stream(*self.module, stream_argument);
  if (!has_managed_bytes(self)) return;
  const intrusive_ptr<ref_counted> keep = self.holder();
  without_gil([&](cancel_token& stop) {
    check_stream_reaches(choice, self.array.ordinal);
    const intrusive_ptr<stream> on = choice.resolve(self.array.ordinal);
    on->prefetch(self.array.span(), (where.given() ? where.resolve() : on->home).ordinal, keep,
                 stop);
    if (!choice.given()) on->drain(stop);
  });
}

void advise_buffer(buffer_object& self, PyObject* read_mostly, PyObject* preferred) {
  managed_advice advice{.forgets_preferred = preferred == Py_False};
  if (read_mostly != Py_None) advice.read_mostly = is_true(read_mostly);
  const device_choice where(*self.module, advice.forgets_preferred ? Py_None : preferred);
  if (!has_managed_bytes(self)) return;
  const intrusive_ptr<ref_counted> keep = self.holder();
  if (keep) keep->note_advice();
  without_gil([&](cancel_token&) {
    if (where.given()) advice.preferred = where.resolve().ordinal;
    device_at(self.array.ordinal).advise(self.array.span(), advice);
  });
}

}  // namespace devbuf::python
