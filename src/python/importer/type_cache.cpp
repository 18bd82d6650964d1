#include "python/importer/type_cache.hpp"

#include "python/protocols/dlpack_import.hpp"
#include "python/torch/tensors.hpp"

namespace devbuf::python {
namespace {

bool is_instance(PyObject* object, const char* module_name, const char* class_name) {
  const ref type = loaded_class(module_name, class_name);
  return type && PyType_Check(type.get()) &&
         check(park_on_exit([&] { return PyObject_IsInstance(object, type.get()); })) != 0;
}

type_hints inspect(state& module, PyObject* object) {
  const ref type = ref::borrow(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  const auto has = [&](word name) {
    return static_cast<bool>(optional_attribute(type.get(), module[name]));
  };
  type_hints hints{
      .exchange = find_exchange_api(
          optional_attribute(type.get(), module[word::dunder_dlpack_c_exchange_api])),
      .cuda_interface = has(word::dunder_cuda_array_interface),
      .buffer = PyObject_CheckBuffer(object) != 0,
      .dlpack = has(word::dunder_dlpack),
      .array_interface = has(word::dunder_array_interface),
      .torch = has(word::is_neg) && has(word::is_conj) && has(word::detach) &&
               has(word::untyped_storage),
  };
  hints.byte_container = PyBytes_Check(object) || PyByteArray_Check(object) ||
                         PyMemoryView_Check(object) ||
                         (hints.buffer && is_instance(object, "mmap", "mmap"));
  hints.signed_bytes = is_instance(object, "pyarrow", "Buffer") ||
                       is_instance(object, "cuda.core", "Buffer") ||
                       is_instance(object, "cuda.core.experimental", "Buffer");
  if (hints.torch) inspect_tensor_type(module, object, hints);
  hints.ndarray = hints.buffer && loaded_class("numpy", "ndarray").get() == type.get();
  hints.jax = hints.dlpack && is_instance(object, "jax", "Array");
  return hints;
}

}  // namespace

type_hints type_cache::refresh(state& module, PyObject* object) {
  const type_hints hints = inspect(module, object);
  entry fresh{ref::borrow(reinterpret_cast<PyObject*>(Py_TYPE(object))), hints};
  // Swaps, so that the cache is whole again before a dropped type can run any code.
  const std::size_t set = set_of(object);
  if (entries_[set].type.get() != fresh.type.get()) std::swap(entries_[set], entries_[set + 1]);
  std::swap(entries_[set], fresh);
  return hints;
}

int type_cache::traverse(visitproc visit, void* arg) const {
  for (const entry& each : entries_) Py_VISIT(each.type.get());
  return 0;
}

void type_cache::clear() noexcept {
  for (entry& each : entries_) each.type = {};
}

}  // namespace devbuf::python
