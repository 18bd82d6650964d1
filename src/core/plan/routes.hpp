// Says which route suits a piece: the driver, a kernel, or two hops.
#pragma once

#include "core/base/tuning.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

// Whether a kernel may take this piece. Long pieces are quicker on the copy engines.
inline bool suits_kernel(const piece& part, link over) noexcept {
  return part.host_to_pinned ||
         part.size < (over != link::local ? tuning.bus_direct_min : tuning.local_direct_min);
}

// Whether enough pieces suit a kernel to pay for its launch, which costs as much as a few copies.
bool worth_a_kernel(const piece_list& pieces, link over) noexcept;

// Whether one pitched copy by the driver beats the strided kernel.
bool suits_pitched(const strided_piece& part, link over) noexcept;

// Whether the uploads are so small that the driver should take them straight from pageable memory.
inline bool suits_direct_upload(const piece& only) noexcept {
  return only.size <= tuning.direct_upload_max && !only.host_to_pinned && !only.maybe_pinned;
}
inline bool suits_direct_upload(const piece_list& uploads) noexcept {
  return uploads.flat.size() == 1 && uploads.strided.empty() &&
         suits_direct_upload(uploads.flat[0]);
}

// Whether a piece that crosses the bus should cross it dense, and be rearranged or converted on the
// GPU. `up` says that its source is the host's side, and `pageable` that this side is not pinned.
bool suits_two_hops(const strided_piece& part, bool up, bool pageable) noexcept;

// Whether the CPU should convert a pageable piece. The bus then carries the narrower type.
inline bool suits_host_conversion(const strided_piece& part, bool up) noexcept {
  const bool narrows = size_of(part.cast.to) < size_of(part.cast.from);
  const bool widens = size_of(part.cast.to) > size_of(part.cast.from);
  return part.cast && (part.host_to_pinned || (up ? narrows : widens));
}

// Whether a checksum can be taken of the bytes where they are. Otherwise they are copied first.
inline bool suits_checksum_in_place(const region& source) noexcept {
  return source.layout_number == 0 && source.at.kind != memory_kind::file;
}

}  // namespace devbuf
