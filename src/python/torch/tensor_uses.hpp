// Keeps PyTorch from reusing a GPU tensor's bytes while devbuf's work on them is still queued.
#pragma once

#include "python/protocols/imported.hpp"

namespace devbuf::python {

// PyTorch's allocator assumes that a freed block was last used on the stream that allocated it,
// unless record_stream() has named others. It records an event on those when the block is freed,
// which can be at any later time, so we name only streams that are never destroyed.
//
// Every call repeats record_stream(), even for a reused Array. The allocator forgets the streams
// when the block is freed, and a storage that is freed and resized back often gets the same
// address, which we cannot tell from its never having moved.
//
// The class collects one call's tensors. It lives on the calling thread's stack, and needs the GIL.
class tensor_uses {
 public:
  // `even_on_own_stream` is for calls that may become jobs, which run on another stream.
  void add(held_export& tensor, int ordinal, consumer user, bool even_on_own_stream) {
    if (ordinal != own_stream_gpu_) consider(tensor, ordinal, user, even_on_own_stream);
  }

  bool empty() const noexcept { return tensors_.empty(); }
  bool all_on_own_stream() const noexcept { return !elsewhere_; }

  // Calls record_stream() with on.streams_to_record(). They follow the work that `on` has so far.
  void tell_allocator(state& module, stream& on, bool queued, bool in_jobs);

  // tell_allocator() for the end of a plain call. After a failure, the Python error stays set.
  void tell_after_call(state& module, const stream_choice& choice);
  void tell_after_failure(state& module, const stream_choice& choice) noexcept;

  // tell_allocator() for the work that a call has queued so far.
  void tell_during_call(state& module, const stream_choice& choice);

 private:
  void consider(held_export& tensor, int ordinal, consumer user, bool even_on_own_stream);
  void tell(state& module, std::span<const stream_handle> handles, int ordinal);

  small_vector<intrusive_ptr<held_export>, 2> tensors_;
  int ordinal_ = cpu_ordinal;         // the GPU of the first tensor
  int own_stream_gpu_ = cpu_ordinal;  // a GPU whose tensors need no record_stream()
  bool elsewhere_ = false;
  bool recorded_during_call_ = false;
};

}  // namespace devbuf::python
