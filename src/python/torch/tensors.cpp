#include "python/torch/tensors.hpp"

#include "core/plan/checks.hpp"
#include "python/binding/arguments.hpp"
#include "python/protocols/dlpack_import.hpp"

namespace devbuf::python {
namespace {

// While the result lives, a tensor subclass's __torch_function__ is not called on this thread.
torch_scope as_plain_tensor(const type_hints& hints) {
  return torch_scope(hints.custom_tensor ? "DisableTorchFunctionSubclass" : nullptr);
}

// The C function behind a method, if it is a built-in one without arguments. Otherwise null.
PyCFunction c_function_of(PyObject* object, PyObject* name) {
  const ref method = attribute(object, name);
  const bool plain = PyCFunction_Check(method.get()) &&
                     PyCFunction_GetFlags(method.get()) == METH_NOARGS &&
                     PyCFunction_GetSelf(method.get()) == object;
  return plain ? PyCFunction_GetFunction(method.get()) : nullptr;
}

bool is_custom_tensor(const ref& type, const dlpack::exchange_api* exchange, state& module) {
  const ref base = loaded_class("torch", "Tensor");
  if (!base || base.get() == type.get()) return false;
  const ref hook = optional_attribute(type.get(), "__torch_function__");
  const bool hooked =
      hook && hook.get() != loaded_class("torch._C", "_disabled_torch_function_impl").get();
  return hooked || exchange != find_exchange_api(optional_attribute(
                                   base.get(), module[word::dunder_dlpack_c_exchange_api]));
}

ref call_quickly(state& module, PyObject* tensor, word name, PyCFunction direct) {
  return steal_from([&] {
    return direct ? direct(tensor, nullptr)
                  : PyObject_CallMethodObjArgs(tensor, module[name], nullptr);
  });
}

// Returns false, with nothing watched, unless the bytes lie within the storage.
bool watch_storage(state& module, storage_layout& layout, PyObject* tensor, const type_hints& hints,
                   extent bytes, held_export& held) {
  // Hold the storage as well as the tensor. Models are offloaded by `tensor.data = other`, which
  // would otherwise free the bytes.
  held.extra = call_quickly(module, tensor, word::untyped_storage, hints.untyped_storage);
  if (bytes.size() == 0) return true;
  const extent storage = layout.read(held.extra.get(), held.watch);
  if (storage.low == 0 || !storage.contains(bytes)) return false;
  held.watch.needed = {storage.low, bytes.high};
  held.exchange = hints.exchange;
  held.layout = hints.layout;
  held.custom_tensor = hints.custom_tensor;
  return true;
}

// Throws a ValueError with the remedy, if the tensor is of a kind that has no plain bytes.
[[gnu::noinline]] void explain_tensor(state& module, PyObject* tensor) {
  const auto says = [&](const char* name) {
    const ref flag = optional_attribute(tensor, name);
    return flag && flag.get() == Py_True;
  };
  const auto refuse = [](const auto&... parts) { fail(failure::value, "the tensor ", parts...); };
  if (optional_attribute(tensor, "to_local")) {
    refuse("is a DTensor, which has no bytes of its own; pass its to_local()");
  }
  if (says("is_meta")) {
    refuse(
        "is on the meta device, so it has no bytes; make a real one, as with torch.empty_like(t, "
        "device=...)");
  }
  if (says("is_quantized")) refuse("is quantized; pass its int_repr() or its dequantize()");
  if (says("is_nested")) refuse("is nested; pass the tensors of its unbind()");
  if (const ref layout = optional_attribute(tensor, "layout");
      layout && str_of(layout.get()) != "torch.strided") {
    refuse("has layout ", str_of(layout.get()), "; pass its to_dense(), or its values and indices");
  }
  ref storage;
  try {
    storage = call_method(tensor, module[word::untyped_storage]);
  } catch (const python_error&) {
    ignore_refusal();
  }
  if (storage && ask_storage(storage.get()).low != 0) return;
  if (storage && to_size(call_method(storage.get(), "nbytes").get(), "a storage's size") == 0) {
    refuse(
        "has no bytes: its storage has been freed, as by resize_(0); resize the storage back "
        "first");
  }
  refuse("(a ", type_name(tensor),
         ") has no bytes of its own, as it is a fake or a wrapper; pass the real tensor inside it");
}

// Describes a tensor from its attributes, for a PyTorch without DLPack's exchange table. Its other
// protocols refuse some element types, and mishandle a GPU that is not the current one.
[[gnu::noinline]] void import_by_attributes(state& module, PyObject* tensor, imported& out) {
  view& array = out.array;
  const ref device = attribute(tensor, module[word::device]);
  if (const std::string place = str_of(attribute(device.get(), module[word::type]).get());
      place == "cuda") {
    const ref index = attribute(device.get(), "index");
    array.kind = memory_kind::device;
    array.ordinal = static_cast<std::int16_t>(to_size(index.get(), "the tensor's device"));
  } else if (place != "cpu") {
    fail(failure::buffer, "the tensor is on '", place, "', which is neither CPU nor CUDA memory");
  }
  const std::string name = str_of(attribute(tensor, module[word::dtype]).get());
  const named_dtype* const known = find_named(std::string_view(name).substr(name.find('.') + 1));
  if (!known) fail(failure::buffer, "devbuf does not know ", name, "; view the tensor as uint8");
  array.type = known->type;
  array.data = to_address(call_method(tensor, "data_ptr").get(), "the tensor's address");
  read_dimensions(attribute(tensor, module[word::shape]).get(), "shape", array.shape);
  read_dimensions(call_method(tensor, "stride").get(), "strides", array.strides);
  // Only the stride of an axis that is never stepped along can be large enough to wrap round.
  for (std::ptrdiff_t& stride : array.strides)
    stride = static_cast<std::ptrdiff_t>(static_cast<std::size_t>(stride) * array.type.itemsize);
  array.measure();
  out.owner = held_export::make(tensor);
  if (array.kind != memory_kind::device) return;
  out.query = {.by = producer_query::way::current_stream};
  if (out.user.on) out.producer = current_stream_of(nullptr, array.ordinal, out.user);
}

// PyTorch declines a tensor that has no plain bytes, but does not say what to do about it.
void describe_tensor(state& module, PyObject* tensor, const type_hints& hints, imported& out) {
  try {
    if (hints.exchange) return import_by_exchange_api(tensor, hints, out);
    import_by_attributes(module, tensor, out);
  } catch (const python_error&) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) throw;
    saved_exception refusal = saved_exception::fetch();
    explain_tensor(module, tensor);
    refusal.restore();
    throw;
  } catch (const error&) {
    explain_tensor(module, tensor);
    throw;
  }
}

}  // namespace

