#include "python/c_api/pieces.hpp"

namespace devbuf::python::c_api {

piece_array::piece_array(const devbuf_piece* first, std::ptrdiff_t count, const char* name)
    : first_(first), count_(not_negative(count, "the count")), name_(name) {
  check_piece_count(count_);
  stride_ = count_ != 0 ? sized(first, name).size : 0;
  if (stride_ % alignof(devbuf_piece) != 0) {
    fail(failure::value, name, " gives its size as ", stride_, ", which no piece has");
  }
}

void piece_reader::add_tensor(role side, const devbuf_memory& memory) {
  check_unmoved(memory.owner.get());
  tensors().add(side, *tensor_of(memory), memory.described_on);
}

const view& piece_reader::read_bytes(const devbuf_piece& piece, role side) {
  std::optional<view>& described = described_[static_cast<std::size_t>(side)];
  view& array = described ? *described : described.emplace();
  const std::size_t size = not_negative(piece.nbytes, "nbytes");
  if (piece.form == DEVBUF_PART) {
    const view& whole = required(piece.memory, "the piece's memory").array;
    check_contiguous(whole, "memory of a part");
    if (piece.start > whole.nbytes || size > whole.nbytes - piece.start) {
      fail(failure::value, size, " bytes at offset ", static_cast<std::ptrdiff_t>(piece.start),
           " reach outside the memory's ", whole.nbytes);
    }
    array.set_part(whole, piece.start, size);
    return array;
  }
  if (piece.form != DEVBUF_BYTES && piece.form != DEVBUF_CONST_BYTES) {
    fail(failure::value, "a piece's form is 1 to 4, not ", piece.form);
  }
  array.set_bytes(piece.start, size);
  array.kind = memory_kind::unknown_host;
  array.ordinal = cpu_ordinal;
  array.readonly = piece.form == DEVBUF_CONST_BYTES;
  array.immutable = array.hides_fields = false;
  if (piece.start == 0 || piece.start > PTRDIFF_MAX - size)
    array.measure();  // which throws the error for a null or overflowing range
  // A bare address may be GPU memory from another library. locate() asks the driver only if devbuf
  // has loaded it, so load it now if anyone in the process is using it.
  if (!std::exchange(driver_sought_, true)) back_ends.gpus_if_in_use();
  return array;
}

const view& piece_reader::add(request& work, role side, const devbuf_piece* given,
                              const char* name) {
  const view& array = read(side, given, name);
  work.add(side, array, owner_of(*given));
  return array;
}

const view& piece_array::add_to(request& work, piece_reader& reader, role side,
                                std::size_t i) const {
  try {
    return reader.add(work, side, (*this)[i], "it");
  } catch (error& problem) {
    problem.prefix_piece(name_, i);
    throw;
  }
}

}  // namespace devbuf::python::c_api
