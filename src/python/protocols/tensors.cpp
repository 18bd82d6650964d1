#include "python/protocols/tensors.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "core/plan/checks.hpp"
#include "python/binding/arguments.hpp"

namespace devbuf::python {
namespace {

// Clears the exception that is set, unless it is one that must reach the user, such as Ctrl-C.
void ignore_refusal() {
  if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError))
    throw python_error{};
  PyErr_Clear();
}

// Empty for the storage of a wrapper subclass, which raises when it is asked for its address.
[[gnu::noinline]] extent ask_storage(PyObject* storage) {
  try {
    const address start = to_address(call_method(storage, "data_ptr").get(), "a storage's address");
    return {start, start + to_size(call_method(storage, "nbytes").get(), "a storage's size")};
  } catch (const python_error&) {
    ignore_refusal();
    return {};
  }
}

const std::uintptr_t* words_at(address at) noexcept {
  return reinterpret_cast<const std::uintptr_t*>(at);
}

// Of a storage or a tensor.
address implementation_of(PyObject* object) {
  return to_address(attribute(object, "_cdata").get(), "_cdata");
}

std::optional<std::size_t> find_word(std::span<const std::uintptr_t> words, std::uintptr_t value) {
  const auto found = std::ranges::find(words, value);
  return found == words.end() ? std::nullopt : std::optional<std::size_t>(found - words.begin());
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
  return true;
}

}  // namespace

// Makes a storage of our own, looks for its address and size among its fields, and then checks that
// those fields follow it through a resize and a free.
[[gnu::noinline]] void storage_layout::learn(PyObject* storage) {
  constexpr std::size_t first_size = 12345;
  constexpr std::size_t native_words = 10;  // every release's object is at least this long
  const ref type = ref::borrow(reinterpret_cast<PyObject*>(Py_TYPE(storage)));
  std::optional<std::size_t> pointer;
  std::optional<std::size_t> start;
  std::optional<std::size_t> size;
  try {
    const ref keywords = steal(PyDict_New());
    set_item(keywords, "device", "cpu");
    const ref arguments = tuple_of(first_size);
    const ref probe =
        steal_from([&] { return PyObject_Call(type.get(), arguments.get(), keywords.get()); });
    const std::span fields(words_at(implementation_of(probe.get())), native_words);
    const std::size_t python_size = to_size(attribute(type.get(), "__basicsize__").get(), "a size");
    pointer = find_word({words_at(address_of(probe.get())), python_size / sizeof(std::uintptr_t)},
                        address_of(fields.data()));
    start = find_word(fields, ask_storage(probe.get()).low);
    size = find_word(fields, first_size);
    for (const std::size_t next : {2 * first_size, std::size_t{0}}) {
      call_method(probe.get(), "resize_", to_python(next).get());
      if (!start || !size || fields[*start] != ask_storage(probe.get()).low ||
          fields[*size] != next)
        start.reset();
    }
  } catch (const python_error&) {
    ignore_refusal();
    start.reset();
  }
  // Only now, since the calls above may have let another thread in.
  pointer_word_ = pointer;
  start_word_ = start;
  size_word_ = size.value_or(0);
  type_ = type;
}

extent storage_layout::read(PyObject* storage, storage_watch& watch) {
  const auto known = [&] { return reinterpret_cast<PyObject*>(Py_TYPE(storage)) == type_.get(); };
  if (!known()) [[unlikely]]
    learn(storage);
  if (!known() || !start_word_) return ask_storage(storage);
  const std::size_t start = *start_word_;
  const std::size_t size = size_word_;
  const std::uintptr_t* const fields = words_at(
      pointer_word_ ? words_at(address_of(storage))[*pointer_word_] : implementation_of(storage));
  watch.start = fields + start;
  watch.size = fields + size;
  return watch.storage_now();
}

