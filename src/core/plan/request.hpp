// One checked operation, as a front hands it over: its operands and what keeps them alive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/array/item_conversion.hpp"
#include "core/array/pattern.hpp"
#include "core/array/strided_layout.hpp"
#include "core/array/view.hpp"
#include "core/base/memory_owner.hpp"
#include "core/base/small_vector.hpp"

namespace devbuf {

class open_file;

// A CUstream as an integer. 0 and 1 name the legacy default stream, and 2 the per-thread one.
using stream_handle = std::uintptr_t;
inline constexpr stream_handle legacy_handle = 1;
inline constexpr stream_handle per_thread_handle = 2;

constexpr bool is_default(stream_handle handle) noexcept { return handle <= per_thread_handle; }

// What the planner needs to know about a region's memory. It fits in 32 bits.
struct memory_location {
  std::int16_t ordinal = cpu_ordinal;
  memory_kind kind = memory_kind::pageable;
  // The region is in the same allocation as the one before, whose `owner` serves for both.
  bool follows : 1 = false;
  // Nothing can be writing the region, so it is safe to read at once even if it is pinned.
  bool immutable : 1 = false;
  // The region is treated as pageable, but some of it may be pinned. The driver might read such
  // memory after the call has returned, so it must be staged and never handed over directly.
  bool maybe_pinned : 1 = false;
  std::uint8_t unused : 5 = 0;  // with no padding, the router can compare these as numbers

  // A file is on no device, so once it is located `ordinal` is its index in request::files.
  std::size_t file_index() const noexcept { return static_cast<std::size_t>(ordinal); }
};

// One operand of a request.
struct region {
  extent span;
  intrusive_ptr<memory_owner> owner;
  std::uint32_t layout_number = 0;  // 0 if contiguous, else 1 + its index in request::layouts
  memory_location at;
};

using region_list = small_vector<region, 8>;

enum class role : std::uint8_t { destination, source };

// Another library's stream, which may have work pending on an operand.
struct producer {
  stream_handle handle;
  role side;
  std::uint32_t index;  // of the operand's region, which tells the GPU of a default handle
};

// The calling thread builds a request and runs it, or else moves it into a job. It has no lock.
class request {
 public:
  enum class form : std::uint8_t { fill, pairs, gather, scatter, blocks, checksums };

  request(const char* operation, form kind) noexcept : name(operation), shape(kind) {}

  region_list& regions(role side) noexcept { return side == role::destination ? dsts : srcs; }

  // `owner` is null for memory that the caller keeps alive: a short bytes object during the call,
  // or a bare address from C.
  [[gnu::always_inline]] void add(role side, const view& array, memory_owner* owner) {
    if (shape == form::blocks || !array.c_contiguous) [[unlikely]]
      return add_strided(side, array, owner);
    add_region(side, array, owner);
  }

  // Orders the request after `handle`, for the region added last on that side.
  void add_producer(role side, stream_handle handle);

  // Cuts the contiguous side of a gather or a scatter down to the bytes that will move.
  void narrow_series(std::size_t offset, std::size_t size) noexcept;

  strided_layout layout_of(const region& part) const {
    return part.layout_number != 0 ? layouts[part.layout_number - 1]
                                   : strided_layout{part.span.low, part.span.size(), {}};
  }
  std::size_t size_of(const region& part) const noexcept {
    return part.layout_number != 0 ? layouts[part.layout_number - 1].size() : part.span.size();
  }

  // The bytes that a source will take up in its destination.
  std::size_t converted_size(std::size_t source) const noexcept {
    const conversion cast = casts.empty() ? conversion{} : casts[source];
    // A broadcast source can be of any size. One that overflows here fits no destination.
    const std::size_t count = size_of(srcs[source]) / devbuf::size_of(cast.from);
    return std::min<std::size_t>(count, PTRDIFF_MAX / devbuf::size_of(cast.to)) *
           devbuf::size_of(cast.to);
  }

  template <class Visit>
  [[gnu::always_inline]] void for_each_region(Visit visit) {
    for (region& each : dsts) visit(each);
    for (region& each : srcs) visit(each);
    for (region& each : temporaries) visit(each);
  }

  const char* name;
  form shape;
  region_list dsts;
  region_list srcs;
  small_vector<region, 1> temporaries;  // what else to hold: saved sources, and pins
  small_vector<strided_layout, 2> layouts;
  small_vector<producer, 8> producers;
  small_vector<conversion, 8> casts;  // one for each source, or none if the call converts nothing
  pattern value;                      // of a fill
  ssize_array dst_index;              // of copy_blocks
  ssize_array src_index;
  u32* remainders = nullptr;  // of checksums: the running CRC-32 remainder of each source

  bool warm = false;    // the sources were just written, and are in the calling thread's cache
  bool counted = true;  // false for one step of a call, whose bytes a profile has counted already
  // locate() sets the fields from here on.
  bool reads_pageable = false;
  bool writes_pageable = false;
  bool writes_file = false;
  bool reaches_gpu_memory = false;    // some region is pinned, managed or device memory
  small_vector<open_file*, 1> files;  // which the regions keep alive
  bool touches_pageable() const noexcept { return reads_pageable || writes_pageable; }
  bool touches_file() const noexcept { return !files.empty(); }
  open_file& file_at(memory_location at) const noexcept { return *files[at.file_index()]; }

 private:
  [[gnu::always_inline]] region& add_region(role side, const view& array, memory_owner* owner) {
    if (array.nbytes == 0) [[unlikely]]
      return regions(side).emplace_back();
    // Only GPU and pinned memory are known to be one allocation. Other host memory with one `owner`
    // can still lie in several registrations.
    const bool one_allocation = gpu_can_reach(array.kind);
    memory_owner*& previous = last_owner_[static_cast<std::size_t>(side)];
    const bool follows = owner == previous && owner && one_allocation;
    if (!follows) previous = one_allocation ? owner : nullptr;
    return regions(side).emplace_back(
        array.span(),
        follows ? intrusive_ptr<memory_owner>() : intrusive_ptr<memory_owner>::retain(owner), 0U,
        memory_location{array.ordinal, array.kind, follows, array.immutable});
  }

  // In a request for blocks, the array's first axis counts them. It is kept as the layout's last
  // axis, and never merged.
  void add_strided(role side, const view& array, memory_owner* owner);

  memory_owner* last_owner_[2] = {};
};

// One argument of a fill or a copy, before it is known whether the call needs a request.
struct operand {
  const view* array = nullptr;
  intrusive_ptr<memory_owner> owner;  // may be null in the cases that request::add allows
  std::optional<stream_handle> producer;

  void add_to(request& work, role side) const {
    work.add(side, *array, owner.get());
    if (producer) work.add_producer(side, *producer);
  }
};

}  // namespace devbuf
