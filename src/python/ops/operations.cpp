#include "python/ops/operations.hpp"

#include "core/plan/checks.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/operand.hpp"

namespace devbuf::python {
namespace {

// Reading one argument can run code that closes another.
[[gnu::always_inline]] inline void check_still_open(state& module, PyObject* object) {
  if (const guarded buffer(as_if<buffer_object>(module, object)); buffer) buffer->check_open();
}

}  // namespace

void fill(state& module, PyObject* dst, PyObject* value, PyObject* stream_argument) {
  const observed_call observed("fill");
  const stream_choice choice = read_stream(module, stream_argument);
  operand_reader reader(module, choice);
  operand target = reader.read(role::destination, dst);
  const view& to = *target.array;
  check_destination(to);
  pattern bytes;
  read_fill_value(module, value, to, bytes);
  check_still_open(module, dst);
  reader.check_tensors();
  if (try_fill_inline(to, bytes, choice)) return reader.raise_versions();
  reader.run([&](cancel_token& stop) { perform_fill(target, bytes, choice, stop); });
}

void copy(state& module, PyObject* dst, PyObject* src, PyObject* cast_argument,
          PyObject* stream_argument) {
  const observed_call observed("copy");
  const bool casting = cast_argument != Py_None && is_true(cast_argument);
  const stream_choice choice = read_stream(module, stream_argument);
  operand_reader reader(module, choice);
  operand source = reader.read(role::source, src);
  operand target = reader.read(role::destination, dst);
  const view& from = *source.array;
  const view& to = *target.array;
  check_still_open(module, src);
  reader.check_tensors();
  check_destination(to);
  if (!casting) [[likely]] {
    check_pair(to, from);
  } else if (const conversion cast = check_cast_pair(to, from)) {
    return reader.run(
        [&](cancel_token& stop) { perform_cast(target, source, cast, choice, stop); });
  }
  if (try_copy_inline(to, from, choice)) return reader.raise_versions();
  reader.run([&](cancel_token& stop) { perform_copy(target, source, choice, stop); });
}

void add_operations(PyObject* module) {
  static PyMethodDef functions[] = {
      def<"fill($module, /, dst, value, *, stream=None)", fill,
          "Repeats value over dst.\n\n"
          "A buffer (bytes, a NumPy scalar) of 1 to 256 bytes is repeated bit for bit. A plain\n"
          "number is stored as one item of dst's dtype. Without a stream it is finished on "
          "return.">(),
      def<"copy($module, /, dst, src, *, cast=False, stream=None)", copy,
          "Copies src's bytes, in C order, into dst, which has as many.\n\n"
          "With cast=True each element is converted to dst's type, and the two have as many\n"
          "elements. Overlap acts as if src were read first. Without a stream it is finished on\n"
          "return; with one, only pageable memory is done with.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python
