// SsizeArray: a fixed-length, mutable sequence of Py_ssize_t.
#include <algorithm>
#include <bit>
#include <cstring>

#include "python/objects/memory_object.hpp"
#include "python/ops/item_list.hpp"

namespace devbuf::python {
namespace {

// `values` is never resized after construction, so exports stay valid. Its items are the user's
// data, which any export can write, so reading one takes no guard.
struct ssize_array_object : instance {
  static constexpr cls type_id = cls::ssize_array;
  ssize_array values;
  view exported;  // described on first export

  Py_ssize_t size() const noexcept { return static_cast<Py_ssize_t>(values.size()); }
  std::ptrdiff_t& operator[](Py_ssize_t i) noexcept { return values[static_cast<std::size_t>(i)]; }
};
using self_type = ssize_array_object;

constexpr char ssize_array_class[] = "SsizeArray";

// Without a length to go by, an endless iterator has to be cut off somewhere.
void read_values(PyObject* iterable, ssize_array& out) {
  const bool is_list = PyList_CheckExact(iterable);
  if (is_list || PyTuple_CheckExact(iterable)) {
    out.reserve(static_cast<std::size_t>(Py_SIZE(iterable)));
    for (Py_ssize_t i = 0; is_list || i < Py_SIZE(iterable); ++i) {
      const ref item = is_list ? list_item(iterable, i) : ref::borrow(PyTuple_GetItem(iterable, i));
      if (!item) break;
      out.push_back(to_ssize(item.get(), "an item"));
    }
    return;
  }
  if (!is_iterable(iterable)) refuse_type("the argument", "an iterable of integers", iterable);
  const Py_ssize_t length = park_on_exit([&] { return PyObject_Size(iterable); });
  if (length < 0) PyErr_Clear();
  const auto known = static_cast<std::size_t>(std::max<Py_ssize_t>(length, 0));
  out.reserve(known);
  for_each_item(
      iterable, [&](const ref& item) { out.push_back(to_ssize(item.get(), "an item")); }, known);
}

ref new_ssize_array(state& module, PyObject* iterable) {
  fresh<self_type> made(module);
  if (iterable != Py_None) read_values(iterable, made->values);
  return made;
}

ref zeros(class_state owner_class, PyObject* count) {
  fresh<self_type> made(owner_class.module);
  made->values.resize(to_size(count, "n"));
  return made;
}

// The stored form is (1, the items as little-endian 64-bit integers).
constexpr int pickle_version = 1;
static_assert(std::endian::native == std::endian::little && sizeof(std::ptrdiff_t) == 8);

ref reduce(self_type& self) {
  ref data = steal(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(self.values.data()),
                                             self.size() * 8));
  return tuple_of(attribute((*self.module)[cls::ssize_array].get(), "_load"),
                  tuple_of(pickle_version, std::move(data)));
}

ref load(class_state owner_class, PyObject* version, PyObject* data) {
  check_pickle_version(version, pickle_version);
  if (!PyBytes_Check(data) || Py_SIZE(data) % 8 != 0) fail(failure::value, "the pickle is damaged");
  fresh<self_type> made(owner_class.module);
  made->values.resize(static_cast<std::size_t>(Py_SIZE(data) / 8));
  std::memcpy(made->values.data(), PyBytes_AsString(data), made->values.size() * 8);
  return made;
}

selection select(const self_type& self, PyObject* key) {
  if (PySlice_Check(key)) return read_slice(key, self.size());
  const Py_ssize_t index = to_ssize(key, "an index", failure::index);
  if (index < -self.size() || index >= self.size()) {
    fail(failure::index, "index ", index, " is out of range for length ", self.size());
  }
  return {.start = index < 0 ? index + self.size() : index};
}

ref get(self_type& self, PyObject* key) {
  const selection chosen = select(self, key);
  if (!PySlice_Check(key)) return to_python(self[chosen.start]);
  fresh<self_type> made(*self.module);
  made->values.resize(static_cast<std::size_t>(chosen.count));
  for (Py_ssize_t i = 0; i < chosen.count; ++i) (*made)[i] = self[chosen.start + i * chosen.step];
  return made;
}

int set(PyObject* object, PyObject* key, PyObject* value) noexcept {
  auto& self = as<self_type>(object);
  return entry(*self.module, ssize_array_class, -1, [&] {
    const object_guard guard(object);
    if (!value) fail(failure::type, "its length is fixed, so items cannot be deleted");
    const selection chosen = select(self, key);
    ssize_array given;
    if (PySlice_Check(key)) {
      read_values(value, given);
    } else {
      given.push_back(to_ssize(value, "an item"));
    }
    check_same_length("items in the slice", static_cast<std::size_t>(chosen.count), "values",
                      given.size());
    for (Py_ssize_t i = 0; i < chosen.count; ++i) {
      self[chosen.start + i * chosen.step] = given[static_cast<std::size_t>(i)];
    }
    return 0;
  });
}

Py_ssize_t length(PyObject* self) noexcept { return as<self_type>(self).size(); }

// Iteration, `in` and reversed() are built on this.
PyObject* item(PyObject* object, Py_ssize_t i) noexcept {
  auto& self = as<self_type>(object);
  if (i >= 0 && i < self.size()) return PyLong_FromSsize_t(self[i]);
  return PyErr_Format(PyExc_IndexError, "SsizeArray: index out of range");
}

ref as_list(self_type& self) { return steal(PySequence_List(self.object())); }

ref count(self_type& self, PyObject* value) {
  return call(attribute(as_list(self).get(), "count").get(), value);
}

ref index(self_type& self, PyObject* value, PyObject* start, PyObject* stop) {
  return call(attribute(as_list(self).get(), "index").get(), value,
              start == Py_None ? to_python(0).get() : start,
              stop == Py_None ? to_python(self.size()).get() : stop);
}

std::string ssize_array_repr(self_type& self) {
  return concat("SsizeArray(", str_of(as_list(self).get()), ")");
}

PyObject* compare(PyObject* self, PyObject* other, int operation) noexcept {
  if (Py_TYPE(self) != Py_TYPE(other) || (operation != Py_EQ && operation != Py_NE)) {
    return singleton(Py_NotImplemented).release();
  }
  const bool equal = as<self_type>(self).values == as<self_type>(other).values;
  return to_python(equal == (operation == Py_EQ)).release();
}

int export_values(PyObject* object, Py_buffer* out, int flags) noexcept {
  auto& self = as<self_type>(object);
  out->obj = nullptr;
  return entry(*self.module, ssize_array_class, -1, [&] {
    const object_guard guard(object);
    if (view& array = self.exported; array.shape.empty()) {
      array.data = address_of(self.values.data());
      array.type = {.itemsize = sizeof(Py_ssize_t), .kind = element::signed_int};
      array.shape.push_back(self.size());
      array.measure();
    }
    describe_export(*out, flags, self.exported, "n");
    out->obj = self.self().release();
    return 0;
  });
}

}  // namespace

