#include "core/ops/held_memory.hpp"
#include "python/objects/memory_object.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/operand.hpp"
#include "python/ops/operations.hpp"
#include "python/types/arrays.hpp"
#include "python/types/buffers.hpp"
#include "python/types/devices.hpp"
#include "python/types/sharing.hpp"

namespace devbuf::python {
namespace {

void fill_method(buffer_object& self, PyObject* value, PyObject* stream_argument) {
  fill(*self.module, self.object(), value, stream_argument);
}

void copy_from(buffer_object& self, PyObject* src, PyObject* stream_argument) {
  copy(*self.module, self.object(), src, Py_None, stream_argument);
}

ref copy_to(buffer_object& self, PyObject* dst, PyObject* stream_argument) {
  self.check_open();
  ref target =
      dst == Py_None ? allocate_like(*self.module, self.array, stream_argument) : ref::borrow(dst);
  copy(*self.module, target.get(), self.object(), Py_None, stream_argument);
  return target;
}

void close_buffer(buffer_object& self, PyObject* stream_argument) {
  const stream_choice choice = read_stream(*self.module, stream_argument);
  if (choice.given() && self.owner) {
    // We copy the hold because another thread may close the Buffer while the GIL is released.
    const held_memory memory = self;  // NOLINT(performance-unnecessary-copy-initialization)
    without_gil([&](cancel_token& stop) { memory.hold_until(choice, stop); });
  }
  // Like Python's files, the Buffer is closed even if a write turns out to have failed.
  std::optional<held_memory> written;
  if (self.file()) written = self;
  self.closed = true;
  self.shared = nullptr;
  self.resizable = nullptr;
  intrusive_ptr<memory_owner> owner = std::move(self.owner);
  if (self.allocation) stop_sharing(self);  // last, since it runs Python code
  if (written) without_gil([&](cancel_token& stop) { finish_writes(*written, stop); });
  written.reset();
  give_up(std::move(owner), self.array.ordinal, self.when_to_unpin());
}

ref enter(buffer_object& self) {
  self.check_open();
  return self.self();
}

void leave(buffer_object& self, PyObject* /*type*/, PyObject* /*value*/, PyObject* /*traceback*/) {
  close_buffer(self, Py_None);
}

ref slice(buffer_object& self, PyObject* key) {
  if (!PySlice_Check(key)) refuse_type("the index", "a slice such as [a:b]", key);
  const auto [start, step, size] = read_slice(key, static_cast<Py_ssize_t>(self.array.nbytes));
  if (step != 1) fail(failure::value, "the step must be 1, not ", step, "; view() gives strides");
  auto made = buffer_over(*self.module, self.array, static_cast<std::size_t>(start),
                          static_cast<std::size_t>(size));
  made->hold_memory_of(self);
  return made;
}

const view& open_view(const buffer_object& self) {
  self.check_open();
  return self.array;
}

std::size_t buffer_length(buffer_object& self) { return open_view(self).nbytes; }

std::string buffer_repr(buffer_object& self) {
  const std::string place = self.file() ? concat("file '", self.file()->path(), "'")
                            : self.array.kind == memory_kind::file
                                ? "file"
                                : concat(self.kind_for_user(self.array.kind), " memory on ",
                                         device_label(self.array.ordinal));
  return concat("<devbuf.Buffer of ", self.array.nbytes, " bytes, ", place,
                self.array.readonly ? ", read-only" : "", self.shared ? ", shareable" : "",
                !self.closed && is_suspended(self) ? ", suspended" : "",
                self.closed ? ", closed>" : ">");
}

PyMethodDef* buffer_methods() noexcept {
  static PyMethodDef all[] = {
      def<"Buffer.wrap($type, /, obj)", wrap_buffer,
          "A Buffer over any C-contiguous operand, with no copy.">(),
      def<"Buffer.pin($type, /, obj)", pin_buffer,
          "Like wrap(), with the host memory page-locked in place.">(),
      def<"Buffer.from_address($type, /, ptr, nbytes, *, owner=None)", buffer_from_address,
          "A Buffer over raw memory that the caller vouches for. It keeps owner alive.">(),
      def<"Buffer.open($type, /, file, mode='r', *, nbytes=None, direct=None)", open_buffer,
          "A Buffer of kind 'file' over a path, a descriptor or an open file.\n\n"
          "'r' is read-only and 'r+' writes in place. 'w' and 'x' create the file, and reserve\n"
          "nbytes. direct=True goes round the page cache, False through it, and None chooses by\n"
          "what is cached.">(),
      def<"Buffer.attach($type, /, token)", attach_buffer,
          "A Buffer over the memory that another process's share() has offered.">(),
      def<"Buffer.share($self, /)", share_buffer,
          "A token with which this user's other processes can attach() these bytes.\n\n"
          "It holds a secret, and works until the Buffer is closed or this process ends.">(),
      def<"Buffer.suspend($self, /, *, keep=True)", suspend_buffer,
          "Waits for all work on the GPU, and gives the memory back until resume().\n\n"
          "With keep, the bytes are saved in host memory meanwhile.">(),
      def<"Buffer.resume($self, /)", resume_buffer,
          "Gets the memory again, at the same address. A failed call can be repeated.">(),
      def<"Buffer.prefetch($self, /, device=None, *, stream=None)", prefetch_buffer,
          "Moves managed memory to the device. On other kinds it does nothing.">(),
      def<"Buffer.advise($self, /, *, read_mostly=None, preferred=None, huge_pages=False)",
          advise_buffer,
          "Tells the driver how managed memory is used. On other kinds it does nothing.\n\n"
          "preferred is the device where it should stay. False takes either advice back, and\n"
          "None leaves it as it is. huge_pages asks Linux for those, for new pageable memory.">(),
      def<"Buffer.flush($self, /)", flush_buffer,
          "Waits for devbuf's queued writes to a file, and makes them durable.">(),
      def<"Buffer.fill($self, /, value, *, stream=None)", fill_method,
          "Repeats an int from 0 to 255, or a pattern of bytes.">(),
      def<"Buffer.copy_from($self, /, src, *, stream=None)", copy_from,
          "Copies an operand of the same size into the Buffer.">(),
      def<"Buffer.copy_to($self, /, dst=None, *, stream=None)", copy_to,
          "Copies the Buffer into dst, by default a new one of the same kind, and returns that.\n\n"
          "For a file, the new one is host memory.">(),
      def<"Buffer.tobytes($self, /)", bytes_of,
          "The contents, after devbuf's queued work on them.">(),
      def<"Buffer.view($self, /, dtype, shape=None, *, strides=None)", view_buffer,
          "An Array over the same memory. Strides are in bytes, and one length may be -1.">(),
      def<"Buffer.close($self, /, stream=None)", close_buffer,
          "Gives up this handle. The memory goes once slices, exports, queued work and what is\n"
          "now on stream are done with it. For a file, it waits for queued writes and raises\n"
          "their error.">(),
      def<"Buffer.__enter__($self, /)", enter, "Returns the Buffer.">(),
      def<"Buffer.__exit__($self, type, value, traceback, /)", leave, "Closes the Buffer.">(),
      def<"Buffer.__reduce_ex__($self, protocol, /)", reduce_buffer,
          "Pickles the bytes, the kind and the device. Under protocol 5 they can go out of "
          "band.">(),
      def<"Buffer._load($type, /, version, header, data)", load_buffer, "Unpickles.">(),
      dlpack_method(),
      dlpack_device_method(),
      numpy_method(),
      {}};
  return all;
}

PyGetSetDef* buffer_properties() noexcept {
  static PyGetSetDef all[] = {
      property<buffer_object>(
          "nbytes", [](auto& self) { return open_view(self).nbytes; }, "The size in bytes."),
      property<buffer_object>(
          "ptr", [](auto& self) { return self.give_pointer(); },
          "The address of the first byte. Reading it counts as an export."),
      property<buffer_object>(
          "device", [](auto& self) { return make_device(*self.module, open_view(self).ordinal); },
          "The Device; cpu for pageable memory and files."),
      property<buffer_object>(
          "kind", [](auto& self) { return self.kind_for_user(open_view(self).kind); },
          "'device', 'pinned', 'managed', 'host' or 'file'."),
      property<buffer_object>(
          "path", [](auto& self) { return file_path(self); },
          "The file that it is in, as it was opened, or None."),
      property<buffer_object>(
          "readonly", [](auto& self) { return open_view(self).readonly; },
          "Whether it can only be a source."),
      property<buffer_object>(
          "closed", [](auto& self) { return self.closed; }, "Whether close() has been called."),
      property<buffer_object>(
          "shareable", [](auto& self) { return self.check_open(), self.shared != nullptr; },
          "Whether other processes can map it."),
      property<buffer_object>(
          "suspended", [](auto& self) { return is_suspended(self); },
          "Whether its memory has been given back."),
      cuda_interface_property(),
      {}};
  return all;
}

}  // namespace

void add_buffer_type(PyObject* module) {
  add_type<buffer_object>(
      module, "devbuf.Buffer",
      init<"Buffer(nbytes, device=None, *, kind='device', stream=None, shareable=False, "
           "suspendable=False)",
           new_buffer,
           "Uninitialised bytes of 'device', 'pinned', 'managed' or 'host' memory.\n\n"
           "Any stream may use it at once. On cpu every kind is 'host'. Shareable memory can\n"
           "be mapped by other processes, and suspendable memory can be given back for a while.">(),
      {slot(Py_tp_repr, slot_call<"Buffer", buffer_repr>),
       slot(Py_mp_length, slot_length<buffer_length>),
       slot(Py_mp_subscript, slot_call<"Buffer slice", slice, PyObject*>),
       slot(Py_bf_getbuffer, get_buffer), slot(Py_bf_releasebuffer, release_buffer),
       slot(Py_tp_methods, buffer_methods()), slot(Py_tp_getset, buffer_properties())});
}

}  // namespace devbuf::python
