#include "python/torch/call_tensors.hpp"

#include "python/torch/tensors.hpp"

namespace devbuf::python {

void call_tensors::check_unmoved() const {
  for (const entry& each : tensors_) check_tensor(*each.tensor);
}

void call_tensors::raise_versions() const {
  for (const entry& each : tensors_) {
    if (each.side == role::destination) raise_version(*each.tensor);
  }
}

void call_tensors::pause() noexcept {
  if (on_host_) task_group::pause_within(outer_);
}

// Work on a GPU cannot be paused, so PyTorch's allocator must wait for it instead.
void call_tensors::before_python() {
  if (!uses.empty()) uses.tell_during_call(module_, choice_);
}

void call_tensors::resume() {
  check_unmoved();
  if (on_host_) task_group::resume_within(outer_);
}

}  // namespace devbuf::python
