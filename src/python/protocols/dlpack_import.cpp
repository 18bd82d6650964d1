#include "python/protocols/dlpack_import.hpp"

#include "python/binding/arguments.hpp"

namespace devbuf::python {
namespace {

using namespace dlpack;

bool has_streams(std::ptrdiff_t type) noexcept {
  return type == device_type::cuda || type == device_type::cuda_managed;
}

void check_device_type(std::ptrdiff_t type) {
  if (!has_streams(type) && type != device_type::cpu && type != device_type::cuda_host) {
    fail(failure::buffer, "DLPack device type ", type, " is neither CPU nor CUDA memory");
  }
}

// The type of elements of under eight bits, each of which has a byte to itself.
[[gnu::noinline]] dtype padded_dtype(const tensor& described) {
  constexpr std::array floats{"float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"};
  const auto nth = static_cast<std::size_t>(described.code - float6_code);
  return extension_type(
      described.code <= 1   ? concat(described.code == 0 ? "int" : "uint", int{described.bits})
      : nth < floats.size() ? floats[nth]
                            : concat(int{described.code}, ".", int{described.bits}),
      1);
}

dtype read_dtype(const tensor& described, std::uint64_t flags) {
  const std::size_t bits =
      (flags & flag::padded) != 0 ? std::max<std::size_t>(described.bits, 8) : described.bits;
  const std::size_t item_bits = bits * described.lanes;
  if (described.bits == 0 || item_bits == 0 || item_bits % 8 != 0) {
    fail(failure::buffer, "DLPack dtype with ", described.bits, " bits and ", described.lanes,
         " lanes is not a whole number of bytes");
  }
  if (described.bits < 8 && described.lanes == 1) return padded_dtype(described);
  const bool nameable =
      described.code == float4_code ? bits == 4 : described.lanes == 1 && bits == described.bits;
  const named_dtype* const known = nameable ? find_dlpack(described.code, item_bits / 8) : nullptr;
  return known ? known->type : dtype{.itemsize = item_bits / 8, .kind = element::opaque};
}

void read_tensor(const tensor& described, std::uint64_t flags, view& array) {
  check_device_type(described.device_type);
  if (described.ndim < 0 || std::cmp_greater(described.ndim, most_dimensions)) {
    fail(failure::value, "DLPack ndim is ", described.ndim, ", and must be 0 to ", most_dimensions);
  }
  if (described.ndim != 0 && !described.shape) fail(failure::value, "DLPack shape is null");
  if (described.device_type == device_type::cuda) {
    if (!std::in_range<std::int16_t>(described.device_id) || described.device_id < 0) {
      fail(failure::value, "DLPack device_id is ", described.device_id);
    }
    array.kind = memory_kind::device;
    array.ordinal = static_cast<std::int16_t>(described.device_id);
  } else if (described.device_type == device_type::cuda_managed) {
    array.kind = memory_kind::unknown_gpu;
  }
  if (described.data &&
      __builtin_add_overflow(address_of(described.data), described.byte_offset, &array.data)) {
    fail(failure::value, "DLPack byte_offset ", described.byte_offset, " overflows the address");
  }
  // If the producer gave us a copy, a write to it would be lost, so that counts as read-only too.
  array.readonly = (flags & (flag::read_only | flag::copied)) != 0;
  array.type = read_dtype(described, flags);
  for (int i = 0; i < described.ndim; ++i) array.shape.push_back(described.shape[i]);
  for (int i = 0; described.strides && i < described.ndim; ++i) {
    std::ptrdiff_t stride = 0;
    // An axis that is never stepped along may have any stride.
    if (__builtin_mul_overflow(described.strides[i], array.type.itemsize, &stride) &&
        described.shape[i] > 1 && std::ranges::count(array.shape, 0) == 0) {
      fail(failure::value, "DLPack strides[", i, "] is ", described.strides[i],
           ", which overflows");
    }
    array.strides.push_back(stride);
  }
  array.measure();
}

[[gnu::noinline]] void read_held(imported& out) {
  if (const legacy_tensor* const legacy = out.owner->legacy) {
    return read_tensor(legacy->described, 0, out.array);
  }
  const versioned_tensor& held = *out.owner->versioned;
  if (held.version.major != major_version) {
    fail(failure::buffer, "DLPack major version ", held.version.major, " is unknown; devbuf reads ",
         major_version);
  }
  read_tensor(held.described, held.flags, out.array);
}

// Takes the capsule's tensor if it is a `Tensor`. Renaming the capsule makes the deleter ours.
template <class Tensor>
bool consume(PyObject* capsule, Tensor*& held) {
  if (PyCapsule_IsValid(capsule, Tensor::capsule_name) == 0) return false;
  held = static_cast<Tensor*>(PyCapsule_GetPointer(capsule, Tensor::capsule_name));
  PyCapsule_SetName(capsule, Tensor::used_name);
  return true;
}

// The `stream` argument for __dlpack__: the stream that the producer must make wait for its work.
// Some producers refuse the per-thread stream and none takes 0, so the legacy stream stands in for
// every default one. An empty result asks for no ordering.
std::optional<stream_handle> stream_to_order(consumer user) {
  if (!user.on) return {};
  const stream_choice& choice = *user.on;
  if (!choice.given() || (choice.known && choice.known->home.ordinal == cpu_ordinal)) {
    return legacy_handle;
  }
  return without_gil([&](cancel_token&) -> std::optional<stream_handle> {
    const intrusive_ptr<stream> ours = choice.resolve();
    if (ours->captured_now()) return {};
    return is_default(ours->backend().handle()) ? legacy_handle : ours->give_out(nullptr);
  });
}

// Calls __dlpack__. `order` is null for host memory, which takes no `stream` argument.
ref request_capsule(state& module, const ref& method, const std::optional<stream_handle>* order) {
  const ref no_args = steal(PyTuple_New(0));
  const ref keywords = steal(PyDict_New());
  const auto invoke = [&] { return PyObject_Call(method.get(), no_args.get(), keywords.get()); };
  if (order) {
    const ref handle = *order ? to_python(**order) : to_python(-1);
    check(PyDict_SetItem(keywords.get(), module[word::stream], handle.get()));
  }
  check(PyDict_SetItem(keywords.get(), module[word::max_version],
                       tuple_of(int{major_version}, int{minor_version}).get()));
  PyObject* const capsule = park_on_exit(invoke);
  if (capsule || !PyErr_ExceptionMatches(PyExc_TypeError)) return steal(capsule);
  PyErr_Clear();  // a producer from before version 1
  check(PyDict_DelItem(keywords.get(), module[word::max_version]));
  return steal_from(invoke);
}

[[gnu::noinline]] stream_handle current_torch_stream(int ordinal) {
  const ref cuda = steal_from([] { return PyImport_ImportModule("torch.cuda"); });
  const ref current = call_method(cuda.get(), "current_stream", to_python(ordinal).get());
  return check_handle(to_address(attribute(current.get(), "cuda_stream").get(), "a stream handle"));
}

bool reports_streams(state& module, PyObject* object) {
  const ref method = optional_attribute(object, module[word::dunder_dlpack_device]);
  if (!method) return false;
  ssize_array where;
  read_dimensions(call(method.get()).get(), "the result of __dlpack_device__", where);
  if (where.size() != 2) fail(failure::value, "__dlpack_device__ must return (type, id)");
  check_device_type(where[0]);
  return has_streams(where[0]);
}

}  // namespace

const exchange_api* find_exchange_api(const ref& capsule) noexcept {
  if (!capsule || PyCapsule_IsValid(capsule.get(), exchange_api::capsule_name) == 0) return nullptr;
  const auto* api = static_cast<const exchange_api*>(
      PyCapsule_GetPointer(capsule.get(), exchange_api::capsule_name));
  while (api && api->version.major > major_version) api = api->older;
  const bool usable =
      api && api->version.major == major_version && api->from_object && api->current_stream;
  return usable ? api : nullptr;
}

stream_handle current_stream_of(const exchange_api* api, int ordinal, consumer user) {
  if (user.cached && user.cached->api == api && user.cached->ordinal == ordinal) {
    return user.cached->handle;
  }
  void* raw = nullptr;
  if (api)
    check(park_on_exit([&] { return api->current_stream(device_type::cuda, ordinal, &raw); }));
  const stream_handle handle = api ? address_of(raw) : current_torch_stream(ordinal);
  if (user.cached) *user.cached = {api, ordinal, handle};
  return handle;
}

void import_by_exchange_api(PyObject* object, const type_hints& hints, imported& out) {
  const exchange_api& api = *hints.exchange;
  tensor described{};
  // Borrowing is quicker, but gives no flags and no hold. That suits a plain PyTorch tensor, which
  // is never read-only, and whose storage our caller will hold.
  if (hints.torch && !hints.custom_tensor && api.borrow_from_object) {
    check(park_on_exit([&] { return api.borrow_from_object(object, &described); }));
    read_tensor(described, 0, out.array);
    out.owner = held_export::make(object);
  } else {
    out.owner = held_export::make();
    versioned_tensor* held = nullptr;
    check(park_on_exit([&] { return api.from_object(object, &held); }));
    if (!held) fail(failure::value, "the DLPack exchange table gave a null tensor");
    out.owner->versioned = held;
    read_held(out);
    described = held->described;
  }
  if (!has_streams(described.device_type)) return;
  out.query = {.by = producer_query::way::current_stream, .exchange = &api};
  if (out.user.on) out.producer = current_stream_of(&api, described.device_id, out.user);
}

void import_capsule(PyObject* capsule, imported& out) {
  out.owner = held_export::make();
  if (!consume(capsule, out.owner->versioned) && !consume(capsule, out.owner->legacy)) {
    if (!PyCapsule_CheckExact(capsule))
      refuse_type("the result of __dlpack__", "a capsule", capsule);
    const char* const name = PyCapsule_GetName(capsule);
    fail(failure::value, "a capsule named '", name ? name : "",
         "' is not an unused DLPack capsule; each can be used once");
  }
  read_held(out);
}

bool import_by_dlpack(state& module, PyObject* object, const type_hints& hints, imported& out) {
  const ref method = optional_attribute(object, module[word::dunder_dlpack]);
  if (!method) return false;
  const bool streams = reports_streams(module, object);
  std::optional<stream_handle> order = streams ? stream_to_order(out.user) : std::nullopt;
  if (hints.jax && !order) order = legacy_handle;  // JAX would take -1 for a stream handle
  import_capsule(request_capsule(module, method, streams ? &order : nullptr).get(), out);
  out.array.readonly = out.array.readonly || hints.jax;
  if (out.array.kind == memory_kind::unknown_host) return true;
  out.query = {.by = producer_query::way::dlpack};
  // A producer that is given no stream orders the legacy one.
  if (out.user.on) out.producer = streams ? order : legacy_handle;
  return true;
}

std::optional<stream_handle> order_by_dlpack(state& module, PyObject* object, consumer user) {
  const std::optional<stream_handle> order = stream_to_order(user);
  if (order) request_capsule(module, attribute(object, module[word::dunder_dlpack]), &order);
  return order;
}

}  // namespace devbuf::python
