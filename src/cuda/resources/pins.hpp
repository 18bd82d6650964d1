// Host memory that is page-locked in place, and the question of what memory an address is.
#pragma once

#include <map>
#include <mutex>

#include "core/backend/platform.hpp"
#include "core/base/process.hpp"
#include "cuda/driver/context.hpp"

namespace devbuf::cuda {

// devbuf's own registrations, so that a range inside one can share it and queued work can hold it.
// Any thread may call. `lock_` guards the map. `pinning_` is taken first, and is held across the
// driver's calls to pin and unpin, so that the map and the driver agree.
class pin_registry : immovable {
 public:
  pointer_info locate(extent bytes);
  bool overlaps(extent bytes);
  intrusive_ptr<memory_owner> pin(extent bytes, bool readonly, intrusive_ptr<memory_owner> owner,
                                  device& home, const context& owner_context);

 private:
  class registration;

  // `leaving`: a registration overlaps that has lost its last reference, but is not yet unpinned.
  enum class overlap : std::uint8_t { none, some, leaving };
  overlap find_ours(extent bytes, pointer_info& found);

  spin_lock lock_;
  std::map<address, registration*> by_end_;
  std::mutex pinning_;
};

}  // namespace devbuf::cuda
