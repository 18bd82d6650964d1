#include <memory>

#include "python/ops/operand.hpp"
#include "python/ops/operations.hpp"

namespace devbuf::python {
namespace {

using namespace dlpack;

struct dl_device {
  int type;
  int id;
  friend bool operator==(const dl_device&, const dl_device&) = default;
};

// PyTorch refuses the pinned and managed types, so those pass as CPU and CUDA memory.
dl_device usual_device(const view& array) noexcept {
  return on_gpu(array.kind) ? dl_device{device_type::cuda, array.ordinal}
                            : dl_device{device_type::cpu, 0};
}

bool can_export_as(const view& array, dl_device wanted) noexcept {
  return wanted == usual_device(array) ||
         (array.kind == memory_kind::pinned && wanted == dl_device{device_type::cuda_host, 0}) ||
         (array.kind == memory_kind::managed &&
          (wanted == dl_device{device_type::cpu, 0} ||
           wanted == dl_device{device_type::cuda_managed, 0} ||
           wanted == dl_device{device_type::cuda_managed, array.ordinal}));
}

// What one capsule owns. Its deleter needs no Python, so any thread may call it at any time.
template <class Tensor>
struct managed {
  Tensor header{};
  intrusive_ptr<memory_owner> owner;
  small_vector<std::int64_t, 8> dimensions;  // the shape, then the strides

  static void destroy(Tensor* self) noexcept {
    delete static_cast<managed*>(self->manager);
    // The consumer's `del` should give an export back at once, as it would without us in between.
    if (python_releases_pending() && has_gil()) run_python_releases();
    run_deferred_soon();
  }

