// Pieces laid end to end, so that any byte range of them can be given to a thread or to a chunk of
// staging memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/small_vector.hpp"
#include "core/base/waiting.hpp"
#include "core/host_copy/host_bytes.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

// Up to the GPU or down from it, through staging memory; or across from host to host, with none.
enum class direction : std::uint8_t { up, down, across };

// Gives every byte of a list of pieces an offset. It borrows the pieces and never changes, so the
// workers may use it side by side.
class packed_layout {
 public:
  // Staged pieces are padded to the same offset modulo 16 as their GPU side, so that a kernel can
  // move them in whole words.
  packed_layout(const piece_list& pieces, direction way);

  std::size_t size() const noexcept { return size_; }
  direction way() const noexcept { return way_; }
  // offset_of() numbers the flat pieces first.
  std::size_t offset_of(std::size_t piece) const noexcept { return offsets_[piece]; }

  // Does the CPU's copying and converting for a range. When staged, packed byte `i` is at `origin +
  // i`.
  void copy_on_host(std::size_t begin, std::size_t end, address origin, stores how) const noexcept;

  // If the destination is untouched memory, has the workers fault in its next part. Otherwise
  // threads that copy side by side would queue up behind each other in every page fault. Returns
  // the offset up to which the copy can go before this must be called again.
  std::size_t fault_in(std::size_t begin, cancel_token& stop) const;

  // Adds the copies between the staging memory and the GPU for a range.
  void list_for_gpu(std::size_t begin, std::size_t end, address origin, piece_list& out) const;

 private:
  std::size_t size_of_piece(const strided_piece& part) const noexcept;
  template <class Flat, class Strided>
  void visit(std::size_t begin, std::size_t end, Flat flat, Strided strided) const;
  template <class Run>
  void visit_destination(std::size_t begin, std::size_t end, Run each) const;

  const piece_list& pieces_;
  direction way_;
  small_vector<std::size_t, 16> offsets_;  // of the flat pieces, then of the strided ones
  std::size_t size_ = 0;
  bool one_run_ = false;  // the GPU side is one contiguous range, as in a gather
};

}  // namespace devbuf
