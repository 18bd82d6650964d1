// Memory together with what keeps it alive.
#pragma once

#include "core/array/view.hpp"
#include "core/stream/failed_work.hpp"
#include "core/stream/stream_choice.hpp"

namespace devbuf {

// Python's Buffer and Array, and C's devbuf_memory, are each one of these. It has no lock: the
// binding layer guards the first two, and the third never changes.
struct held_memory {
  intrusive_ptr<ref_counted> keep;  // null for no bytes, or if the caller vouches for them
  bool has_deleter = false;         // an extension lent it, and its deleter runs on release
  bool movable = false;             // see memory_state
  bool unheld = false;              // hold=False: queued work takes no reference to it
  view array;

  // The reference that queued work takes, or null.
  ref_counted* keep_for_work() const noexcept { return unheld ? nullptr : keep.get(); }

  // Fills in a new one with uninitialised bytes.
  void allocate(device& where, memory_kind kind, std::size_t size, cancel_token& stop) {
    allocation memory = where.allocate(kind, size, stop);
    array.set_allocated(memory.start, size, kind, where.ordinal);
    keep = std::move(memory.keep);
    // Pageable memory can be freed before the failure of a transfer into it is listed.
    failed_work::forget({memory.start, memory.start + size});
  }

  // Fills in a new one with the bytes of a file.
  void open(const file_options& how) {
    intrusive_ptr<open_file> opened = back_ends.open(how);
    array.set_bytes(opened->window().low, opened->size());
    array.kind = memory_kind::file;
    array.readonly = how.mode == file_mode::read;
    keep = std::move(opened);
  }

  // Null for any other kind, and once it is closed.
  open_file* file() const noexcept {
    return array.kind == memory_kind::file ? static_cast<open_file*>(keep.get()) : nullptr;
  }

  // Also keeps the memory until the work now on that stream is over.
  void keep_until(const stream_choice& last_user, cancel_token& stop) const {
    if (array.kind == memory_kind::file) return;  // which no other library can use
    last_user.resolve(array.ordinal)->keep_until_now(keep, stop);
  }

  // Unpinning, deleters and closing a file can block, so they usually run in the background. But a
  // user who closes such a Buffer expects to have it back on return, for example to pin it again.
  bool wants_prompt_release() const noexcept {
    return array.kind == memory_kind::pinned || array.kind == memory_kind::file || has_deleter;
  }
};

}  // namespace devbuf