  static void destroy_unused(PyObject* capsule) noexcept {
    if (PyCapsule_IsValid(capsule, Tensor::capsule_name) == 0) return;
    destroy(static_cast<Tensor*>(PyCapsule_GetPointer(capsule, Tensor::capsule_name)));
  }
};

const named_dtype& dlpack_type(const dtype& type) {
  const named_dtype* const known = find_named(type);
  if (!known || known->dlpack_code < 0 || type.swapped) {
    fail(failure::buffer, "DLPack has no type for ", dtype_name(type));
  }
  return *known;
}

template <class Tensor>
ref make_capsule(const view& array, intrusive_ptr<memory_owner> owner, dl_device where,
                 std::uint64_t flags) {
  const int code = dlpack_type(array.type).dlpack_code;
  const auto itemsize = static_cast<std::ptrdiff_t>(array.type.itemsize);
  const std::size_t ndim = array.shape.size();
  auto made = std::make_unique<managed<Tensor>>();
  made->owner = std::move(owner);
  made->dimensions.assign(array.shape.begin(), array.shape.end());
  for (std::size_t i = 0; i < ndim; ++i) {
    if (array.strides[i] % itemsize != 0 && array.shape[i] > 1 && array.nbytes != 0) {
      fail(failure::buffer, "DLPack counts strides in items, and ", tuple_text(array.strides),
           " are not multiples of ", itemsize, " bytes");
    }
    made->dimensions.push_back(array.strides[i] / itemsize);
  }
  const int lanes = code == float4_code ? 2 : 1;
  made->header.described = {.data = array.nbytes != 0 ? host_pointer(array.data) : nullptr,
                            .device_type = where.type,
                            .device_id = where.id,
                            .ndim = static_cast<std::int32_t>(ndim),
                            .code = static_cast<std::uint8_t>(code),
                            .bits = static_cast<std::uint8_t>(8 * itemsize / lanes),
                            .lanes = static_cast<std::uint16_t>(lanes),
                            .shape = made->dimensions.data(),
                            .strides = made->dimensions.data() + ndim};
  made->header.manager = made.get();
  made->header.deleter = managed<Tensor>::destroy;
  if constexpr (std::is_same_v<Tensor, versioned_tensor>) {
    made->header.version = {major_version, minor_version};
    made->header.flags = flags | (array.readonly ? flag::read_only : 0);
  } else if (array.readonly) {
    fail(failure::buffer,
         "a legacy DLPack capsule cannot mark memory as read-only; ask for "
         "max_version=(1, 0) or a copy");
  }
  ref capsule =
      steal(PyCapsule_New(&made->header, Tensor::capsule_name, managed<Tensor>::destroy_unused));
  std::ignore = made.release();
  return capsule;
}

dl_device read_pair(PyObject* object, const char* what) {
  ssize_array pair;
  read_dimensions(object, what, pair);
  if (pair.size() != 2 || !std::in_range<int>(pair[0]) || !std::in_range<int>(pair[1])) {
    fail(failure::value, what, " must be two small integers, not ", tuple_text(pair));
  }
  return {static_cast<int>(pair[0]), static_cast<int>(pair[1])};
}

bool can_allocate_on(dl_device where) {
  if (where.id < 0) return false;
  if (where.type != device_type::cuda) return where == dl_device{device_type::cpu, 0};
  return without_gil([&](cancel_token&) {
    gpu_platform* const gpus = back_ends.gpus_if_present();
    return gpus && where.id < gpus->count();
  });
}

// Makes a C-ordered copy on that device, and waits for it. `copy` is set to describe it.
intrusive_ptr<memory_owner> copy_for(memory_object& self, dl_device where, view& copy) {
  const bool to_gpu = where.type == device_type::cuda;
  if (!can_allocate_on(where)) {
    fail(failure::buffer, "cannot export to DLPack device (", where.type, ", ", where.id, ")");
  }
  copy.type = self.array.type;
  copy.shape = self.array.shape;
  copy.kind = to_gpu ? memory_kind::device : memory_kind::pageable;
  allocation memory = without_gil([&](cancel_token& stop) {
    return device_at(to_gpu ? where.id : cpu_ordinal).allocate(copy.kind, self.array.nbytes, stop);
  });
  copy.ordinal = static_cast<std::int16_t>(to_gpu ? where.id : cpu_ordinal);
  copy.data = memory.start;
  copy.measure();
  read_into(self, {&copy, memory.owner});
  if (memory.owner) memory.owner->note_export();
  open_to_peers(copy);
  return std::move(memory.owner);
}

ref export_dlpack(memory_object& self, PyObject* stream_number, PyObject* max_version,
                  PyObject* wanted_device, PyObject* copy) {
  self.locate_gpu();
  self.check_has_address(failure::buffer);
  dlpack_type(self.array.type);
  const bool versioned = max_version != Py_None && read_pair(max_version, "max_version").type >= 1;
  const dl_device where =
      wanted_device == Py_None ? usual_device(self.array) : read_pair(wanted_device, "dl_device");
  const std::ptrdiff_t number = stream_number == Py_None ? 1 : to_ssize(stream_number, "stream");
  const bool has_streams =
      where.type == device_type::cuda || where.type == device_type::cuda_managed;
  if (has_streams && (number == 0 || number < -1)) {
    fail(failure::value, "stream=", number, " is not allowed: use 1 or 2 for a default stream");
  }
  const auto finish = [&](const view& array, intrusive_ptr<memory_owner> owner,
                          std::uint64_t flags) {
    return versioned ? make_capsule<versioned_tensor>(array, std::move(owner), where, flags)
                     : make_capsule<legacy_tensor>(array, std::move(owner), where, flags);
  };

  const bool in_place = can_export_as(self.array, where);
  if (copy == Py_None ? !in_place : is_true(copy)) {
    view copied;
    intrusive_ptr<memory_owner> owner = copy_for(self, where, copied);
    return finish(copied, std::move(owner), flag::copied);
  }
  if (!in_place) fail(failure::buffer, "that dl_device needs a copy, and copy is False");
  export_order order{.wanted = number != -1};
  if (has_streams && order.wanted)
    order.consumer = check_handle(static_cast<stream_handle>(number));
  return finish(self.array, self.begin_export(order).owner, 0);
}

ref dlpack_device_of(memory_object& self) {
  self.locate_gpu();
  self.check_has_address(failure::buffer);
  const dl_device where = usual_device(self.array);
  return tuple_of(where.type, where.id);
}

}  // namespace

PyMethodDef dlpack_method() noexcept {
  return def<"__dlpack__($self, /, *, stream=None, max_version=None, dl_device=None, copy=None)",
             export_dlpack,
             "A DLPack capsule, ordered after devbuf's queued work on these bytes.">();
}

PyMethodDef dlpack_device_method() noexcept {
  return def<"__dlpack_device__($self, /)", dlpack_device_of,
             "DLPack's (type, id) for this memory.">();
}

}  // namespace devbuf::python
