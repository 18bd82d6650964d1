// Memory together with what keeps it alive.
#pragma once

#include "core/array/view.hpp"
#include "core/ops/stream_choice.hpp"
#include "core/stream/failed_work.hpp"

namespace devbuf {

// What keeps some memory alive. A slice, a view and a C handle each copy it whole.
struct ownership {
  intrusive_ptr<memory_owner> owner;  // null for no bytes, or if the caller vouches for them
  // Set if the memory is resizable. It is `owner`, or an owner that `owner` holds.
  memory_owner* resizable = nullptr;
  bool has_deleter = false;  // an extension lent the memory, and its deleter runs on release
  bool unheld = false;       // hold=False: queued work takes no reference to it

  // The reference that queued work takes, or null.
  memory_owner* owner_for_work() const noexcept { return unheld ? nullptr : owner.get(); }

  template <class T>
  T* owner_as() const noexcept {
    return owner ? owner->as<T>() : nullptr;
  }
};

// Python's Buffer and Array, and C's devbuf_memory, are each a held_memory. It has no lock: the
// binding layer guards the first two, and the third never changes.
struct held_memory : ownership {
  view array;

  // Fills in an empty held_memory with uninitialised bytes.
  void allocate(device& where, memory_kind kind, std::size_t size, cancel_token& stop) {
    allocation memory = where.allocate(kind, size, stop);
    array.set_allocated(memory.start, size, kind, where.ordinal);
    owner = std::move(memory.owner);
    failed_work::forget({memory.start, memory.start + size});
  }

  // Fills in an empty held_memory with the bytes of a file.
  void open(const file_options& how) {
    intrusive_ptr<open_file> opened = back_ends.open(how);
    array.set_bytes(opened->addresses().low, opened->size());
    array.kind = memory_kind::file;
    array.readonly = how.mode == file_mode::read;
    owner = std::move(opened);
  }

  // The open file. Null for any other kind of memory, and once the Buffer is closed.
  open_file* file() const noexcept {
    return array.kind == memory_kind::file ? owner_as<open_file>() : nullptr;
  }

  // Also keeps the memory until the work now on that stream is over.
  void hold_until(const stream_choice& last_user, cancel_token& stop) const {
    if (array.kind == memory_kind::file) return;  // which no other library can use
    last_user.resolve(array.ordinal)->hold_until_now(owner, stop);
  }

  // Unpinning, deleters and closing a file can block, so they usually run in the background. But a
  // user who closes such a Buffer expects to have it back on return, for example to pin it again.
  bool wants_prompt_release() const noexcept {
    return array.kind == memory_kind::pinned || array.kind == memory_kind::file || has_deleter;
  }
};

// Waits for devbuf's queued work on the whole file, throws the failure of a queued write, and makes
// the file durable. It does nothing for other memory, and needs the GIL released.
void flush(const held_memory& memory, cancel_token& stop);

// Like flush(), for closing a Buffer: covers only its own bytes, and does not make them durable. It
// does nothing for a Buffer that is read-only.
void finish_writes(const held_memory& memory, cancel_token& stop);

}  // namespace devbuf