void add_ssize_array_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"SsizeArray.zeros($type, /, n)", zeros, "An array of n zeros.">(),
      def<"SsizeArray.count($self, /, value)", count, "How many items equal value.">(),
      def<"SsizeArray.index($self, /, value, start=None, stop=None)", index,
          "Where value first stands.">(),
      def<"SsizeArray.__reduce__($self, /)", reduce, "Pickles the items, little-endian.">(),
      def<"SsizeArray._load($type, /, version, data)", load, "Unpickles.">(),
      {}};
  add_type<self_type>(
      module, "devbuf.SsizeArray",
      init<"SsizeArray(iterable=())", new_ssize_array,
           "A fixed-length, mutable, contiguous sequence of Py_ssize_t, with buffer format 'n'.">(),
      {slot(Py_tp_repr, slot_call<"SsizeArray", ssize_array_repr>),
       slot(Py_tp_richcompare, compare), slot(Py_tp_hash, PyObject_HashNotImplemented),
       slot(Py_tp_iter, PySeqIter_New), slot(Py_sq_length, length), slot(Py_sq_item, item),
       slot(Py_mp_subscript, slot_call<"SsizeArray", get, PyObject*>),
       slot(Py_mp_ass_subscript, set), slot(Py_bf_getbuffer, export_values),
       slot(Py_tp_methods, methods)});
  // Python loads this module as it starts, whereas importing collections.abc would double our
  // import time.
  const ref abc = steal(PyImport_ImportModule("_collections_abc"));
  call(attribute(attribute(abc.get(), "Sequence").get(), "register").get(),
       state_of(module)[cls::ssize_array].get());
}

}  // namespace devbuf::python
