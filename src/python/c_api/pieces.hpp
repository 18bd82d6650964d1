// Reads the C interface's operands.
#pragma once

#include <optional>

#include "core/plan/checks.hpp"
#include "python/c_api/handles.hpp"
#include "python/c_api/status.hpp"

namespace devbuf::python::c_api {

class piece_reader;

// The caller's array of pieces. It is stepped through by the size that the first piece gives,
// because a later header's pieces may be longer than ours.
class piece_array {
 public:
  piece_array(const devbuf_piece* first, std::ptrdiff_t count, const char* name);

  std::size_t size() const noexcept { return count_; }
  const char* name() const noexcept { return name_; }
  const devbuf_piece* operator[](std::size_t i) const noexcept {
    return reinterpret_cast<const devbuf_piece*>(address_of(first_) + i * stride_);
  }

  // These two complete the `List` that core/ops/batches.hpp takes. Reading a piece runs no code of
  // the caller's, so the array cannot change.
  const view& add_to(request& work, piece_reader& reader, role side, std::size_t i) const;
  void check_unchanged(const piece_reader& /*reader*/) const noexcept {}

 private:
  const devbuf_piece* first_;
  std::size_t count_;
  std::size_t stride_;
  const char* name_;
};

// Turns one call's pieces into views. It lives on the calling thread's stack.
class piece_reader {
 public:
  // The view is valid until the next piece on that side.
  [[gnu::always_inline]] const view& read(role side, const devbuf_piece* given, const char* name) {
    const devbuf_piece& piece = sized(given, name);
    if ((piece.form == DEVBUF_WHOLE || piece.form == DEVBUF_PART) && piece.memory &&
        piece.memory->resizable) [[unlikely]]
      add_tensor(side, *piece.memory);
    const view& array = piece.form == DEVBUF_WHOLE
                            ? required(piece.memory, "the piece's memory").array
                            : read_bytes(piece, side);
    if (side == role::destination) check_destination(array);
    return array;
  }

  [[gnu::always_inline]] operand hold(role side, const devbuf_piece* given, const char* name) {
    const view& array = read(side, given, name);
    return {&array, intrusive_ptr<memory_owner>::retain(owner_of(*given))};
  }

  const view& add(request& work, role side, const devbuf_piece* given, const char* name);
  const view& add(request& work, role side, const devbuf_piece* given) {
    return add(work, side, given, side == role::destination ? "dst" : "src");
  }

  void check_unchanged(const request& /*work*/) const noexcept {}

  c_tensors& tensors() noexcept { return tensors_ ? *tensors_ : tensors_.emplace(); }

  // Every operation queues its work through this, once it has passed its checks.
  template <class Queue>
  [[gnu::always_inline]] void run(const stream_choice& choice, const Queue& queue) {
    if (tensors_) [[unlikely]]
      return tensors().run(choice, queue);
    queue();
  }

  static bool is_raw(const devbuf_piece& piece) noexcept { return piece.form < DEVBUF_WHOLE; }

 private:
  static memory_owner* owner_of(const devbuf_piece& piece) noexcept {
    return is_raw(piece) ? nullptr : piece.memory->owner_for_work();
  }

  const view& read_bytes(const devbuf_piece& piece, role side);

  void add_tensor(role side, const devbuf_memory& memory);

  std::optional<view> described_[2];
  std::optional<c_tensors> tensors_;
  bool driver_sought_ = false;
};

}  // namespace devbuf::python::c_api
