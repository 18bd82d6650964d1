// Turns a request into a plan. It moves no bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/plan/plan.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// Allocates the memory in which a source is saved when it overlaps its destination.
class temporary_source {
 public:
  virtual region take(std::size_t size, int ordinal) = 0;

 protected:
  ~temporary_source() = default;
};

// The longest index and layer lists in one strided piece. A kernel reads them from a table, which
// must fit in one slab of the table arena.
inline constexpr std::size_t most_indices_per_piece = 8192;
inline constexpr std::size_t most_layers_per_piece = 4096;

// The request's regions must have been located. The plan's temporaries join the request.
void make_plan(request& work, plan& result, temporary_source& temporaries);

}  // namespace devbuf
