#include "python/ops/item_list.hpp"

#include <cstring>

#include "core/base/tuning.hpp"

namespace devbuf::python {

bool is_iterable(PyObject* object) {
  return !PyUnicode_Check(object) &&
         (PySequence_Check(object) != 0 ||
          optional_attribute(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__iter__"));
}

item_list::item_list(state& module, PyObject* iterable, const char* name)
    : module_(module), iterable_(iterable), name_(name) {
  const bool is_list = PyList_CheckExact(iterable);
  if (is_list || PyTuple_CheckExact(iterable)) [[likely]] {
    const object_guard guard(is_list ? iterable : nullptr);
    const Py_ssize_t count = Py_SIZE(iterable);
    check_piece_count(static_cast<std::size_t>(count));
    items_.reserve(static_cast<std::size_t>(count));
    const auto get = is_list ? PyList_GetItem : PyTuple_GetItem;
    for (Py_ssize_t i = 0; i < count; ++i) items_.emplace_back(ref::borrow(get(iterable, i)));
  } else if (is_operand(module, iterable)) {
    items_.emplace_back(ref::borrow(iterable));
  } else {
    iterate();
  }
}

void item_list::iterate() {
  if (!is_iterable(iterable_))
    refuse_type(name_, "an operand or an iterable of operands", iterable_);
  try {
    for_each_item(iterable_, [&](ref item) { items_.push_back(std::move(item)); });
  } catch (...) {
    rethrow_at(name_, items_.size());
  }
}

std::size_t item_list::size_if_joined() const noexcept {
  if (size() < tuning.joined_pieces_min) return 0;
  std::size_t total = 0;
  for (const ref& item : items_) {
    if (!PyBytes_CheckExact(item.get())) return 0;
    total += static_cast<std::size_t>(Py_SIZE(item.get()));
  }
  return total <= std::min(size() * tuning.joined_piece_max, tuning.joined_bytes_max) ? total : 0;
}

void item_list::join_into(std::byte* out) const noexcept {
  for (const ref& item : items_) {
    const auto bytes = static_cast<std::size_t>(Py_SIZE(item.get()));
    std::memcpy(std::exchange(out, out + bytes), PyBytes_AsString(item.get()), bytes);
  }
}

void item_list::compare_with_iterable() const {
  const std::size_t changed = PyList_CheckExact(iterable_) ? first_change() : no_change;
  for (std::size_t i = 0; i < std::min(size(), changed); ++i) {
    const guarded buffer(as_if<buffer_object>(module_, items_[i].get()));
    if (buffer && buffer->closed) refuse_piece(name_, i, ": the Buffer is closed");
  }
  if (changed != no_change)
    refuse_piece(name_, changed, ": the list changed while it was being read");
}

std::size_t item_list::first_change() const noexcept {
  const object_guard guard(iterable_);
  const auto length = static_cast<std::size_t>(Py_SIZE(iterable_));
  std::size_t i = 0;
  while (i < std::min(length, size()) &&
         PyList_GetItem(iterable_, static_cast<Py_ssize_t>(i)) == items_[i].get()) {
    ++i;
  }
  return i == length && i == size() ? no_change : i;
}

}  // namespace devbuf::python
