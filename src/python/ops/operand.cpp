#include "python/ops/operand.hpp"

#include "core/base/pages.hpp"

namespace devbuf::python {

bool is_operand(state& module, PyObject* object) {
  if (as_memory(module, object) || PyCapsule_CheckExact(object) ||
      caches_of(module).types.hints_for(module, object).any()) {
    return true;
  }
  return std::ranges::any_of(
      std::array{word::dunder_cuda_array_interface, word::dunder_dlpack,
                 word::dunder_array_interface},
      [&](word name) { return static_cast<bool>(optional_attribute(object, module[name])); });
}

void operand_reader::add_tensor(role side, held_export& tensor, const view& array, bool held) {
  call_tensors& all = tensors();
  all.add(side, tensor, array);
  if (!held) return;
  if (!borrowing_ && !tensor.watch.start) refuse_unknown_layout();
  if (on_gpu(array.kind))
    all.uses.add(tensor, array.ordinal, {&choice_, &foreign().cached_stream}, !borrowing_);
}

std::optional<stream_handle> operand_reader::begin_use(role side, memory_object& ours) {
  const consumer user{&choice_, &foreign().cached_stream};
  ours.locate_gpu();
  ran_python_ = ran_foreign_code_ = true;
  const auto producer = ours.ask_producer(user);
  ours.checked_owner();
  if (ours.resizable) add_tensor(side, *tensor_of(ours), ours.array, !ours.unheld);
  return producer;
}

operand operand_reader::read_foreign(role side, PyObject* object) {
  if (can_borrow(object)) return {&borrow_bytes(side, object)};
  if (const auto ours = as_memory(module_, object)) {
    const auto producer = begin_use(side, *ours);
    return {&ours->array, intrusive_ptr<memory_owner>::retain(ours->owner_for_work()), producer};
  }
  ran_python_ = true;
  const consumer user{&choice_, &foreign().cached_stream};
  view& array = described(side);
  array.reset();
  imported got{array, user};
  import_foreign(module_, object, got);
  ran_foreign_code_ = ran_foreign_code_ || got.ran_its_code;
  if (got.owner->is_watched_tensor()) add_tensor(side, *got.owner, array, true);
  return {&array, std::move(got.owner), got.producer};
}

const view& operand_reader::add_foreign(request& work, role side, PyObject* object) {
  operand found = read_foreign(side, object);
  // Moving a new hold into the request saves two atomic operations. A Buffer's or an Array's owner
  // is added as usual, so that neighbouring pieces can share one hold.
  const bool alone = found.array == &described(side) && found.owner && found.array->nbytes != 0;
  intrusive_ptr<memory_owner> moved =
      alone ? std::move(found.owner) : intrusive_ptr<memory_owner>();
  found.add_to(work, side);
  if (alone) work.regions(side).back().owner = std::move(moved);
  return *found.array;
}

void read_into(memory_object& source, operand dst) {
  const observed_call observed("copy");
  const stream_choice no_stream;
  operand_reader reader(*source.module, no_stream);
  operand src = reader.read(role::source, source.object());
  reader.run([&](cancel_token& stop) { perform_copy(dst, src, no_stream, stop); });
}

ref bytes_of(memory_object& source) {
  source.check_open();
  const std::size_t size = source.array.nbytes;
  ref result = steal(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  view bytes;
  bytes.set_bytes(address_of(PyBytes_AsString(result.get())), size);
  bytes.kind = memory_kind::pageable;
  if (size >= tuning.huge_bytes_min) pages.prefer_huge(bytes.span());
  read_into(source, {&bytes, held_export::make(result.get())});
  return result;
}

}  // namespace devbuf::python
