#include "python/torch/probes.hpp"

#include <algorithm>
#include <bit>
#include <span>

#include "python/binding/arguments.hpp"

namespace devbuf::python {
namespace {

// In every release of PyTorch, a StorageImpl or a TensorImpl is at least this long.
constexpr std::size_t native_words = 10;

const std::uintptr_t* words_at(address at) noexcept {
  return reinterpret_cast<const std::uintptr_t*>(at);
}

// An attribute of torch._C.
ref torch_native(const char* name) {
  const ref key = to_python("torch");
  const ref torch =
      steal_from([&] { return PyObject_GetItem(PyImport_GetModuleDict(), key.get()); });
  return attribute(attribute(torch.get(), "_C").get(), name);
}

// Has PyTorch raise the tensor's version, if it has one.
void increment_version(PyObject* tensor) {
  call(torch_native("_increment_version").get(), tuple_of(ref::borrow(tensor)).get());
}

// The address of a storage's StorageImpl, or of a tensor's TensorImpl.
address implementation_of(PyObject* object) {
  return to_address(attribute(object, "_cdata").get(), "_cdata");
}

std::optional<std::size_t> find_word(std::span<const std::uintptr_t> words, std::uintptr_t value) {
  const auto found = std::ranges::find(words, value);
  return found == words.end() ? std::nullopt : std::optional<std::size_t>(found - words.begin());
}

// The word of the Python object that points to the C++ one.
std::optional<std::size_t> find_pointer(PyObject* object) {
  const ref size = attribute(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__basicsize__");
  return find_word(
      {words_at(address_of(object)), to_size(size.get(), "a size") / sizeof(std::uintptr_t)},
      implementation_of(object));
}

// Finds the one bit of a TensorImpl that follows _set_neg() on and off. The search goes upwards and
// stops at that bit, so that it stays inside the object.
void find_negation(PyObject* probe, tensor_layout& layout) {
  constexpr std::uint8_t most_words = 32;
  const std::uintptr_t* const fields = words_at(implementation_of(probe));
  const ref set_negated = torch_native("_set_neg");
  const auto word_with = [&](PyObject* flag, std::size_t i) {
    call(set_negated.get(), probe, flag);
    return __atomic_load_n(fields + i, __ATOMIC_RELAXED);
  };
  for (std::uint8_t i = 0; i < most_words; ++i) {
    const std::uintptr_t off = word_with(Py_False, i);
    const std::uintptr_t bit = word_with(Py_True, i) ^ off;
    if (word_with(Py_False, i) != off) return;
    if (bit == 0) continue;
    if (!std::has_single_bit(bit) || (off & bit) != 0) return;
    layout.negation_word = i;
    layout.negation_shift = static_cast<std::uint8_t>(std::countr_zero(bit));
    return;
  }
}

// The version counter is the one pointer that a tensor shares with its detach() and not with its
// `data`. The version is the number there that follows each increment. Both searches stop early.
void find_version(PyObject* probe, tensor_layout& layout) {
  constexpr std::uint8_t counter_length = 6;
  const ref detached = call_method(probe, "detach");
  const ref data = attribute(probe, "data");
  const std::uintptr_t* const own = words_at(implementation_of(probe));
  const std::uintptr_t* const same = words_at(implementation_of(detached.get()));
  const std::uintptr_t* const other = words_at(implementation_of(data.get()));
  const auto is_counter = [&](std::size_t i) {
    return own[i] == same[i] && own[i] != other[i] && own[i] != 0 && own[i] % sizeof(void*) == 0;
  };
  std::uint8_t word = 0;
  while (word < native_words && !is_counter(word)) ++word;
  if (word == native_words) return;
  const auto* const counter = reinterpret_cast<const std::uint32_t*>(own[word]);
  const auto follows = [&](std::size_t i) {
    increment_version(probe);
    return counter[i] == to_size(attribute(probe, "_version").get(), "a version");
  };
  for (std::uint8_t i = 0; i < counter_length; ++i) {
    // A constant can equal the version once, but not twice.
    const bool once = follows(i);
    if (!once || !follows(i)) continue;
    layout.counter_word = word;
    layout.version_index = i;
    return;
  }
}

}  // namespace

void ignore_refusal() {
  if (!PyErr_ExceptionMatches(PyExc_Exception) || PyErr_ExceptionMatches(PyExc_MemoryError))
    throw python_error{};
  PyErr_Clear();
}

[[gnu::noinline]] extent ask_storage(PyObject* storage) {
  try {
    const address start = to_address(call_method(storage, "data_ptr").get(), "a storage's address");
    return {start, start + to_size(call_method(storage, "nbytes").get(), "a storage's size")};
  } catch (const python_error&) {
    ignore_refusal();
    return {};
  }
}

// Makes a storage of our own, looks for its address and size among its fields, and then checks that
// those fields follow it through a resize and a free.
[[gnu::noinline]] void storage_layout::learn(PyObject* storage) {
  constexpr std::size_t first_size = 12345;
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
    pointer = find_pointer(probe.get());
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
  // Publish the results last, since the calls above may have let another thread in.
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

tensor_layout probe_tensor(PyObject* tensor) {
  const ref type = loaded_class("torch", "Tensor");
  if (!type || !PyType_Check(type.get()) ||
      !PyObject_TypeCheck(tensor, reinterpret_cast<PyTypeObject*>(type.get()))) {
    return {};
  }
  tensor_layout layout{.has_version = true};
  try {
    // The caller's PyTorch modes must neither see the probe tensor nor change what it is.
    const torch_scope no_functions("DisableTorchFunction");
    const torch_scope no_dispatch("_DisableTorchDispatch");
    const torch_scope no_transforms("_DisableFuncTorch");
    const torch_scope no_inference("_InferenceMode", Py_False);
    const ref probe = call(type.get());
    layout.pointer_word = static_cast<std::uint8_t>(find_pointer(probe.get()).value_or(0));
    if (layout.pointer_word == 0) return layout;
    find_version(probe.get(), layout);
    find_negation(probe.get(), layout);
  } catch (const python_error&) {
    ignore_refusal();
  }
  return layout;
}

bool is_negated(const tensor_layout& layout, PyObject* tensor) noexcept {
  const std::uintptr_t* const fields = words_at(words_at(address_of(tensor))[layout.pointer_word]);
  return (fields[layout.negation_word] >> layout.negation_shift & 1) != 0;
}

void raise_version(const held_export& tensor) {
  const tensor_layout& layout = tensor.layout;
  if (!layout.has_version) return;
  if (layout.version_index == 0) return increment_version(tensor.object.get());
  // The pointers are followed anew each time, since swap_tensors() replaces the TensorImpl.
  const std::uintptr_t* const fields =
      words_at(words_at(address_of(tensor.object.get()))[layout.pointer_word]);
  // An inference tensor has no counter. In any other, PyTorch's own increments are atomic too.
  if (auto* const counter = reinterpret_cast<std::uint32_t*>(fields[layout.counter_word]))
    __atomic_fetch_add(counter + layout.version_index, 1, __ATOMIC_RELAXED);
}

[[gnu::noinline]] void torch_scope::enter(const char* name, PyObject* argument) {
  const ref type = torch_native(name);
  ref manager = argument ? call(type.get(), argument) : call(type.get());
  call_method(manager.get(), "__enter__");
  manager_ = std::move(manager);
}

[[gnu::noinline]] void torch_scope::leave() noexcept {
  saved_exception current = saved_exception::fetch();
  try {
    call_method(manager_.get(), "__exit__", Py_None, Py_None, Py_None);
  } catch (const python_error&) {
    PyErr_WriteUnraisable(manager_.get());
  }
  current.restore();
}

}  // namespace devbuf::python
