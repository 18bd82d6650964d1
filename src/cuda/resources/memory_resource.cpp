#include "cuda/resources/memory_resource.hpp"

#include <unistd.h>

#include "core/memory/pinnable_pages.hpp"

namespace devbuf::cuda {
namespace {

allocation unless_full(CUresult result, address start) {
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return {};
  check(result, "allocating memory");
  return {start, {}};
}

// While this lives, the thread's new pages come from that NUMA node if it has room.
class preferring_node : immovable {
 public:
  explicit preferring_node(int node) noexcept : changed_(numa::start_preferring(node)) {}
  ~preferring_node() {
    if (changed_) numa::stop_preferring();
  }

 private:
  const bool changed_;
};

}  // namespace

allocation plain_resource::allocate(std::size_t size) {
  CUdeviceptr start = 0;
  const CUresult result = driver.alloc.attempt(&start, size);
  return unless_full(result, start);
}

allocation managed_resource::allocate(std::size_t size) {
  CUdeviceptr start = 0;
  const CUresult result = driver.alloc_managed.attempt(&start, size, CU_MEM_ATTACH_GLOBAL);
  return unless_full(result, start);
}

allocation pool_resource::allocate(std::size_t size) {
  open();
  CUdeviceptr start = 0;
  CUresult result = driver.alloc_pooled.attempt(&start, size, pool_, stream_);
  if (result != CUDA_SUCCESS) return unless_full(result, start);
  // Pool memory is ordered on the stream that allocated it. After this wait any stream may use it.
  result = driver.synchronize_stream.attempt(stream_);
  if (result != CUDA_SUCCESS) deallocate({start, {}});
  return unless_full(result, start);
}

void pool_resource::deallocate(const allocation& memory) {
  driver.free_pooled(memory.start, stream_);
  // A pool returns its spare memory to the system at a synchronisation, so other libraries get it.
  driver.synchronize_stream(stream_);
}

void pool_resource::open() {
  const std::scoped_lock guard(opening_);
  if (!stream_) driver.create_stream(&stream_, CU_STREAM_NON_BLOCKING);
  if (pool_) return;
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, context_.ordinal};
  driver.create_pool(&pool_, &properties);
  home_.closed_to_peers = back_ends.gpus().count() > 1;
}

void pool_resource::open_to_peers() {
  const relaxed_capture_scope scope(context_);
  const std::scoped_lock guard(opening_);
  if (!home_.closed_to_peers) return;
  context_.grant_to_peers([&](const CUmemAccessDesc& access) {
    return driver.set_pool_access.attempt(pool_, &access, std::size_t{1});
  });
  home_.closed_to_peers = false;
}

allocation pinned_resource::allocate(std::size_t size) {
  if (!back_ends.cpu().within_limit(size)) return {};
  if (allocation registered = try_registering(size); registered.owner) return registered;
  const preferring_node near_gpu(context_.numa_node);
  void* start = nullptr;
  const CUresult result = driver.alloc_pinned.attempt(
      &start, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  return unless_full(result, address_of(start));
}

// The pages are shared with forked children, as those of cuMemHostAlloc are. Private ones would be
// copied at each fork, or on an old kernel would leave the GPU writing to the child's copy.
//
// An empty result leaves cuMemHostAlloc to allocate, and to report any failure. That includes when
// memory is short, since touching pages that the system lacks would get the process killed.
allocation pinned_resource::try_registering(std::size_t size) const {
  // A mapping is made of whole huge pages, which would waste too much on other small sizes.
  const bool suits = size >= tuning.registered_min || size % huge_page == 0;
  if (!suits || !context_.pins_keep_address || size > back_ends.cpu().memory_info().free) return {};
  intrusive_ptr<mapping> fresh =
      pinnable_pages(size, mapped_for::forked_children, context_.numa_node, never_cancel);
  const address start = fresh->bytes().low;
  const CUresult result = driver.pin.attempt(
      host_pointer(start), size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  return result == CUDA_SUCCESS ? allocation{start, std::move(fresh)} : allocation{};
}

void pinned_resource::deallocate(const allocation& memory) {
  (memory.owner ? driver.unpin : driver.free_pinned)(host_pointer(memory.start));
}

// Direct I/O needs whole pages, but the driver packs small pinned allocations more tightly.
std::size_t pinned_resource::missing_alignment(std::size_t size) const noexcept {
  static const auto page = static_cast<std::size_t>(getpagesize());
  return size >= page && size < 2 * mib ? page : 0;
}

}  // namespace devbuf::cuda
