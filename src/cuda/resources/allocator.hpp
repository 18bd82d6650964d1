// One kind of a GPU's memory, with a bounded cache of freed blocks in front of the driver.
#pragma once

#include <cstddef>
#include <map>

#include "core/backend/device.hpp"
#include "core/base/process.hpp"
#include "cuda/resources/memory_resource.hpp"

namespace devbuf::cuda {

// A block reaches the cache only when no queued work holds it, so it needs no stream. Any thread
// may call. `lock_` guards the cache.
class allocator : immovable {
 public:
  allocator(device& home, const context& owner_context, memory_resource& source, usage_meter& meter,
            std::size_t cache_limit) noexcept
      : home_(home),
        context_(owner_context),
        resource_(source),
        meter_(meter),
        cache_limit_(cache_limit) {}

  // Both give an empty result instead of failing for lack of memory.
  allocation take_cached(std::size_t size) noexcept;
  allocation take_new(std::size_t size);

  // Empties the cache. The blocks are freed when the deferred releases next run.
  void evict_all() noexcept;

  usage stats() noexcept;

 private:
  class block;

  void put(block& freed) noexcept;
  void evict_until(std::size_t bytes, std::size_t spared_size) noexcept;

  device& home_;
  const context& context_;
  memory_resource& resource_;
  usage_meter& meter_;
  const std::size_t cache_limit_;

  spin_lock lock_;
  std::map<std::size_t, block*> shelves_;  // the cached blocks of each size
  std::size_t cached_ = 0;
};

}  // namespace devbuf::cuda
