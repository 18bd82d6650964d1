#include "core/array/view.hpp"

#include "core/base/error.hpp"

namespace devbuf {
namespace {

[[noreturn, gnu::noinline]] void refuse_overflow(const view& array) {
  fail(failure::value, "shape ", tuple_text(array.shape), " with strides ",
       tuple_text(array.strides), " and items of ", array.type.itemsize,
       " bytes overflows the address space");
}

// By NumPy's rule, an axis of length 1 may have any stride.
bool is_dense(const view& array, bool c_order) noexcept {
  const std::size_t ndim = array.shape.size();
  auto expected = static_cast<std::ptrdiff_t>(array.type.itemsize);
  for (std::size_t step = 0; step < ndim; ++step) {
    const std::size_t i = c_order ? ndim - 1 - step : step;
    if (array.shape[i] != 1 && array.strides[i] != expected) return false;
    expected *= array.shape[i];
  }
  return true;
}

void check_reach(const view& array) {
  auto above = static_cast<std::ptrdiff_t>(array.type.itemsize);
  std::ptrdiff_t below = 0;
  for (std::size_t i = 0; i < array.shape.size(); ++i) {
    std::ptrdiff_t reach = 0;
    if (__builtin_mul_overflow(array.shape[i] - 1, array.strides[i], &reach) ||
        (reach < 0 ? __builtin_sub_overflow(below, reach, &below)
                   : __builtin_add_overflow(above, reach, &above))) {
      refuse_overflow(array);
    }
  }
  std::ptrdiff_t end = 0;
  if (array.data < static_cast<address>(below) || __builtin_add_overflow(array.data, above, &end)) {
    refuse_overflow(array);
  }
}

}  // namespace

void view::measure() {
  const std::size_t ndim = shape.size();
  const bool implied = strides.empty();
  if (implied) strides.resize(ndim);
  if (strides.size() != ndim) {
    fail(failure::value, "shape ", tuple_text(shape), " and strides ", tuple_text(strides),
         " differ in length");
  }
  auto size = static_cast<std::ptrdiff_t>(type.itemsize);
  bool empty = size == 0;
  for (std::size_t i = ndim; i-- > 0;) {
    if (shape[i] < 0) fail(failure::value, "shape ", tuple_text(shape), " has a negative extent");
    if (implied) strides[i] = size;
    if (shape[i] == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(size, shape[i], &size)) {
      refuse_overflow(*this);
    }
  }
  nbytes = empty ? 0 : static_cast<std::size_t>(size);
  c_contiguous = empty || implied || is_dense(*this, true);
  f_contiguous = empty || (ndim < 2 ? c_contiguous : is_dense(*this, false));
  if (empty) return;
  if (data == 0) fail(failure::value, "the data pointer is null, for ", nbytes, " bytes");
  check_reach(*this);
}

extent view::strided_span() const noexcept {
  extent covered{data, data + type.itemsize};
  for (std::size_t i = 0; i < shape.size(); ++i) {
    const std::ptrdiff_t reach = (shape[i] - 1) * strides[i];
    (reach < 0 ? covered.low : covered.high) += static_cast<address>(reach);
  }
  return covered;
}

[[gnu::noinline]] std::string tuple_text(const ssize_array& values) {
  std::string text = "(";
  for (const std::ptrdiff_t value : values) text += concat(text.size() > 1 ? ", " : "", value);
  return text + (values.size() == 1 ? ",)" : ")");
}

}  // namespace devbuf
