// Addresses that are reserved apart from the pages behind them. Memory that is shared or suspended
// is built on this.
#pragma once

#include "core/base/descriptor.hpp"
#include "core/memory/exportable.hpp"

namespace devbuf {

// A mapping is never cached. Any thread may retain and release it; the other calls need the GIL
// released, and one thread at a time.
class mapping : public exportable {
 public:
  extent bytes() const noexcept { return bytes_; }

  // Puts pages behind the addresses, if they have none. Returns false for lack of memory.
  virtual bool try_commit() = 0;

  // Gives the pages back, and keeps the addresses. No work may be using them.
  virtual void decommit() = 0;

  // What another process needs for device::map_shared. Call it once, with the pages committed.
  virtual descriptor share() = 0;

  // In a forked child, unmaps host memory although a pin of the parent's still refers to it.
  virtual void abandon() noexcept {}

 protected:
  using exportable::exportable;

  extent bytes_;
};

}  // namespace devbuf
