#include "python/ops/batches.hpp"

#include "core/ops/batches.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/indices.hpp"
#include "python/ops/item_list.hpp"

namespace devbuf::python {
namespace {

using joined_bytes = small_vector<std::byte, 1024>;

// Adds a gather's `bytes` pieces, of `total` bytes, as one source: their copy in `joined`.
series add_joined(request& work, operand_reader& reader, const item_list& pieces, PyObject* dst,
                  std::size_t total, joined_bytes& joined) {
  const view& whole = reader.add(work, role::destination, dst);
  pieces.check_unchanged(reader);
  if (total > whole.nbytes) {
    // The call will be refused, and its error must name the first piece that does not fit.
    return {whole, add_all(work, reader, role::source, pieces)};
  }
  joined.reserve(total);
  pieces.join_into(joined.data());
  view source{.kind = memory_kind::pageable, .immutable = true};
  source.set_bytes(address_of(joined.data()), total);
  work.add(role::source, source, nullptr);
  work.warm = true;
  return {whole, total};
}

template <request::form Form>
std::size_t move_series(state& module, PyObject* whole, PyObject* piece_objects, bool casting,
                        PyObject* stream_argument) {
  constexpr bool gathering = Form == request::form::gather;
  const observed_call observed(gathering ? "gather" : "scatter");
  const stream_choice choice = read_stream(module, stream_argument);
  const item_list pieces(module, piece_objects, gathering ? "srcs" : "dsts");
  request work(gathering ? "gather" : "scatter", Form);
  operand_reader reader(module, choice);
  joined_bytes joined;
  const std::size_t joinable = gathering && !casting ? pieces.size_if_joined() : 0;
  const series given = casting         ? add_cast_series(work, reader, pieces, whole)
                       : joinable != 0 ? add_joined(work, reader, pieces, whole, joinable, joined)
                                       : add_series(work, reader, pieces, whole);
  fit_series(work, given.whole, given.total);
  reader.perform_request(work);
  return given.total;
}

std::size_t gather(state& module, PyObject* dst, PyObject* srcs, PyObject* cast,
                   PyObject* stream_argument) {
  return move_series<request::form::gather>(module, dst, srcs, cast != Py_None && is_true(cast),
                                            stream_argument);
}

std::size_t scatter(state& module, PyObject* dsts, PyObject* src, PyObject* stream_argument) {
  return move_series<request::form::scatter>(module, src, dsts, false, stream_argument);
}

void copy_batch(state& module, PyObject* dst_objects, PyObject* src_objects, PyObject* cast,
                PyObject* stream_argument) {
  const observed_call observed("copy_batch");
  const bool casting = cast != Py_None && is_true(cast);
  const stream_choice choice = read_stream(module, stream_argument);
  const item_list dsts(module, dst_objects, "dsts");
  const item_list srcs(module, src_objects, "srcs");
  request work("copy_batch", request::form::pairs);
  operand_reader reader(module, choice);
  casting ? add_cast_batch(work, reader, dsts, srcs) : add_batch(work, reader, dsts, srcs);
  reader.perform_request(work);
}

void copy_blocks(state& module, PyObject* dst_objects, PyObject* dst_index, PyObject* src_objects,
                 PyObject* src_index, PyObject* stream_argument) {
  const observed_call observed("copy_blocks");
  const stream_choice choice = read_stream(module, stream_argument);
  request work("copy_blocks", request::form::blocks);
  read_indices(module, dst_index, "dst_index", work.dst_index);
  read_indices(module, src_index, "src_index", work.src_index);
  const block_checker checker(work);
  const item_list dsts(module, dst_objects, "dst");
  const item_list srcs(module, src_objects, "src");
  operand_reader reader(module, choice);
  add_layers(work, reader, dsts, srcs, checker);
  reader.perform_request(work);
}

}  // namespace

void add_batches(PyObject* module) {
  static PyMethodDef functions[] = {
      def<"gather($module, /, dst, srcs, *, cast=False, stream=None)", gather,
          "Writes the pieces one after another at the start of the contiguous dst.\n\n"
          "With cast=True they are converted to dst's type. Returns the number of bytes "
          "written.">(),
      def<"scatter($module, /, dsts, src, *, stream=None)", scatter,
          "Fills the pieces one after another from the start of the contiguous src.\n\n"
          "Returns the number of bytes moved.">(),
      def<"copy_batch($module, /, dsts, srcs, *, cast=False, stream=None)", copy_batch,
          "copy() for each pair, in no particular order. The destinations come first.">(),
      def<"copy_blocks($module, /, dst, dst_index, src, src_index, *, stream=None)", copy_blocks,
          "dst[dst_index] = src[src_index], where a block is one step along axis 0.\n\n"
          "dst and src are operands, or equally long lists of them, one for each layer.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python