void inspect_tensor_type(state& module, PyObject* tensor, type_hints& hints) {
  const ref type = ref::borrow(reinterpret_cast<PyObject*>(Py_TYPE(tensor)));
  hints.custom_tensor = is_custom_tensor(type, hints.exchange, module);
  hints.layout = probe_tensor(tensor);
  hints.is_neg = c_function_of(tensor, module[word::is_neg]);
  hints.untyped_storage = c_function_of(tensor, module[word::untyped_storage]);
}

// Batches are mostly made of tensors. Inlining all that this calls saves 7% of a batch's time; the
// rare parts are marked to stay out of line.
[[gnu::flatten]] void import_tensor(state& module, storage_layout& layout, PyObject* tensor,
                                    const type_hints& hints, imported& out) {
  out.ran_its_code = hints.custom_tensor || !hints.exchange;
  const torch_scope plain = as_plain_tensor(hints);
  describe_tensor(module, tensor, hints, out);
  if (!out.owner->object) out.owner->object = ref::borrow(tensor);
  if (!watch_storage(module, layout, tensor, hints, out.array.span(), *out.owner)) {
    explain_tensor(module, tensor);
    fail(failure::value,
         "the tensor's elements do not lie within its storage, which has been shrunk; resize the "
         "storage back first");
  }
  // PyTorch exports a lazily conjugated or negated view as if it were the plain tensor.
  const auto flagged = [&](word name, PyCFunction direct) {
    return call_quickly(module, tensor, name, direct).get() == Py_True;
  };
  if (out.array.type.kind == element::complex && flagged(word::is_conj, nullptr)) {
    fail(failure::buffer,
         "the tensor is lazily conjugated, so its bytes are not its values; call resolve_conj()");
  }
  // is_neg() releases the GIL, and so would take a quarter of the time of reading a tensor.
  if (hints.is_neg && hints.layout.negation_word != 0 ? is_negated(hints.layout, tensor)
                                                      : flagged(word::is_neg, hints.is_neg)) {
    fail(failure::buffer,
         "the tensor is lazily negated, so its bytes are not its values; call resolve_neg()");
  }
  out.array.rounds = rounding::torch;
}

void adopt_owner(state& module, storage_layout& layout, const type_hints& hints, extent bytes,
                 held_export& held) {
  const torch_scope plain = as_plain_tensor(hints);
  try {
    watch_storage(module, layout, held.object.get(), hints, bytes, held);
  } catch (const python_error&) {
    ignore_refusal();  // a tensor with no storage is an owner like any other
  }
}

void check_tensor(const held_export& held) {
  const storage_watch& watch = held.watch;
  if (!watch.holds(watch.start ? watch.storage_now() : ask_storage(held.extra.get())))
    refuse_moved();
}

void refuse_unknown_layout() {
  fail(failure::value,
       "devbuf cannot watch a tensor from this release of PyTorch without the GIL; update devbuf, "
       "or pass Array(tensor, hold=False) and do not free or resize the tensor meanwhile");
}

}  // namespace devbuf::python
