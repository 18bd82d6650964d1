// Turns any Python operand into a view and a hold.
#pragma once

#include <optional>

#include "core/base/tuning.hpp"
#include "core/ops/operations.hpp"
#include "core/plan/checks.hpp"
#include "python/importer/importer.hpp"
#include "python/objects/memory_object.hpp"
#include "python/torch/call_tensors.hpp"

namespace devbuf::python {

bool is_operand(state& module, PyObject* object);

// Describes one call's operands, one after another, with the GIL. Each is held as soon as it is
// described, since describing the next can run code that closes it.
class operand_reader {
 public:
  operand_reader(state& module, const stream_choice& choice) noexcept
      : module_(module), choice_(choice) {}

  // The view is valid until the next operand on that side, while the caller holds the object.
  [[gnu::always_inline]] operand read(role side, PyObject* object) {
    if (const auto ours = as_memory(module_, object); ours && ours->is_plain())
      return {&ours->array, ours->owner};
    return read_foreign(side, object);
  }

  // Like read(), but adds the operand to a request.
  [[gnu::always_inline]] const view& add(request& work, role side, PyObject* object) {
    if (const auto ours = as_memory(module_, object); ours && ours->is_plain()) {
      work.add(side, ours->array, ours->owner.get());
      return ours->array;
    }
    if (can_borrow(object)) {
      const view& bytes = borrow_bytes(side, object);
      work.add(side, bytes, nullptr);
      return bytes;
    }
    return add_foreign(work, side, object);
  }

  // Prepares one use of a Buffer or Array for which is_plain() is false: checks its tensor, adds
  // that to tensors(), and returns its producer's stream.
  std::optional<stream_handle> begin_use(role side, memory_object& ours);

  // Call this if the request will outlive the call, so that even short bytes objects are held.
  void hold_everything() noexcept { borrowing_ = false; }

  // Whether any Python code may have run, on this thread or on another.
  bool ran_python() const noexcept { return ran_python_; }

  // An operand's own code may have freed a tensor that was read before it.
  [[gnu::always_inline]] void check_tensors() {
    if (has_tensors()) [[unlikely]]
      tensors().check_unmoved();
  }
  void check_unchanged(const request& /*work*/) {
    if (ran_foreign_code_) check_tensors();
  }

  // Raises the versions of destination tensors, for autograd. run() does so itself.
  [[gnu::always_inline]] void raise_versions() {
    if (has_tensors()) [[unlikely]]
      tensors().raise_versions();
  }

  // Runs Python's signal handlers, so that Ctrl-C ends the reading of a long list.
  void check_signals() {
    ran_foreign_code_ = ran_python_;  // a handler could free a tensor, if any has been read
    check(park_on_exit(PyErr_CheckSignals));
  }

  // Calls `queue(cancel token)` without the GIL.
  template <class Queue>
  [[gnu::always_inline]] void run(const Queue& queue) {
    if (has_tensors()) [[unlikely]]
      return tensors().run(queue);
    without_gil(queue);
  }
  [[gnu::always_inline]] void perform_request(request& work) {
    run([&](cancel_token& stop) { perform(work, choice_, stop); });
  }

  call_tensors& tensors() noexcept {
    std::optional<call_tensors>& all = foreign().tensors;
    return all ? *all : all.emplace(module_, choice_);
  }

 private:
  // What only other libraries' operands need.
  struct foreign_state {
    foreign_state() noexcept {}  // NOLINT(modernize-use-equals-default): that would clear it all
    view described[2];
    std::optional<call_tensors> tensors;
    current_stream cached_stream;
  };

  foreign_state& foreign() noexcept { return foreign_ ? *foreign_ : foreign_.emplace(); }
  bool has_tensors() noexcept { return foreign_ && foreign_->tensors; }
  view& described(role side) noexcept {
    return foreign().described[static_cast<std::size_t>(side)];
  }

  // A short bytes object is always read before the call returns, so it needs no hold.
  bool can_borrow(PyObject* object) const noexcept {
    return PyBytes_CheckExact(object) && borrowing_ &&
           std::cmp_less_equal(Py_SIZE(object), tuning.borrowed_bytes_max);
  }

  [[gnu::always_inline]] const view& borrow_bytes(role side, PyObject* object) {
    view& array = described(side);
    if (!array.immutable) array.reset();
    describe_bytes(object, array);
    return array;
  }

  void add_tensor(role side, held_export& tensor, const view& array, bool held);
  operand read_foreign(role side, PyObject* object);
  const view& add_foreign(request& work, role side, PyObject* object);

  state& module_;
  const stream_choice& choice_;
  bool borrowing_ = true;
  bool ran_python_ = false;
  bool ran_foreign_code_ = false;
  std::optional<foreign_state> foreign_;
};

// Copies an object's bytes into new memory of the same size, and waits.
void read_into(memory_object& source, operand dst);

// Copies an object's bytes into a new bytes object.
ref bytes_of(memory_object& source);

// Reads an index list of copy_blocks: a host array of any integer type, or an iterable of ints.
void read_indices(state& module, PyObject* object, const char* name, ssize_array& out);

// Reads the value of a fill, in its shortest form, having checked it against the destination.
void read_fill_value(state& module, PyObject* value, const view& dst, pattern& out);

}  // namespace devbuf::python
