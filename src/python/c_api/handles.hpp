// What the C interface's opaque handles point to.
#pragma once

#include <devbuf/devbuf.h>

#include <memory>

#include "core/ops/held_memory.hpp"
#include "core/ops/prepared_batch.hpp"
#include "python/torch/c_tensors.hpp"

struct devbuf_memory : devbuf::held_memory {
  // The stream given to describe(), if PyTorch's allocator was told of its side streams. We hold it
  // because a stream that is dropped and looked up again gets other side streams.
  devbuf::intrusive_ptr<devbuf::stream> described_on;
};

struct devbuf_stream : devbuf::bound_stream {
  // The Python object that owns a wrapped handle.
  devbuf::intrusive_ptr<devbuf::ref_counted> foreign;
};

struct devbuf_batch {
  devbuf::intrusive_ptr<devbuf::prepared_batch> prepared;
  devbuf::python::c_tensors tensors;
};

namespace devbuf::python::c_api {

// The C caller owns the result, until stream_release().
inline devbuf_stream* new_stream_handle(devbuf_stream contents) {
  return new devbuf_stream(std::move(contents));
}

inline constexpr stream_choice without_stream;

inline const stream_choice& choice_of(const devbuf_stream* given) noexcept {
  return given ? given->choice : without_stream;
}

// Runs the caller's deleter, unless it has been passed on.
class deleter_call {
 public:
  deleter_call(devbuf_deleter deleter, void* context) noexcept
      : deleter_(deleter), context_(context) {}
  deleter_call(deleter_call&& other) noexcept
      : deleter_(std::exchange(other.deleter_, nullptr)), context_(other.context_) {}
  ~deleter_call() { run(); }

  explicit operator bool() const noexcept { return deleter_ != nullptr; }
  void run() noexcept {
    if (deleter_) std::exchange(deleter_, nullptr)(context_);
  }

 private:
  devbuf_deleter deleter_;
  void* context_;
};

// The body of the table's wrap() and wrap_buffer(). Call it without the GIL.
std::unique_ptr<devbuf_memory> wrap_memory(const devbuf_piece* bytes, deleter_call deleter);

}  // namespace devbuf::python::c_api
