// A snapshot of an iterable's items. Reading an operand can run Python code that changes the
// iterable, so the snapshot is taken first.
#pragma once

#include "core/plan/checks.hpp"
#include "python/ops/operand.hpp"

namespace devbuf::python {

// One list argument of a call, as the `List` that core/ops/batches.hpp takes. It needs the GIL.
class item_list : immovable {
 public:
  // A lone operand counts as one item. `name` is the argument's.
  item_list(state& module, PyObject* iterable, const char* name);

  std::size_t size() const noexcept { return items_.size(); }
  PyObject* operator[](std::size_t i) const noexcept { return items_[i].get(); }
  const char* name() const noexcept { return name_; }

  // Adds item i to the request, and returns its view. An error names the item.
  [[gnu::always_inline]] const view& add_to(request& work, operand_reader& reader, role side,
                                            std::size_t i) const {
    constexpr std::size_t items_per_signal_check = 1 << 14;
    if ((i + 1) % items_per_signal_check == 0) [[unlikely]]
      reader.check_signals();
    try {
      const view& array = reader.add(work, side, items_[i].get());
      if (side == role::destination) check_destination(array);
      return array;
    } catch (...) {
      rethrow_at(name_, i);
    }
  }

  // The items' total size if they are all `bytes`, and quicker to join than to plan. Otherwise 0.
  std::size_t size_if_joined() const noexcept;
  void join_into(std::byte* out) const noexcept;

  // Throws a ValueError if an operand's own code has changed the list or closed one of its items.
  void check_unchanged(const operand_reader& reader) const {
    if (reader.ran_python()) compare_with_iterable();
  }
  void compare_with_iterable() const;

 private:
  static constexpr std::size_t no_change = SIZE_MAX;

  void iterate();
  // Where the list now differs from the snapshot.
  std::size_t first_change() const noexcept;

  state& module_;
  PyObject* iterable_;
  const char* name_;
  small_vector<ref, 128> items_;
};

// Calls `visit(item)` for each item of any iterable. So that an endless one cannot hang the call,
// it refuses more than most_pieces items beyond the `expected` ones.
template <class Visit>
void for_each_item(PyObject* iterable, Visit visit, std::size_t expected = 0) {
  const ref iterator = steal_from([&] { return PyObject_GetIter(iterable); });
  for (std::size_t count = 1;; ++count) {
    ref item = ref::adopt(park_on_exit([&] { return PyIter_Next(iterator.get()); }));
    if (!item) break;
    if (count > expected) check_piece_count(count - expected);
    visit(std::move(item));
  }
  if (PyErr_Occurred()) throw python_error{};
}

bool is_iterable(PyObject* object);

}  // namespace devbuf::python
