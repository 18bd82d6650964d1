// Protects the PyTorch tensors among the operands of a call from C, without the GIL.
#pragma once

#include "python/torch/tensors.hpp"

namespace devbuf::python {

// The tensors of one call, or of a prepared batch. A batch's never change once it is made.
class c_tensors {
 public:
  // `described_on` is null unless describe() named that stream's side streams to the allocator.
  void add(role side, held_export& tensor, const intrusive_ptr<stream>& described_on) {
    if (described_on && described_on.get() != described_on_.get()) described_on_ = described_on;
    // Without the version's field this would need the GIL, so describe() demands hold=False.
    if (side == role::destination && tensor.layout.version_index != 0)
      written_.push_back(intrusive_ptr<held_export>::retain(&tensor));
  }

  // Tells autograd of the destinations, calls `queue()`, and puts the side streams that the
  // allocator knows behind the queued work.
  template <class Queue>
  [[gnu::noinline]] void run(const stream_choice& choice, const Queue& queue) const {
    for (const intrusive_ptr<held_export>& each : written_) raise_version(*each);
    queue();
    if (described_on_ && choice.given())
      choice.resolve(described_on_->home.ordinal)->streams_to_record(true, false);
  }

 private:
  small_vector<intrusive_ptr<held_export>, 2> written_;
  intrusive_ptr<stream> described_on_;
};

}  // namespace devbuf::python
