#include "python/ops/checkpoints.hpp"

#include <chrono>
#include <vector>

#include "core/array/shared_bytes.hpp"
#include "core/ops/batches.hpp"
#include "python/ops/item_list.hpp"

namespace devbuf::python {
namespace {

// Calls `progress(bytes)` now and then while a file is read or written. It lives on the stack of
// the calling thread, which alone uses it.
class progress_token final : public cancel_token {
 public:
  progress_token(released_gil& released, PyObject* progress) noexcept
      : released_(released), progress_(progress) {}

  void poll() override { released_.poll(); }

  void advance(std::size_t bytes) override {
    constexpr std::chrono::milliseconds interval(50);
    done_ += bytes;
    const auto now = std::chrono::steady_clock::now();
    if (progress_ == Py_None || now < next_report_) return;
    released_.with_gil([&] { call(progress_, to_python(done_).get()); });
    next_report_ = std::chrono::steady_clock::now() + interval;
  }

 private:
  released_gil& released_;
  PyObject* progress_;
  std::size_t done_ = 0;
  std::chrono::steady_clock::time_point next_report_;
};

void copy_reporting(state& module, PyObject* dst_objects, PyObject* src_objects, PyObject* cast,
                    PyObject* progress) {
  const observed_call observed("copy_batch");
  const stream_choice no_stream;
  const item_list dsts(module, dst_objects, "dsts");
  const item_list srcs(module, src_objects, "srcs");
  request work("copy_batch", request::form::pairs);
  const bool casting = is_true(cast);
  operand_reader reader(module, no_stream);
  // Unlike copy_batch, it takes raw bytes as uint8, so that they may stand beside a conversion.
  add_pairs(work, reader, dsts, srcs, [&](const view& dst, const view& src) {
    const bool converts = casting && dst.type != src.type;
    if (!converts) check_pair(dst, src);
    if (casting) work.casts.push_back(converts ? check_cast_pair(dst, src) : conversion{});
  });
  reader.run([&](released_gil& released) {
    progress_token token(released, progress);
    perform(work, no_stream, token);
  });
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

}  // namespace

void add_checkpoint_helpers(PyObject* module) {
  // Errors begin with the function's own name, so that is the public one that it stands in for.
  static PyMethodDef reporting =
      def<"copy_batch($module, /, dsts, srcs, cast, progress)", copy_reporting,
          "copy_batch(), which calls progress with the bytes of files that it has moved so far.">();
  check(PyObject_SetAttrString(module, "_copy_reporting",
                               steal(PyCFunction_New(&reporting, module)).get()));
  static PyMethodDef functions[] = {
      def<"_shared_bytes($module, /, arrays, n)", shared_bytes,
          "A list of (first, second, same_view), as find_shared_bytes(arrays, n) gives it.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python
