#include <cfloat>
#include <cmath>
#include <cstring>

#include "core/array/number.hpp"
#include "core/host_copy/host_bytes.hpp"
#include "core/plan/checks.hpp"
#include "python/ops/operand.hpp"

namespace devbuf::python {
namespace {

// Asks the destination's library to round a value. Some releases of PyTorch and ml_dtypes round to
// a narrow float by way of float32 and others directly, which differs for a few values. The result
// is null if that library is not loaded.
ref round_by_library(const view& dst, double value) {
  const ref name = to_python(dtype_name(dst.type));
  if (dst.rounds == rounding::numpy) {
    const ref numpy = loaded_module("numpy");
    if (!numpy || !loaded_module("ml_dtypes") || dst.type.kind != element::extension) return {};
    const ref wide = call(attribute(numpy.get(), "array").get(), to_python(value).get());
    return call(attribute(wide.get(), "astype").get(), name.get());
  }
  const ref torch = loaded_module("torch");
  if (!torch) return {};
  const ref keywords = steal(PyDict_New());
  set_item(keywords, "dtype", attribute(torch.get(), name.get()));
  set_item(keywords, "device", "cpu");
  const ref full = attribute(torch.get(), "full");
  const ref arguments = tuple_of(tuple_of(), value);
  return steal_from([&] { return PyObject_Call(full.get(), arguments.get(), keywords.get()); });
}

[[gnu::noinline]] void read_real(double value, const view& dst, pattern& out) {
  encode_real(out, dst.type, value, dst.rounds);
  if (dst.type.itemsize > 2 || std::fabs(value) > FLT_MAX || static_cast<float>(value) == value)
    return;
  pattern twice;
  encode_real(twice, dst.type, static_cast<float>(value), dst.rounds);
  if (std::memcmp(twice.data(), out.data(), out.width()) == 0) return;
  if (const ref rounded = round_by_library(dst, value)) {
    const ref exact = steal_from([&] { return PyNumber_Float(rounded.get()); });
    encode_real(out, dst.type, PyFloat_AsDouble(exact.get()), dst.rounds);
  }
}

void read_integer(PyObject* value, const view& dst, pattern& out) {
  int overflow = 0;
  const long number = PyLong_AsLongAndOverflow(value, &overflow);
  if (overflow == 0) [[likely]] {
    const auto bits = static_cast<std::uint64_t>(number);
    // A container of raw bytes that calls them int8 takes either reading.
    if (bits <= UINT8_MAX && (dst.untyped || dst.type == dtype{}))
      return out.assign(static_cast<std::uint8_t>(bits));
    return encode_integer(out, dst.type, number < 0, number < 0 ? -bits : bits, dst.rounds);
  }
  if (takes_reals(dst.type)) {
    const double real = PyLong_AsDouble(value);
    if (!PyErr_Occurred()) return encode_real(out, dst.type, real, dst.rounds);
  } else {
    const std::uint64_t large = PyLong_AsUnsignedLongLong(value);
    if (!PyErr_Occurred()) return encode_integer(out, dst.type, false, large, dst.rounds);
  }
  fail(failure::overflow, "the int is out of range for ", dtype_name(dst.type));
}

[[gnu::noinline]] void read_exported_pattern(state& module, PyObject* value, const view& dst,
                                             pattern& out) {
  view described;
  imported got{described, {}};
  const auto ours = as_memory(module, value);
  intrusive_ptr<memory_owner> owner;
  if (ours) {
    ours->locate_gpu();
  } else {
    import_foreign(module, value, got);
  }
  const view& bytes = ours ? ours->array : described;
  if (bytes.kind == memory_kind::device || bytes.kind == memory_kind::unknown_gpu) {
    fail(failure::type, "the value must be in host memory");
  }
  check_value_type(dst, bytes);
  check_pattern_width(bytes.nbytes);
  if (ours) owner = ours->begin_export({}).owner;
  std::byte* const to = out.reset(bytes.nbytes);
  if (bytes.c_contiguous) {
    std::memcpy(to, host_pointer(bytes.data), bytes.nbytes);
  } else {
    copy_strided({address_of(to), bytes.nbytes, {}}, strided_layout::over(bytes), 0, bytes.nbytes,
                 stores::cached);
  }
}

}  // namespace

void read_fill_value(state& module, PyObject* value, const view& dst, pattern& out) {
  // Buffers come before numbers, since np.float64 is a float too.
  if (PyBytes_CheckExact(value)) {
    read_pattern(PyBytes_AsString(value), static_cast<std::size_t>(Py_SIZE(value)), out);
  } else if (!PyLong_CheckExact(value) && PyObject_CheckBuffer(value) != 0 &&
             !PyUnicode_Check(value)) {
    read_exported_pattern(module, value, dst, out);
  } else if (PyLong_CheckExact(value) || PyLong_Check(value)) {
    read_integer(value, dst, out);
  } else if (PyFloat_Check(value)) {
    read_real(PyFloat_AsDouble(value), dst, out);
  } else if (PyComplex_Check(value)) {
    encode_complex(out, dst.type, PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value),
                   dst.rounds);
  } else {
    refuse_type("the value", "a number, or bytes or another buffer", value);
  }
  fit_pattern(dst, out);
}

}  // namespace devbuf::python
