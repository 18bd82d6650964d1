// Tells the driver where a managed Buffer's pages should be, and Linux how large a host Buffer's.
#include "core/base/pages.hpp"
#include "python/objects/streams.hpp"
#include "python/types/buffers.hpp"
#include "python/types/devices.hpp"

namespace devbuf::python {
namespace {

bool has_managed_bytes(const buffer_object& self) {
  self.check_open();
  return self.array.kind == memory_kind::managed && self.array.nbytes != 0;
}

}  // namespace

void prefetch_buffer(buffer_object& self, PyObject* device_spec, PyObject* stream_argument) {
  const device_choice where(*self.module, device_spec);
  const stream_choice choice = read_stream(*self.module, stream_argument);
  if (!has_managed_bytes(self)) return;
  const intrusive_ptr<memory_owner> owner = self.checked_owner();
  without_gil([&](cancel_token& stop) {
    check_stream_reaches(choice, self.array.ordinal);
    const intrusive_ptr<stream> on = choice.resolve(self.array.ordinal);
    on->prefetch(self.array.span(), (where.given() ? where.resolve() : on->home).ordinal, owner,
                 stop);
    if (!choice.given()) on->drain(stop);
  });
}

void advise_buffer(buffer_object& self, PyObject* read_mostly, PyObject* preferred,
                   PyObject* huge_pages) {
  managed_advice advice{.forgets_preferred = preferred == Py_False};
  if (read_mostly != Py_None) advice.read_mostly = is_true(read_mostly);
  const device_choice where(*self.module, advice.forgets_preferred ? Py_None : preferred);
  if (huge_pages != Py_None && is_true(huge_pages)) {
    self.check_open();
    const intrusive_ptr<memory_owner> host_owner = self.checked_owner();
    const extent bytes = self.array.span();
    if (self.array.kind == memory_kind::pageable || self.array.kind == memory_kind::unknown_host)
      without_gil([&](cancel_token&) { pages.prefer_huge(bytes); });
  }
  if (!has_managed_bytes(self)) return;
  const intrusive_ptr<memory_owner> owner = self.checked_owner();
  if (owner) owner->note_advice();
  without_gil([&](cancel_token&) {
    if (where.given()) advice.preferred = where.resolve().ordinal;
    device_at(self.array.ordinal).advise(self.array.span(), advice);
  });
}

}  // namespace devbuf::python
