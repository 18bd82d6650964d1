#include "python/protocols/ndarray.hpp"

#include <algorithm>

namespace devbuf::python {
namespace {

// The start of PyArrayObject, as NumPy's C API documents it for versions 1 and 2.
struct array_fields {
  PyObject head;
  void* data;
  int ndim;
  std::ptrdiff_t* shape;
  std::ptrdiff_t* strides;
  PyObject* base;
  PyObject* descriptor;
  unsigned flags;

  bool readonly() const noexcept {
    constexpr unsigned writeable = 0x400;
    constexpr unsigned warns_on_write = 1U << 31;  // a broadcast, which is exported read-only
    return (flags & (writeable | warns_on_write)) != writeable;
  }
};

const array_fields& fields_of(PyObject* object) noexcept {
  return *reinterpret_cast<const array_fields*>(object);
}

}  // namespace

bool ndarray_reader::read(PyObject* object, imported& out) const {
  const array_fields& fields = fields_of(object);
  const auto* const end = known_.begin() + std::min(learnt_, known_.size());
  const auto* const found = std::find_if(known_.begin(), end, [&](const known_dtype& each) {
    return each.descriptor.get() == fields.descriptor;
  });
  if (found == end) return false;
  view& array = out.array;
  array.data = address_of(fields.data);
  array.readonly = fields.readonly();
  array.type = found->type;
  array.shape.assign(fields.shape, fields.shape + fields.ndim);
  array.strides.assign(fields.strides, fields.strides + fields.ndim);
  array.measure();
  out.owner = held_export::make(object);
  return true;
}

void ndarray_reader::learn(PyObject* object, imported& out) {
  const array_fields& fields = fields_of(object);
  view& array = out.array;
  // NumPy has a singleton for each plain native dtype. It makes other dtypes anew for each array,
  // so remembering them would only crowd out the useful ones.
  if (array.type.swapped || !find_named(array.type)) return;
  const bool agree = address_of(fields.data) == array.data &&
                     std::cmp_equal(fields.ndim, array.shape.size()) &&
                     fields.readonly() == array.readonly &&
                     attribute(object, "dtype").get() == fields.descriptor &&
                     std::equal(array.shape.begin(), array.shape.end(), fields.shape);
  if (!agree) return;
  known_[learnt_++ % known_.size()] = {ref::borrow(fields.descriptor), array.type};
  // A buffer export changes the strides of axes of length 1. Take NumPy's own instead, so that this
  // first reading matches later ones.
  array.strides.assign(fields.strides, fields.strides + fields.ndim);
}

}  // namespace devbuf::python
