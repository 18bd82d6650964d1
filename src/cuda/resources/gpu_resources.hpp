// Everything that one GPU owns.
#pragma once

#include "core/backend/platform.hpp"
#include "core/base/free_list.hpp"
#include "core/base/tuning.hpp"
#include "cuda/driver/context.hpp"
#include "cuda/kernels/kernel_set.hpp"
#include "cuda/resources/allocator.hpp"
#include "cuda/resources/arena.hpp"
#include "cuda/resources/event.hpp"
#include "cuda/resources/kept_streams.hpp"
#include "cuda/resources/scratch_pool.hpp"

namespace devbuf::cuda {

// A GPU's resources are made on its first use, and never destroyed. Any thread may use them: each
// member is constant or has its own lock.
struct gpu_resources {
  explicit gpu_resources(device& where) : home(where) {}

  device& home;
  context ctx{home.ordinal};
  kernels::kernel_set kernels{ctx};

  plain_resource plain{ctx};
  pool_resource pool{ctx, home};
  pinned_resource pinned{ctx};
  managed_resource managed{ctx};
  memory_resource& on_device = ctx.has_pools ? static_cast<memory_resource&>(pool) : plain;

  allocator device_memory{home, ctx, on_device, home.meter(memory_kind::device),
                          std::min(bounds::device_cache, ctx.total_memory / 16)};
  allocator pinned_memory{home, ctx, pinned, home.meter(memory_kind::pinned), bounds::pinned_cache};
  allocator managed_memory{home, ctx, managed, home.meter(memory_kind::managed),
                           bounds::managed_cache};
  usage_meter leased;
  arena staging{ctx, pinned, leased, bounds::staging_slab, bounds::staging};
  arena tables{ctx, pinned, leased, bounds::table_slab, bounds::tables};
  scratch_pool scratch{ctx, home, on_device};

  free_list<gpu_event> events;
  free_list<gpu_event> timing_events;
  kept_stream_list kept_streams;
};

class cuda_device : public device {
 public:
  // The first call creates the context and loads the kernels' machine code.
  virtual gpu_resources& open() = 0;

 protected:
  using device::device;
  ~cuda_device() = default;
};

inline gpu_resources& resources_of(int ordinal) {
  return static_cast<cuda_device&>(back_ends.gpus().at(ordinal)).open();
}

}  // namespace devbuf::cuda
