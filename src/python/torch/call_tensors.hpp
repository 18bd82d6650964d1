// Protects the PyTorch tensors among the operands of one call from Python.
#pragma once

#include "core/base/workers.hpp"
#include "python/binding/gil.hpp"
#include "python/torch/tensor_uses.hpp"

namespace devbuf::python {

// Raises the versions of the tensors that are written. And since a signal handler or a progress
// callback may free any of them, it keeps devbuf's threads off their bytes while such code runs,
// and looks at them afterwards. It lives on the calling thread's stack, and needs the GIL.
class call_tensors final : public interlude_guard {
 public:
  call_tensors(state& module, const stream_choice& choice) noexcept
      : module_(module), choice_(choice) {}

  void add(role side, held_export& tensor, const view& array) {
    tensors_.emplace_back(intrusive_ptr<held_export>::retain(&tensor), side);
    on_host_ = on_host_ || array.kind != memory_kind::device;
  }

  // Throws a ValueError if any tensor's bytes have been freed or moved.
  void check_unmoved() const;

  // Call this once the call has passed its checks.
  void raise_versions() const;

  // Calls `queue(cancel token)` without the GIL, and protects the work that it leaves on tensors.
  template <class Queue>
  [[gnu::noinline]] void run(const Queue& queue) {
    raise_versions();
    outer_ = task_group::innermost();
    try {
      without_gil(queue, this);
    } catch (...) {
      if (!uses.empty()) uses.tell_after_failure(module_, choice_);
      throw;
    }
    if (!uses.empty() && choice_.given()) uses.tell_after_call(module_, choice_);
  }

  tensor_uses uses;

 private:
  struct entry {
    intrusive_ptr<held_export> tensor;
    role side;
  };

  void pause() noexcept override;
  void before_python() override;
  void resume() override;

  state& module_;
  const stream_choice& choice_;
  small_vector<entry, 2> tensors_;
  bool on_host_ = false;               // the CPU may be reading or writing a tensor
  const task_group* outer_ = nullptr;  // of the enclosing call, if this one is nested
};

}  // namespace devbuf::python
