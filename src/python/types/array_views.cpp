// Arrays that are views of a Buffer or of another Array.
#include "core/array/reshaping.hpp"
#include "core/plan/checks.hpp"
#include "python/protocols/dtypes.hpp"
#include "python/types/arrays.hpp"

namespace devbuf::python {
namespace {

// Replaces a length of -1 with the one that uses up the bytes.
void infer_length(view& array, std::size_t bytes) {
  auto* const open = std::ranges::find(array.shape, -1);
  if (open == array.shape.end()) return;
  *open = 1;
  view step = array;
  step.data = 1;
  step.strides.clear();
  step.measure();
  if (step.nbytes == 0 || bytes % step.nbytes != 0) {
    fail(failure::value, "the Buffer's ", bytes, " bytes are not a multiple of ", step.nbytes);
  }
  *open = static_cast<std::ptrdiff_t>(bytes / step.nbytes);
}

// Applies NumPy's basic indexing, one item of the key at a time.
class indexer {
 public:
  indexer(const view& whole, view& part) : whole_(whole), part_(part) {
    part.shape.clear();
    part.strides.clear();
  }

  void keep_axes(std::size_t count) {
    for (; count != 0; --count, ++axis_) add_axis(whole_.shape[axis_], whole_.strides[axis_]);
  }

  void apply(PyObject* item) {
    if (item == Py_None) return add_axis(1, 0);
    if (PySlice_Check(item)) {
      apply_slice(item);
    } else {
      apply_integer(item);
    }
    ++axis_;
  }

  void finish() {
    keep_axes(whole_.shape.size() - axis_);
    if (part_.shape.size() > most_dimensions) {
      fail(failure::index, "the result would have more than ", most_dimensions, " dimensions");
    }
    part_.measure();
  }

 private:
  void add_axis(std::ptrdiff_t length, std::ptrdiff_t stride) {
    part_.shape.push_back(length);
    part_.strides.push_back(stride);
  }

  void advance(std::ptrdiff_t steps) {
    part_.data += static_cast<address>(steps) * static_cast<address>(whole_.strides[axis_]);
  }

  void apply_slice(PyObject* item) {
    const auto [start, step, length] = read_slice(item, whole_.shape[axis_]);
    std::ptrdiff_t stride = 0;
    if (length == 0 || __builtin_mul_overflow(whole_.strides[axis_], step, &stride)) {
      stride = whole_.strides[axis_];
    }
    if (length != 0) advance(start);
    add_axis(length, stride);
  }

  void apply_integer(PyObject* item) {
    if (PyBool_Check(item) || !PyIndex_Check(item)) {
      refuse_type("an index", "an integer, a slice, ... or None", item);
    }
    const std::ptrdiff_t index = to_ssize(item, "an index", failure::index);
    const std::ptrdiff_t length = whole_.shape[axis_];
    if (index < -length || index >= length) {
      fail(failure::index, "index ", index, " is out of range for axis ", axis_, " of length ",
           length);
    }
    advance(index < 0 ? index + length : index);
  }

  const view& whole_;
  view& part_;
  std::size_t axis_ = 0;
};

bool is_integer(PyObject* object) noexcept {
  return PyIndex_Check(object) && PySequence_Check(object) == 0;
}

ssize_array read_integers(PyObject* arguments, const char* what) {
  PyObject* const only = PyTuple_Size(arguments) == 1 ? PyTuple_GetItem(arguments, 0) : nullptr;
  ssize_array values;
  read_dimensions(only && !is_integer(only) ? only : arguments, what, values);
  return values;
}

}  // namespace

fresh<array_object> derive_array(memory_object& parent) {
  fresh<array_object> made(*parent.module);
  const auto* const parent_array = as_if<array_object>(*parent.module, parent.object());
  made->array = parent.array;
  made->cuda = parent_array ? parent_array->cuda : on_gpu(parent.array.kind);
  made->source = parent_array ? parent.source : parent.self();
  made->query = parent.query;
  made->hold_memory_of(parent);
  return made;
}

void read_strides(view& array, PyObject* strides) {
  array.strides.clear();
  if (strides != Py_None) {
    read_dimensions(strides, "strides", array.strides);
    check_same_length("lengths in shape", array.shape.size(), "strides", array.strides.size());
  }
  array.measure();
}

ref view_buffer(buffer_object& self, PyObject* type, PyObject* shape, PyObject* strides) {
  auto made = derive_array(self);
  view& array = made->array;
  array.untyped = false;
  array.shape.clear();
  read_dtype_argument(*self.module, type, array);
  if (shape == Py_None || is_integer(shape)) {
    array.shape.push_back(shape == Py_None ? -1 : to_ssize(shape, "shape", failure::value));
  } else {
    read_dimensions(shape, "shape", array.shape);
  }
  infer_length(array, self.array.nbytes);
  read_strides(array, strides);
  check_within(array, self.array.span(), "Buffer");
  return made;
}

ref index_array(array_object& self, PyObject* key) {
  const ref items = PyTuple_Check(key) ? ref::borrow(key) : tuple_of(ref::borrow(key));
  const Py_ssize_t count = PyTuple_Size(items.get());
  std::size_t indexed = 0;
  std::size_t ellipses = 0;
  for (Py_ssize_t i = 0; i < count; ++i) {
    const PyObject* const item = PyTuple_GetItem(items.get(), i);
    if (item != Py_None) ++(item == Py_Ellipsis ? ellipses : indexed);
  }
  const std::size_t ndim = self.array.shape.size();
  if (indexed > ndim)
    fail(failure::index, indexed, " indices are too many for ", ndim, " dimensions");
  if (ellipses > 1) fail(failure::index, "an index can have only one ...");

  auto made = derive_array(self);
  indexer steps(self.array, made->array);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* const item = PyTuple_GetItem(items.get(), i);
    if (item == Py_Ellipsis) {
      steps.keep_axes(ndim - indexed);
    } else {
      steps.apply(item);
    }
  }
  steps.finish();
  return made;
}

ref reversed_axes(array_object& self) {
  auto made = derive_array(self);
  std::ranges::reverse(made->array.shape);
  std::ranges::reverse(made->array.strides);
  made->array.measure();
  return made;
}

ref transpose_array(array_object& self, PyObject* arguments) {
  const Py_ssize_t count = PyTuple_Size(arguments);
  if (count == 0 || (count == 1 && PyTuple_GetItem(arguments, 0) == Py_None))
    return reversed_axes(self);
  const ssize_array order = read_integers(arguments, "axes");
  auto made = derive_array(self);
  transpose(made->array, order);
  return made;
}

ref reshape_array(array_object& self, PyObject* arguments) {
  if (PyTuple_Size(arguments) == 0) fail(failure::type, "it needs a shape");
  ssize_array shape = read_integers(arguments, "shape");
  auto made = derive_array(self);
  reshape(made->array, std::move(shape));
  return made;
}

}  // namespace devbuf::python
