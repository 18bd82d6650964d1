// Bounded pinned memory that transfers lease: chunks for staging, and the kernels' tables.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "core/base/process.hpp"
#include "core/base/workers.hpp"
#include "core/stream/tracked_queue.hpp"
#include "cuda/resources/memory_resource.hpp"

namespace devbuf::cuda {

// A pool that is pinned a slab at a time, as needed. A lease stays taken until the stream's work
// on it is over, so a stalled stream could keep the pool for ever. To prevent that, a stream gets
// at most a quarter, and none of the last quarter, unless it is *ready*: known to have finished its
// earlier work, and so sure to give its leases back soon.
//
// Any thread may call. `lock_` guards the slabs and leases. `resizing_` is taken first, and lets
// one thread at a time pin a slab.
class arena : immovable {
 public:
  arena(const context& owner_context, memory_resource& source, usage_meter& meter,
        std::size_t slab_size, std::size_t capacity);
  ~arena();

  std::size_t largest_lease() const noexcept { return slab_size_; }
  std::size_t pinned_bytes() noexcept;

  // Whether a lease could be had without waiting or pinning more.
  bool has_room(std::size_t size, const tracked_queue& client) noexcept;

  // Pins the first slabs, up to that many bytes, on several threads at once. Clearing their
  // pages in turn would take a tenth of a process's first load. A failure is left for a lease to
  // report.
  void pin_ahead(std::size_t bytes, thread_pool helpers);

  // Frees the slabs that nothing leases. That can wait for the whole device.
  void trim();

 private:
  friend class arena_client;
  class lease;
  struct slab;
  struct spot {
    slab* in = nullptr;
    unsigned unit = 0;
  };

  unsigned units_for(std::size_t size) const noexcept;
  std::size_t slabs_for(bool ready) const noexcept;
  bool within_quota(std::size_t size, const tracked_queue& client) const noexcept;
  spot find(std::size_t size, const tracked_queue& client, bool ready) const noexcept;
  allocation take(std::size_t size, const tracked_queue& client, bool ready) noexcept;
  std::unique_ptr<slab> pin_slab();
  bool grow(std::size_t size, const tracked_queue& client, bool ready);

  const context& context_;
  memory_resource& resource_;
  usage_meter& meter_;
  const std::size_t slab_size_;
  spin_lock lock_;
  std::vector<std::unique_ptr<slab>> slabs_;  // null until pinned
  std::size_t leased_ = 0;
  std::mutex resizing_;
};

// Takes leases for one call on one stream, and remembers once the stream has proved ready. It lives
// on the calling thread's stack.
class arena_client {
 public:
  arena_client(arena& source, tracked_queue& client) noexcept : arena_(source), queue_(client) {}

  // Gives an empty result instead of waiting for room.
  allocation try_lease(std::size_t size);
  // Like try_lease(), but without asking whether the stream is ready.
  allocation try_lease_within_quota(std::size_t size);
  allocation lease(std::size_t size, cancel_token& stop);

 private:
  arena& arena_;
  tracked_queue& queue_;
  bool ready_ = false;
};

}  // namespace devbuf::cuda
