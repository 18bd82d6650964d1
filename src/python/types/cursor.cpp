// What aio.Writer and aio.Reader are made of: a position in contiguous memory, and a stream.
#include "core/ops/batches.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/item_list.hpp"
#include "python/types/arrays.hpp"
#include "python/types/completion_queue.hpp"

namespace devbuf::python {
namespace {

// The object_guard of each method covers every member but `own`, which has its own mutex.
struct cursor_object : instance {
  static constexpr cls type_id = cls::cursor;
  ref memory;  // an Array
  ref stream_argument;
  stream_choice choice;
  private_stream own;
  bool writing = false;
  std::size_t offset = 0;

  std::size_t size() const noexcept { return as<array_object>(memory.get()).array.nbytes; }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(memory.get());
    Py_VISIT(stream_argument.get());
    return 0;
  }
};

ref new_cursor(state& module, PyObject* object, PyObject* stream_argument, PyObject* writing) {
  fresh<cursor_object> made(module);
  made->writing = is_true(writing);
  made->choice = read_stream(module, stream_argument);
  made->stream_argument = ref::borrow(stream_argument);
  made->memory = make_array(module, object, true);
  auto& whole = as<array_object>(made->memory.get());
  if (made->writing) check_destination(whole.array);
  check_contiguous(whole.array, made->writing ? "destination" : "source");
  whole.locate_gpu();
  if (on_gpu(whole.array.kind)) check_stream_reaches(made->choice, whole.array.ordinal);
  PyObject_GC_Track(made.get());
  return made;
}

// Cuts the request down to the next bytes at the cursor, and returns how many.
std::size_t take_range(cursor_object& self, request& work, const series& given, bool exact) {
  const std::size_t remaining = self.size() - self.offset;
  if (exact && given.total > remaining) {
    fail(self.writing ? failure::value : failure::end_of_data, "the pieces hold ", given.total,
         " bytes but only ", remaining, " remain");
  }
  const std::size_t taken = given.take_from(self.offset, work);
  self.offset += taken;
  return taken;
}

ref start(cursor_object& self, completion_queue_object& completion_queue, PyObject* key,
          PyObject* piece_objects, bool exact, const char* name) {
  const observed_call observed(name);
  const item_list pieces(*self.module, piece_objects, "pieces");
  request work(name, self.writing ? request::form::gather : request::form::scatter);
  operand_reader reader(*self.module, self.choice);
  reader.hold_everything();
  const series given = add_series(work, reader, pieces, self.memory.get());
  const std::size_t taken = take_range(self, work, given, exact);
  const std::size_t end = self.offset;
  intrusive_ptr<stream> used;  // set once the transfer has started
  try {
    // The result is made first, so that nothing can fail once the transfer is running.
    ref result = tuple_of(taken, false);
    if (taken != 0) reader.raise_versions();
    bool in_job = false;
    const bool over = completion_queue.begin(key, [&](completion_queue_object::wait& pending,
                                                      intrusive_ptr<completion_handler> handler) {
      auto [on, receipt] = start_transfer(work, taken, self.choice, &self.own, std::move(handler));
      in_job = static_cast<bool>(receipt.queued);
      pending = {name, true, on, std::move(receipt)};
      used = std::move(on);
    });
    // A stream that the cursor made is never a tensor's own, whatever the choice says.
    const bool elsewhere = !self.choice.given() || !reader.tensors().uses.all_on_own_stream();
    if (!over)
      reader.tensors().uses.tell_allocator(*self.module, *used, elsewhere && !in_job, in_job);
    PyTuple_SetItem(result.get(), 1, to_python(over).release());
    return result;
  } catch (...) {
    // A call that raises must not leave a transfer using the caller's pageable memory.
    if (used) completion_queue.cancel(to_size(key, "key"));
    if (self.offset == end) self.offset -= taken;
    throw;
  }
}

ref start_method(cursor_object& self, PyObject* queue_argument, PyObject* key, PyObject* pieces,
                 PyObject* exact) {
  auto* const completion_queue = as_if<completion_queue_object>(*self.module, queue_argument);
  if (!completion_queue) refuse_type("completion_queue", "a CompletionQueue", queue_argument);
  const char* const name = self.writing ? "write" : "read";
  // A nested entry(), so that errors carry the name of the user's call.
  return steal(entry(*self.module, name, [&] {
    return start(self, *completion_queue, key, pieces, is_true(exact), name);
  }));
}

std::size_t seek(cursor_object& self, PyObject* offset) {
  return self.offset =
             check_position(to_ssize(offset, "the position", failure::value), self.size());
}

}  // namespace

void add_cursor_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"Cursor.start($self, /, completion_queue, key, pieces, exact)", start_method,
          "Starts a transfer. Returns the bytes taken, and whether it is over already.">(),
      def<"seek($self, /, offset)", seek, "Moves to an absolute position.">(),
      {}};
  static PyGetSetDef properties[] = {
      property<cursor_object>(
          "offset", [](auto& self) { return self.offset; }, "The position."),
      property<cursor_object>(
          "size", [](auto& self) { return self.size(); }, "The memory's size."),
      {}};
  add_type<cursor_object>(module, "devbuf._native.Cursor",
                          {"Cursor(obj, stream, writing)\n--\n\nA position in contiguous memory.",
                           construct<"aio(obj, stream, writing)", new_cursor>},
                          {slot(Py_tp_methods, methods), slot(Py_tp_getset, properties)});
}

}  // namespace devbuf::python
