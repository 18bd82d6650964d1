#include <cstring>

#include "python/ops/item_list.hpp"
#include "python/ops/operand.hpp"

namespace devbuf::python {
namespace {

std::ptrdiff_t read_index(PyObject* item, const char* name, std::size_t at) {
  try {
    if (PyBool_Check(item)) refuse_type("an index", "an integer", item);
    return to_ssize(item, "an index", failure::index);
  } catch (error& problem) {
    problem.prefix(concat(name, "[", at, "]"));
    throw;
  }
}

template <class Integer>
void widen(const view& array, const char* name, ssize_array& out) {
  if constexpr (std::is_same_v<Integer, std::ptrdiff_t>) {
    if (array.c_contiguous && !array.type.swapped && array.data % alignof(Integer) == 0) {
      const auto* const first = reinterpret_cast<const Integer*>(array.data);
      return out.assign(first, first + array.shape[0]);
    }
  }
  out.resize(static_cast<std::size_t>(array.shape[0]));
  for (std::size_t i = 0; i < out.size(); ++i) {
    std::array<std::byte, sizeof(Integer)> bytes{};
    std::memcpy(bytes.data(), host_pointer(array.data + i * static_cast<address>(array.strides[0])),
                bytes.size());
    if (array.type.swapped) std::ranges::reverse(bytes);
    const auto value = std::bit_cast<Integer>(bytes);
    if (!std::in_range<std::ptrdiff_t>(value)) {
      fail(failure::index, name, "[", i, "] is ", value, ", which is out of range");
    }
    out[i] = static_cast<std::ptrdiff_t>(value);  // NOLINT(bugprone-signed-char-misuse)
  }
}

template <class Signed>
void widen_either(const view& array, const char* name, ssize_array& out) {
  if (array.type.kind == element::signed_int) return widen<Signed>(array, name, out);
  widen<std::make_unsigned_t<Signed>>(array, name, out);
}

void read_array(const view& array, const char* name, ssize_array& out) {
  if (on_gpu(array.kind) || array.kind == memory_kind::unknown_gpu) {
    fail(failure::type, name,
         " is in GPU memory, but indices are checked on the host; move it there");
  }
  if (array.shape.size() != 1) {
    fail(failure::value, name, " must have one axis, but has shape ", tuple_text(array.shape));
  }
  if (array.nbytes == 0) return;  // np.array([]) holds floats
  if (array.untyped ||
      (array.type.kind != element::signed_int && array.type.kind != element::unsigned_int)) {
    fail(failure::type, name, " must hold integers, not ",
         array.untyped ? "raw bytes" : dtype_name(array.type));
  }
  check_piece_count(static_cast<std::size_t>(array.shape[0]));
  switch (array.type.itemsize) {
    case 1: return widen_either<std::int8_t>(array, name, out);
    case 2: return widen_either<std::int16_t>(array, name, out);
    case 4: return widen_either<std::int32_t>(array, name, out);
    default: return widen_either<std::int64_t>(array, name, out);
  }
}

}  // namespace

void read_indices(state& module, PyObject* object, const char* name, ssize_array& out) {
  const bool is_plain =
      PyList_CheckExact(object) || PyTuple_CheckExact(object) || PyRange_Check(object);
  if (const auto ours = as_memory(module, object)) {
    ours->locate_gpu();
    const intrusive_ptr<memory_owner> owner =
        on_gpu(ours->array.kind) ? intrusive_ptr<memory_owner>() : ours->begin_export({}).owner;
    read_array(ours->array, name, out);
  } else if (!is_plain && is_operand(module, object)) {
    view array;
    imported got{array, {}};
    import_foreign(module, object, got);
    read_array(array, name, out);
  } else {
    if (!is_plain && !is_iterable(object)) refuse_type(name, "a sequence of integers", object);
    for_each_item(
        object, [&](const ref& item) { out.push_back(read_index(item.get(), name, out.size())); });
  }
}

}  // namespace devbuf::python
