// What the C interface's opaque handles point to.
#pragma once

#include <devbuf/devbuf.h>

#include <memory>

#include "core/ops/prepared_batch.hpp"
#include "core/stream/held_memory.hpp"
#include "python/protocols/held_export.hpp"

namespace devbuf::python::c_api {

// The tensors among a call's destinations.
class written_tensors {
 public:
  // describe() accepts a tensor whose version takes the GIL only if it has hold=False.
  void add(held_export& tensor) {
    if (tensor.layout.version_index != 0)
      tensors_.push_back(intrusive_ptr<held_export>::retain(&tensor));
  }

  void raise_versions() const {
    for (const intrusive_ptr<held_export>& each : tensors_) each->raise_version();
  }

 private:
  small_vector<intrusive_ptr<held_export>, 2> tensors_;
};

}  // namespace devbuf::python::c_api

struct devbuf_memory : devbuf::held_memory {
  devbuf::python::held_export* tensor = nullptr;  // as in a memory_object
  // The stream whose lasting streams PyTorch's allocator was told of. It would take others after
  // being dropped and looked up again.
  devbuf::intrusive_ptr<devbuf::stream> told;
};

struct devbuf_stream : devbuf::bound_stream {
  // The Python object that owns a wrapped handle.
  devbuf::intrusive_ptr<devbuf::ref_counted> foreign;
};

struct devbuf_batch {
  devbuf::intrusive_ptr<devbuf::prepared_batch> prepared;
  devbuf::intrusive_ptr<devbuf::stream> told;  // as in a devbuf_memory
  devbuf::python::c_api::written_tensors written;
};

namespace devbuf::python::c_api {

// The caller owns it, until stream_release().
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

// Without the GIL.
std::unique_ptr<devbuf_memory> wrap_memory(const devbuf_piece* bytes, deleter_call deleter);

}  // namespace devbuf::python::c_api
