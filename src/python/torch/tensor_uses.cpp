#include "python/torch/tensor_uses.hpp"

#include "python/binding/gil.hpp"
#include "python/protocols/dlpack_import.hpp"

namespace devbuf::python {
namespace {

bool is_own_stream(const held_export& tensor, int ordinal, consumer user) {
  const stream_choice& choice = *user.on;
  const stream_handle theirs = current_stream_of(tensor.exchange, ordinal, user);
  const stream_handle ours =
      choice.handle || !choice.known ? choice.handle.value_or(0) : choice.known->backend().handle();
  if (std::max(ours, legacy_handle) != std::max(theirs, legacy_handle)) return false;
  if (!is_default(ours) || choice.ordinal == ordinal) return true;
  // A default stream's handle with no device refers to the GPU of the call's first operand.
  gpu_platform* const gpus = back_ends.gpus_if_started();
  return gpus && gpus->count() == 1;
}

ref torch_stream_for(state& module, stream_handle handle, int ordinal) {
  const ref& known = module.torch_streams;
  const ref key = to_python(handle);
  if (ref found = dict_item(known.get(), key.get())) return found;
  const ref cuda = steal_from([] { return PyImport_ImportModule("torch.cuda"); });
  ref made = call_method(cuda.get(), "ExternalStream", key.get(), to_python(ordinal).get());
  check(PyDict_SetItem(known.get(), key.get(), made.get()));
  return made;
}

// record_stream() is a method of tensors. The one that we hold will not do if it has been given
// another storage since, or if it is of a subclass that may intercept the call.
PyObject* tensor_over_storage(state& module, held_export& held) {
  PyObject* const tensor = held.object.get();
  const object_guard guard(tensor);
  if (held.stand_in) return held.stand_in.get();
  if (!held.custom_tensor &&
      call_method(tensor, module[word::untyped_storage]).get() == held.extra.get()) {
    return tensor;
  }
  const ref torch = steal_from([] { return PyImport_ImportModule("torch"); });
  const ref keywords = steal(PyDict_New());
  set_item(keywords, "dtype", attribute(torch.get(), "uint8"));
  set_item(keywords, "device", attribute(held.extra.get(), module[word::device]));
  const ref make = attribute(torch.get(), "empty");
  const ref arguments = tuple_of(0);
  const ref empty =
      steal_from([&] { return PyObject_Call(make.get(), arguments.get(), keywords.get()); });
  ref made = call_method(empty.get(), "set_", held.extra.get());
  if (!held.stand_in) held.stand_in = std::move(made);
  return held.stand_in.get();
}

}  // namespace

void tensor_uses::consider(held_export& tensor, int ordinal, consumer user,
                           bool even_on_own_stream) {
  const bool own = is_own_stream(tensor, ordinal, user);
  if (own && !even_on_own_stream) {
    own_stream_gpu_ = ordinal;
    return;
  }
  elsewhere_ = elsewhere_ || !own;
  if (empty()) ordinal_ = ordinal;
  // A batch's two lists alternate, and each is often made of views of one storage.
  for (std::size_t back = 1; back <= std::min<std::size_t>(tensors_.size(), 2); ++back) {
    if (tensors_[tensors_.size() - back]->extra.get() == tensor.extra.get()) return;
  }
  tensors_.push_back(intrusive_ptr<held_export>::retain(&tensor));
}

void tensor_uses::tell(state& module, std::span<const stream_handle> handles, int ordinal) {
  for (const stream_handle handle : handles) {
    const ref named = torch_stream_for(module, handle, ordinal);
    for (const intrusive_ptr<held_export>& each : tensors_) {
      // A storage that cannot be resized lives as long as our hold. Its memory may be foreign, as
      // with from_dlpack, and PyTorch's cudaMallocAsync allocator would then raise.
      if (call_method(each->extra.get(), module[word::resizable]).get() != Py_True) continue;
      call_method(tensor_over_storage(module, *each), module[word::record_stream], named.get());
    }
  }
}

void tensor_uses::tell_allocator(state& module, stream& on, bool queued, bool in_jobs) {
  if (empty()) return;
  tell(module, without_gil([&](cancel_token&) { return on.streams_to_record(queued, in_jobs); }),
       on.home.ordinal);
}

void tensor_uses::tell_after_call(state& module, const stream_choice& choice) {
  int ordinal = cpu_ordinal;
  const auto handles = without_gil([&](cancel_token&) {
    const intrusive_ptr<stream> on = choice.resolve_all(never_cancel, ordinal_);
    ordinal = on->home.ordinal;
    // Some calls, such as a download to pageable memory, leave no work queued.
    const bool over = choice.known && on->idle();
    return on->streams_to_record(!over, on->has_jobs());
  });
  tell(module, handles, ordinal);
}

void tensor_uses::tell_during_call(state& module, const stream_choice& choice) {
  int ordinal = cpu_ordinal;
  const auto handles = without_gil([&](cancel_token&) {
    const intrusive_ptr<stream> on = choice.resolve(ordinal_);
    ordinal = on->home.ordinal;
    return on->streams_to_record(true, false);
  });
  // Once is enough: the streams do not change, and the call ends as soon as a block is freed.
  if (!std::exchange(recorded_during_call_, true)) tell(module, handles, ordinal);
}

void tensor_uses::tell_after_failure(state& module, const stream_choice& choice) noexcept {
  saved_exception current = saved_exception::fetch();
  try {
    tell_after_call(module, choice);
  } catch (const python_error&) {
    PyErr_Clear();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first error is raised
  }
  current.restore();
}

}  // namespace devbuf::python
