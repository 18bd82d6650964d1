// gather, scatter, copy_batch, copy_blocks, the checksums and _shared_bytes.
#include "core/ops/batches.hpp"

#include <chrono>
#include <vector>

#include "core/array/shared_bytes.hpp"
#include "core/ops/checksums.hpp"
#include "python/objects/streams.hpp"
#include "python/ops/item_list.hpp"
#include "python/ops/operand.hpp"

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

// Calls `progress(done, total)` now and then while a file is read or written. It lives on the stack
// of the calling thread, which alone uses it.
class progress_reporter final : public cancel_token {
 public:
  progress_reporter(released_gil& released, PyObject* progress, std::size_t total) noexcept
      : released_(released), progress_(progress), total_(total) {}

  void poll() override { released_.poll(); }

  void report_progress(std::size_t bytes) override {
    constexpr std::chrono::milliseconds interval(50);
    done_ += bytes;
    // Only the call after the last byte has landed may say that all is done.
    if (done_ >= total_ || std::chrono::steady_clock::now() < next_report_) return;
    released_.with_gil([&] { call(progress_, to_python(done_).get(), to_python(total_).get()); });
    next_report_ = std::chrono::steady_clock::now() + interval;
  }

 private:
  released_gil& released_;
  PyObject* progress_;
  std::size_t total_;
  std::size_t done_ = 0;
  std::chrono::steady_clock::time_point next_report_;
};

[[gnu::noinline]] void perform_with_progress(request& work, operand_reader& reader,
                                             PyObject* progress) {
  std::size_t total = 0;
  for (const region& source : work.srcs) total += work.size_of(source);
  reader.run([&](released_gil& released) {
    progress_reporter reporter(released, progress, total);
    perform(work, {}, reporter);
  });
  call(progress, to_python(total).get(), to_python(total).get());
}

void copy_batch(state& module, PyObject* dst_objects, PyObject* src_objects, PyObject* cast,
                PyObject* stream_argument, PyObject* progress) {
  const observed_call observed("copy_batch");
  const bool casting = cast != Py_None && is_true(cast);
  const stream_choice choice = read_stream(module, stream_argument);
  if (progress != Py_None) {
    if (PyCallable_Check(progress) == 0) refuse_type("progress", "callable", progress);
    if (choice.given())
      fail(failure::value, "progress needs a call that waits for its work; leave out stream");
  }
  const item_list dsts(module, dst_objects, "dsts");
  const item_list srcs(module, src_objects, "srcs");
  request work("copy_batch", request::form::pairs);
  operand_reader reader(module, choice);
  add_batch(work, reader, dsts, srcs, casting);
  if (progress != Py_None) return perform_with_progress(work, reader, progress);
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

ref shared_bytes(state& module, PyObject* objects, PyObject* count) {
  std::vector<ref> held;
  std::vector<const view*> arrays;
  for_each_item(objects, [&](ref item) {
    const guarded array(as_if<array_object>(module, item.get()));
    if (!array) refuse_type("an item", "an Array", item.get());
    array->locate_gpu();  // after which no thread changes the view
    arrays.push_back(&array->array);
    held.push_back(std::move(item));
  });
  ref pairs = steal(PyList_New(0));
  for (const sharing_pair& each : find_shared_bytes(arrays, to_size(count, "n")))
    check(PyList_Append(pairs.get(), tuple_of(each.first, each.second, each.same_view).get()));
  return pairs;
}

std::size_t crc32(state& module, PyObject* src, PyObject* stream_argument) {
  const observed_call observed("crc32");
  const stream_choice choice = read_stream(module, stream_argument);
  request work("crc32", request::form::checksums);
  operand_reader reader(module, choice);
  reader.add(work, role::source, src);
  reader.check_unchanged(work);
  std::uint32_t crc = 0;
  reader.run([&](cancel_token& stop) { perform_checksums(work, {&crc, 1}, choice, stop); });
  return crc;
}

ref crc32_batch(state& module, PyObject* src_objects, PyObject* stream_argument) {
  const observed_call observed("crc32_batch");
  const stream_choice choice = read_stream(module, stream_argument);
  const item_list srcs(module, src_objects, "srcs");
  request work("crc32_batch", request::form::checksums);
  operand_reader reader(module, choice);
  add_sources(work, reader, srcs);
  std::vector<std::uint32_t> crcs(srcs.size());
  reader.run([&](cancel_token& stop) { perform_checksums(work, crcs, choice, stop); });
  ref list = steal(PyList_New(std::ssize(crcs)));
  for (Py_ssize_t i = 0; const std::uint32_t each : crcs) {
    check(PyList_SetItem(list.get(), i++, steal(PyLong_FromUnsignedLong(each)).release()));
  }
  return list;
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
      def<"copy_batch($module, /, dsts, srcs, *, cast=False, stream=None, progress=None)",
          copy_batch,
          "copy() for each pair, in no particular order. The destinations come first.\n\n"
          "progress(done, total) is called with counts of bytes while files are read or written,\n"
          "and once at the end. It cannot be combined with a stream.">(),
      def<"copy_blocks($module, /, dst, dst_index, src, src_index, *, stream=None)", copy_blocks,
          "dst[dst_index] = src[src_index], where a block is one step along axis 0.\n\n"
          "dst and src are operands, or equally long lists of them, one for each layer.">(),
      def<"_shared_bytes($module, /, arrays, n)", shared_bytes,
          "A list of (first, second, same_view), as find_shared_bytes(arrays, n) gives it.">(),
      def<"crc32($module, /, src, *, stream=None)", crc32,
          "zlib's CRC-32 of src's bytes in C order, computed where they lie.\n\n"
          "It waits for the result, also with a stream.">(),
      def<"crc32_batch($module, /, srcs, *, stream=None)", crc32_batch,
          "A list with crc32() of each piece, in as few launches as possible.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python