// Makes a tensor of our own, and looks for the one bit that follows its flag on and off. The search
// goes upwards and stops there, so that it stays inside the object.
[[gnu::noinline]] void negation_flag::learn() {
  constexpr std::size_t most_words = 32;
  tried_ = true;
  try {
    const ref torch = loaded_module("torch");
    if (!torch) return;
    const ref native = attribute(torch.get(), "_C");
    const ref type = attribute(torch.get(), "Tensor");
    const ref probe = call(type.get());
    const std::uintptr_t* const fields = words_at(implementation_of(probe.get()));
    const std::size_t size = to_size(attribute(type.get(), "__basicsize__").get(), "a size");
    const auto pointer = find_word(
        {words_at(address_of(probe.get())), size / sizeof(std::uintptr_t)}, address_of(fields));
    const auto word_with = [&](PyObject* flag, std::size_t i) {
      call_method(native.get(), "_set_neg", probe.get(), flag);
      return __atomic_load_n(fields + i, __ATOMIC_RELAXED);
    };
    for (std::size_t i = 0; pointer && i < most_words; ++i) {
      const std::uintptr_t off = word_with(Py_False, i);
      const std::uintptr_t bit = word_with(Py_True, i) ^ off;
      if (bit == 0) continue;
      if (!std::has_single_bit(bit) || (off & bit) != 0 || word_with(Py_False, i) != off) return;
      pointer_word_ = *pointer;
      word_ = i;
      bit_ = bit;
      return;
    }
  } catch (const python_error&) {
    ignore_refusal();
  }
}

std::optional<bool> negation_flag::read(PyObject* tensor) {
  if (!tried_) [[unlikely]]
    learn();
  if (bit_ == 0) return {};
  return (words_at(words_at(address_of(tensor))[pointer_word_])[word_] & bit_) != 0;
}

void plain_tensor_scope::enter() {
  const ref native = loaded_module("torch._C");
  const ref type =
      native ? optional_attribute(native.get(), "DisableTorchFunctionSubclass") : ref();
  if (!type) return;
  ref manager = call(type.get());
  call_method(manager.get(), "__enter__");
  manager_ = std::move(manager);
}

void plain_tensor_scope::leave() noexcept {
  saved_exception current = saved_exception::fetch();
  try {
    call_method(manager_.get(), "__exit__", Py_None, Py_None, Py_None);
  } catch (const python_error&) {
    PyErr_WriteUnraisable(manager_.get());
  }
  current.restore();
}

void adopt_tensor(state& module, storage_layout& layout, negation_flag& negation, PyObject* tensor,
                  const type_hints& hints, imported& out) {
  if (!out.keep->object) out.keep->object = ref::borrow(tensor);
  if (!watch_storage(module, layout, tensor, hints, out.array.span(), *out.keep)) {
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
  const auto negated =
      hints.is_neg && hints.is_plain_tensor() ? negation.read(tensor) : std::nullopt;
  if (negated ? *negated : flagged(word::is_neg, hints.is_neg)) {
    fail(failure::buffer,
         "the tensor is lazily negated, so its bytes are not its values; call resolve_neg()");
  }
  out.array.rounds = rounding::torch;
}

void adopt_owner(state& module, storage_layout& layout, const type_hints& hints, extent bytes,
                 held_export& held) {
  const plain_tensor_scope plain(hints.custom_tensor);
  try {
    watch_storage(module, layout, held.object.get(), hints, bytes, held);
  } catch (const python_error&) {
    ignore_refusal();  // it has no storage, so it is an owner like any other
  }
}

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

void check_tensor(const held_export& held) {
  const storage_watch& watch = held.watch;
  if (!watch.holds(watch.start ? watch.storage_now() : ask_storage(held.extra.get())))
    refuse_moved();
}

stream_handle current_torch_stream(int ordinal) {
  const ref cuda = steal_from([] { return PyImport_ImportModule("torch.cuda"); });
  const ref current = call_method(cuda.get(), "current_stream", to_python(ordinal).get());
  return check_handle(to_address(attribute(current.get(), "cuda_stream").get(), "a stream handle"));
}

}  // namespace devbuf::python
