
#include "core/ops/locate.hpp"
#include "python/objects/memory_object.hpp"
#include "python/ops/operand.hpp"
#include "python/ops/operations.hpp"
#include "python/types/arrays.hpp"
#include "python/types/buffers.hpp"
#include "python/types/devices.hpp"

namespace devbuf::python {
namespace {

ref new_array(state& module, PyObject* object, PyObject* ordered, PyObject* hold) {
  const bool held = hold == Py_None || is_true(hold);
  ref made = make_array(module, object, ordered == Py_None || is_true(ordered));
  auto& array = as<array_object>(made.get());
  if (!held && !array.file()) array.unheld = true;  // work finds a file by its hold
  return made;
}

ref asarray(state& module, PyObject* object) {
  return as_if<array_object>(module, object) ? ref::borrow(object)
                                             : make_array(module, object, true);
}

ref as_typed(state& module, PyObject* object) {
  const guarded array(as_if<array_object>(module, object));
  if (!array || !array->array.untyped) return ref::borrow(object);
  auto made = derive_array(*array);
  made->array.untyped = false;
  return made;
}

ref underlying_object(array_object& self) {
  PyObject* const source = self.source.get();
  return PyMemoryView_Check(source) ? attribute(source, (*self.module)[word::obj]) : self.source;
}

// Host memory can be pinned and unpinned while the Array lives, so the answer is not kept.
view located(array_object& self) {
  self.locate_gpu();
  view found = self.array;
  without_gil([&](cancel_token&) { return locate(found); });
  return found;
}

// A new C-contiguous Array of the same type and shape.
ref empty_like(array_object& self, PyObject* stream_argument) {
  const ref bytes = allocate_like(*self.module, located(self), stream_argument);
  auto made = derive_array(as<buffer_object>(bytes.get()));
  made->array.type = self.array.type;
  made->array.untyped = self.array.untyped;
  made->array.shape = self.array.shape;
  read_strides(made->array, Py_None);
  return made;
}

ref copy_array_to(array_object& self, PyObject* dst, PyObject* stream_argument) {
  ref target = dst == Py_None ? empty_like(self, stream_argument) : ref::borrow(dst);
  copy(*self.module, target.get(), self.object(), Py_None, stream_argument);
  return target;
}

std::ptrdiff_t array_length(array_object& self) {
  if (self.array.shape.empty()) fail(failure::type, "the Array has no axes; see its size");
  return self.array.shape[0];
}

// Without this slot, Python would take the truth of an Array from its length.
int always_true(PyObject* /*object*/) noexcept { return 1; }

std::size_t element_count(const ssize_array& shape) {
  std::size_t count = 1;
  for (const auto length : shape) count *= static_cast<std::size_t>(length);
  return count;
}

ref device_of(array_object& self) {
  self.locate_gpu();
  return make_device(*self.module, self.array.ordinal);
}

std::string array_repr(array_object& self) {
  const std::string place = self.file() ? concat("in '", self.file()->path(), "'")
                            : self.array.kind == memory_kind::unknown_gpu
                                ? "on cuda"
                                : concat("on ", device_label(self.array.ordinal));
  return concat("<devbuf.Array of ", dtype_name(self.array.type), ", shape ",
                tuple_text(self.array.shape), ", ", place,
                self.array.readonly ? ", read-only>" : ">");
}

PyGetSetDef* array_properties() noexcept {
  using T = array_object;
  static PyGetSetDef all[] = {
      property<T>(
          "ptr", [](T& self) { return self.give_pointer(); }, "The address of the first element."),
      property<T>(
          "obj", [](T& self) { return underlying_object(self); },
          "The object whose memory this is."),
      property<T>(
          "cuda", [](T& self) { return self.cuda; }, "Whether it is GPU memory."),
      property<T>(
          "device", [](T& self) { return device_of(self); }, "The memory's Device."),
      property<T>(
          "kind", [](T& self) { return self.kind_for_user(located(self).kind); },
          "'device', 'pinned', 'managed', 'host' or 'file'."),
      property<T>(
          "path", [](T& self) { return file_path(self); },
          "The file that it is in, as it was opened, or None."),
      property<T>(
          "size", [](T& self) { return element_count(self.array.shape); },
          "The number of elements."),
      property<T>(
          "readonly", [](T& self) { return self.array.readonly; },
          "Whether it can only be a source."),
      property<T>(
          "dtype", [](T& self) { return dtype_name(self.array.type); },
          "The element type's name, else its typestr."),
      property<T>(
          "itemsize", [](T& self) { return self.array.type.itemsize; },
          "The bytes in one element."),
      property<T>(
          "ndim", [](T& self) { return self.array.shape.size(); }, "The number of axes."),
      property<T>(
          "shape", [](T& self) { return to_python(self.array.shape); }, "The length of each axis."),
      property<T>(
          "strides", [](T& self) { return to_python(self.array.strides); },
          "The step along each axis, in bytes."),
      property<T>(
          "nbytes", [](T& self) { return self.array.nbytes; }, "The bytes in all elements."),
      property<T>(
          "c_contiguous", [](T& self) { return self.array.c_contiguous; },
          "Whether it is dense, in C order."),
      property<T>(
          "f_contiguous", [](T& self) { return self.array.f_contiguous; },
          "Whether it is dense, in Fortran order."),
      property<T>(
          "contiguous", [](T& self) { return self.array.c_contiguous || self.array.f_contiguous; },
          "Whether it is dense, in either order."),
      property<T>(
          "T", [](T& self) { return reversed_axes(self); }, "A view with its axes reversed."),
      cuda_interface_property(),
      host_interface_property(),
      {}};
  return all;
}

}  // namespace

ref make_array(state& module, PyObject* object, bool ordered) {
  if (const auto ours = as_memory(module, object)) {
    auto made = derive_array(*ours);
    if (!ordered) made->query = {};
    return made;
  }
  fresh<array_object> made(module);
  if (PyBytes_CheckExact(object)) {
    describe_bytes(object, made->array);
    made->source = ref::borrow(object);
    return made;
  }
  imported got{made->array, {}};
  import_foreign(module, object, got);
  made->cuda = made->array.kind != memory_kind::unknown_host;
  const bool by_buffer = got.owner->buffer.obj && !got.owner->extra;
  made->source = ref::borrow(by_buffer ? got.owner->buffer.obj : object);
  if (ordered) made->query = got.query;
  made->hold(std::move(got.owner));
  return made;
}

void add_array_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def_variadic<"Array.transpose($self, /, *axes)", transpose_array,
                   "A view with its axes in that order, or by default reversed.">(),
      def_variadic<"Array.reshape($self, /, *shape)", reshape_array,
                   "A view of that shape, in which one length may be -1.\n\n"
                   "It never copies: a shape that would need a copy is a ValueError.">(),
      def<"Array.copy_to($self, /, dst=None, *, stream=None)", copy_array_to,
          "Copies the Array into dst, and returns that.\n\n"
          "By default dst is a new C-contiguous Array in the same kind of memory, or for a file\n"
          "in host memory.">(),
      def<"Array.tobytes($self, /)", bytes_of,
          "The elements in C order, after the work that is queued on them.">(),
      def<"Array.__reduce_ex__($self, protocol, /)", reduce_array,
          "Pickles the elements in C order, with their type, kind and device.">(),
      def<"Array._load($type, /, version, header, layout, data)", load_array, "Unpickles.">(),
      dlpack_method(),
      dlpack_device_method(),
      numpy_method(),
      {}};
  add_type<array_object>(
      module, "devbuf.Array",
      init<"Array(obj, *, ordered=True, hold=True)", new_array,
           "Describes any operand with no copy, and holds its export.\n\n"
           "Integers and slices give views. With ordered=False, a use does not wait for\n"
           "the work that is pending on the producer's stream. With hold=False, queued work and\n"
           "captured graphs do not keep obj alive: the caller does.">(),
      {slot(Py_tp_repr, slot_call<"Array", array_repr>),
       slot(Py_mp_subscript, slot_call<"Array index", index_array, PyObject*>),
       slot(Py_mp_length, slot_length<array_length>), slot(Py_nb_bool, always_true),
       slot(Py_bf_getbuffer, get_buffer), slot(Py_bf_releasebuffer, release_buffer),
       slot(Py_tp_methods, methods), slot(Py_tp_getset, array_properties())});
  static PyMethodDef functions[] = {
      def<"asarray($module, /, obj)", asarray, "Array(obj), or obj itself if it is one.">(),
      def<"_as_typed($module, /, obj)", as_typed,
          "For an Array of raw bytes, a view that cast=True accepts; otherwise obj.">(),
      {}};
  check(PyModule_AddFunctions(module, functions));
}

}  // namespace devbuf::python
