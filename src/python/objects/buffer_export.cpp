#include <memory>

#include "python/objects/memory_object.hpp"

namespace devbuf::python {
namespace {

// What one Py_buffer owns. With its own reference, the export stays valid if the Buffer is closed.
struct export_state {
  intrusive_ptr<memory_owner> owner;
  std::string format;
};

bool wants(int flags, int feature) noexcept { return (flags & feature) == feature; }

void check_layout(int flags, const view& array) {
  const bool needs_c =
      wants(flags, buffer_flags::c_contiguous) || !wants(flags, buffer_flags::strides);
  if ((needs_c && !array.c_contiguous) ||
      (wants(flags, buffer_flags::f_contiguous) && !array.f_contiguous) ||
      (wants(flags, buffer_flags::any_contiguous) && !array.c_contiguous && !array.f_contiguous)) {
    fail(failure::buffer, "the consumer needs contiguous memory, but the strides are ",
         tuple_text(array.strides));
  }
}

}  // namespace

void describe_export(Py_buffer& out, int flags, const view& array, const char* format) {
  if (array.readonly && wants(flags, buffer_flags::writable)) {
    fail(failure::buffer, "the memory is read-only");
  }
  check_layout(flags, array);
  const bool shaped = wants(flags, buffer_flags::shape);
  const auto per_axis = [&](int feature, const ssize_array& values) {
    return wants(flags, feature) && !values.empty() ? const_cast<Py_ssize_t*>(values.data())
                                                    : nullptr;
  };
  static constinit char nothing = 0;  // some consumers take a null pointer for an error
  out = {
      .buf = array.data != 0 ? static_cast<void*>(host_pointer(array.data)) : &nothing,
      .len = static_cast<Py_ssize_t>(array.nbytes),
      .itemsize = static_cast<Py_ssize_t>(array.type.itemsize),
      .readonly = array.readonly ? 1 : 0,
      .ndim = shaped ? static_cast<int>(array.shape.size()) : 1,
      .format = wants(flags, buffer_flags::format) ? const_cast<char*>(format) : nullptr,
      .shape = per_axis(buffer_flags::shape, array.shape),
      .strides = per_axis(buffer_flags::strides, array.strides),
  };
}

int get_buffer(PyObject* self, Py_buffer* out, int flags) noexcept {
  auto& memory = as<memory_object>(self);
  out->obj = nullptr;
  return entry(*memory.module, "buffer export", -1, [&] {
    const object_guard guard(self);
    memory.locate_gpu();
    memory.check_has_address(failure::buffer);
    if (memory.array.kind == memory_kind::device) {
      fail(failure::buffer, "the host cannot reach device memory; use tobytes() or copy()");
    }
    auto kept = std::make_unique<export_state>();
    kept->format = buffer_format(memory.array.type);
    if (kept->format.empty() && wants(flags, buffer_flags::format)) {
      fail(failure::buffer, "the buffer protocol has no format for ",
           dtype_name(memory.array.type));
    }
    describe_export(*out, flags, memory.array, kept->format.c_str());
    kept->owner = memory.begin_export({}).owner;
    out->internal = kept.release();
    out->obj = memory.self().release();
    return 0;
  });
}

void release_buffer(PyObject* self, Py_buffer* exported) noexcept {
  const object_guard guard(self);
  const std::unique_ptr<export_state> kept(static_cast<export_state*>(exported->internal));
  const memory_object& memory = as<memory_object>(self);
  give_up(std::move(kept->owner), memory.array.ordinal, memory.when_to_unpin());
}

}  // namespace devbuf::python
