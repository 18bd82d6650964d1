// Turns any operand into a description and a hold, trying each protocol in turn.
#pragma once

#include "python/memory_object.hpp"

namespace devbuf::python {

// Describes an object that is not a Buffer or an Array. It can run any Python code.
void import_foreign(state& module, PyObject* object, imported& out);

bool is_operand(state& module, PyObject* object);

// Adds operands to one request, holding each as soon as it is described: describing the next can
// run code that closes this one.
class operand_reader {
 public:
  operand_reader(state& module, request& work, const stream_choice& choice) noexcept
      : module_(module), work_(work), choice_(choice) {}

  // The result is valid until the next operand on that side, while the caller holds the object.
  [[gnu::always_inline]] const view& add(role side, PyObject* object) {
    memory_object* const ours = as_memory(module_, object);
    if (!ours || ours->query.by != producer_query::way::none)
      return add_foreign(side, object, ours);
    ours->check_open();
    add_view(side, ours->array, ours->keep.get());
    return ours->array;
  }

  void reserve(role side, std::size_t count) { work_.regions(side).reserve(count); }

  // The caller will not keep the objects alive until the request is done.
  void hold_everything() noexcept { lend_constants_ = false; }

  // Whether any operand's own code has run.
  bool ran_python() const noexcept { return ran_python_; }

 private:
  [[gnu::always_inline]] void add_view(role side, const view& array, owner* keep) {
    if (work_.shape == request::form::blocks) [[unlikely]]
      return add_blocks(side, array, keep);
    work_.add(side, array, keep);
  }
  void add_blocks(role side, const view& array, owner* keep);
  const view& add_foreign(role side, PyObject* object, memory_object* ours);

  state& module_;
  request& work_;
  const stream_choice& choice_;
  bool lend_constants_ = true;
  bool ran_python_ = false;
  std::optional<view> scratch_[2];
};

// Hands the request over, without the GIL.
[[gnu::always_inline]] inline void run(request& work, const stream_choice& choice) {
  without_gil([&](interrupter& stop) { perform(work, choice, stop); });
}

// Copies an object's bytes into new memory of the same size, and waits.
void read_into(memory_object& source, const view& dst, owner* keep);

}  // namespace devbuf::python
