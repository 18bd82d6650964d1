// Cuts the pieces of a file transfer into parts that each lie close together in the file, and fit
// in a chunk.
#pragma once

#include <span>

#include "core/files/file_chunk.hpp"

namespace devbuf {

// Supplies the chunks that take the parts. Only the thread that runs the transfer calls.
class chunk_source {
 public:
  // The chunk that is being filled. This may wait for a slot to come free.
  virtual file_chunk& current() = 0;
  // Starts the current chunk's transfer.
  virtual void submit() = 0;
  virtual void add(const file_part& part) = 0;

 protected:
  ~chunk_source() = default;
};

// The pieces are all reads or all writes, and sorted by their address in the file. The parts come
// in that order too, as far as each piece's layout allows. `capacity` is a chunk's.
void cut_pieces(std::span<const file_piece> pieces, const request& work, std::size_t capacity,
                chunk_source& chunks);

// How many files cut_pieces() will write side by side.
std::size_t files_at_once(std::span<const file_piece> pieces) noexcept;

// The addresses that one side of a piece covers, or more if a strided piece ends early.
extent extent_of(const file_piece& whole, role side) noexcept;

}  // namespace devbuf
