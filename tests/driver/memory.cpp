// Allocation, registration and pointer queries.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "machine.hpp"

namespace test_driver {
namespace {

constexpr int allocating = needs_context | unsafe_in_capture;

std::byte* map_pages(std::size_t size, int protection) {
  void* const pages =
      mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw refusal{CUDA_ERROR_OUT_OF_MEMORY};
  return static_cast<std::byte*>(pages);
}

// Device addresses crash the host, are never reused, and follow one another with no gap.
CUdeviceptr next_device_address(std::size_t size) {
  constexpr std::size_t reservation = std::size_t{16} << 30;
  static CUdeviceptr next = 0;
  static CUdeviceptr end = 0;
  if (end - next < size) {
    next = reinterpret_cast<CUdeviceptr>(map_pages(reservation, PROT_NONE));
    end = next + reservation;
  }
  next += (size + 511) / 512 * 512;
  return next - (size + 511) / 512 * 512;
}

CUdeviceptr allocate(std::size_t size, memory_kind kind) {
  if (size == 0) reject(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
  allocation made{0, size, kind, current_context()->device, nullptr};
  if (bytes_in_use(made.device, made.on_host()) + size > the_machine().capacity) {
    throw refusal{CUDA_ERROR_OUT_OF_MEMORY};
  }
  // The real driver packs small pinned allocations, so they need not start on a page.
  const std::size_t skew = kind == memory_kind::pinned && size < (1 << 20) ? 512 : 0;
  std::byte* const pages = map_pages(size + skew, PROT_READ | PROT_WRITE);
  made.backing = pages + skew;
  std::memset(made.backing, 0xCD, std::min<std::size_t>(size, 1 << 16));
  made.start =
      made.on_device() ? next_device_address(size) : reinterpret_cast<CUdeviceptr>(made.backing);
  // Drivers differ on whether a forked child inherits it, so here one that touches it crashes.
  if (!made.on_device()) madvise(pages, size + skew, MADV_DONTFORK);
  the_machine().allocations.emplace(made.start, made);
  return made.start;
}

// It does not wait, so queued work on the memory shows up as a fault.
void release(CUdeviceptr start, std::initializer_list<memory_kind> kinds) {
  const allocation* const found = find_allocation(start);
  if (!found || found->start != start || std::ranges::count(kinds, found->kind) == 0) {
    reject(CUDA_ERROR_INVALID_VALUE, "a free of something else");
  }
  const auto skew = reinterpret_cast<std::uintptr_t>(found->backing) % getpagesize();
  if (found->kind != memory_kind::registered) munmap(found->backing - skew, found->size + skew);
  the_machine().allocations.erase(start);
}

// The kernel refuses to read into a page that cannot be written.
bool is_writable(void* at) {
  int ends[2];
  if (pipe(ends) != 0) throw refusal{CUDA_ERROR_OPERATING_SYSTEM};
  const bool writable = write(ends[1], at, 1) == 1 && read(ends[0], at, 1) == 1;
  close(ends[0]);
  close(ends[1]);
  return writable;
}

void describe(const allocation* found, CUpointer_attribute which, void* out) {
  const auto give = [&](auto value) { std::memcpy(out, &value, sizeof value); };
  switch (which) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(!found ? 0 : found->on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(found && found->kind == memory_kind::managed);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(found ? found->device : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(found ? found->start : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(found ? found->size : 0);
    case CU_POINTER_ATTRIBUTE_CONTEXT: {
      const bool has_one = found && found->kind != memory_kind::pooled && !found->is_mapping();
      return give(reinterpret_cast<std::uintptr_t>(has_one ? &the_machine().primary[found->device]
                                                           : nullptr));
    }
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: {
      const bool pooled = found && found->kind == memory_kind::pooled;
      return give(reinterpret_cast<std::uintptr_t>(pooled ? &the_machine().primary[found->device]
                                                          : nullptr));
    }
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      if (!found || !found->is_mapping()) return give(!found ? 0 : found->readonly ? 1 : 3);
      return give(current_context() ? found->access[current_context()->device] : 0);
    default: reject(CUDA_ERROR_INVALID_VALUE, "a pointer attribute that the test driver lacks");
  }
}

std::array<int, 5>& advice_for(CUdeviceptr at, std::size_t size) {
  reach(at, size, false);
  const allocation* const found = find_allocation(at);
  if (size == 0 || found->kind != memory_kind::managed)
    reject(CUDA_ERROR_INVALID_VALUE, "advice on what is not managed memory");
  return the_machine().allocations.at(found->start).advice;
}

}  // namespace

const allocation* find_allocation(CUdeviceptr at) {
  const auto& all = the_machine().allocations;
  auto next = all.upper_bound(at);
  if (next == all.begin()) return nullptr;
  --next;
  return at - next->first < next->second.size ? &next->second : nullptr;
}

std::size_t bytes_in_use(int device, bool on_host) {
  std::size_t total = 0;
  for (const auto& [start, each] : the_machine().allocations) {
    if (each.device == device && each.on_host() == on_host) total += each.size;
  }
  return total;
}

std::byte* reach(CUdeviceptr at, std::size_t size, bool writing) {
  const allocation* const found = find_allocation(at);
  if (!found || size > found->start + found->size - at || (writing && found->readonly) ||
      found->access[found->on_device() ? found->device : 0] < (writing ? 3U : 1U)) {
    reject(CUDA_ERROR_ILLEGAL_ADDRESS, "the GPU touched memory that is not there for it");
  }
  return found->backing + (at - found->start);
}

}  // namespace test_driver

using namespace test_driver;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return api(__func__, needs_context, [&] {
    *total = the_machine().capacity;
    *free = *total - bytes_in_use(current_context()->device, false);
  });
}

CUresult cuMemAlloc(CUdeviceptr* start, std::size_t size) {
  return api(__func__, allocating, [&] { *start = allocate(size, memory_kind::device); });
}

CUresult cuMemAllocManaged(CUdeviceptr* start, std::size_t size, unsigned /*flags*/) {
  return api(__func__, allocating, [&] { *start = allocate(size, memory_kind::managed); });
}

CUresult cuMemFree(CUdeviceptr start) {
  return api(__func__, allocating | releases,
             [&] { release(start, {memory_kind::device, memory_kind::managed}); });
}

CUresult cuMemHostAlloc(void** start, std::size_t size, unsigned /*flags*/) {
  return api(__func__, allocating,
             [&] { *start = reinterpret_cast<void*>(allocate(size, memory_kind::pinned)); });
}

CUresult cuMemFreeHost(void* start) {
  return api(__func__, allocating | releases,
             [&] { release(reinterpret_cast<CUdeviceptr>(start), {memory_kind::pinned}); });
}

CUresult cuMemHostRegister(void* pointer, std::size_t size, unsigned flags) {
  return api(__func__, allocating, [&] {
    auto& all = the_machine().allocations;
    const auto start = reinterpret_cast<CUdeviceptr>(pointer);
    if (size == 0) reject(CUDA_ERROR_INVALID_VALUE, "a registration of no bytes");
    if (find_allocation(start) || all.lower_bound(start) != all.lower_bound(start + size)) {
      throw refusal{CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED};
    }
    const bool readonly = (flags & CU_MEMHOSTREGISTER_READ_ONLY) != 0;
    if (!readonly && !is_writable(pointer)) throw refusal{CUDA_ERROR_INVALID_VALUE};
    all.emplace(start, allocation{start, size, memory_kind::registered, current_context()->device,
                                  static_cast<std::byte*>(pointer), readonly});
  });
}

CUresult cuMemHostUnregister(void* start) {
  return api(__func__, allocating | releases,
             [&] { release(reinterpret_cast<CUdeviceptr>(start), {memory_kind::registered}); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* mapped, void* start, unsigned /*flags*/) {
  return api(__func__, needs_context, [&] {
    *mapped = reinterpret_cast<CUdeviceptr>(reach(reinterpret_cast<CUdeviceptr>(start), 1, false));
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** out,
                                CUdeviceptr at) {
  return api(__func__, none, [&] {
    for (unsigned i = 0; i < count; ++i) describe(find_allocation(at), which[i], out[i]);
  });
}

CUresult cuMemPrefetchAsync(CUdeviceptr at, std::size_t size, CUdevice to, CUstream stream) {
  return api(__func__, needs_context, [&] {
    advice_for(at, size)[CU_MEM_RANGE_ATTRIBUTE_LAST_PREFETCH_LOCATION] = to;
    enqueue(queue_in_context(stream), {[=] { reach(at, size, false); }});
  });
}

CUresult cuMemAdvise(CUdeviceptr at, std::size_t size, CUmem_advise what, CUdevice about) {
  return api(__func__, needs_context, [&] {
    auto& advice = advice_for(at, size);
    if (what <= CU_MEM_ADVISE_UNSET_READ_MOSTLY) {
      advice[CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY] = what == CU_MEM_ADVISE_SET_READ_MOSTLY ? 1 : 0;
    } else {
      advice[CU_MEM_RANGE_ATTRIBUTE_PREFERRED_LOCATION] =
          what == CU_MEM_ADVISE_SET_PREFERRED_LOCATION ? about : CU_DEVICE_INVALID;
    }
  });
}

CUresult cuMemRangeGetAttribute(void* out, std::size_t /*out_size*/, CUmem_range_attribute which,
                                CUdeviceptr at, std::size_t size) {
  return api(__func__, none, [&] { *static_cast<int*>(out) = advice_for(at, size).at(which); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return api(__func__, allocating, [&] {
    if (setting("POOLS", 1) == 0) reject(CUDA_ERROR_NOT_SUPPORTED, "a pool where there are none");
    *pool = reinterpret_cast<CUmemoryPool>(&the_machine().primary[properties->location.id]);
  });
}

CUresult cuMemPoolGetAccess(CUmemAccess_flags* flags, CUmemoryPool pool, CUmemLocation* from) {
  return api(__func__, none, [&] {
    const int home = reinterpret_cast<CUcontext>(pool)->device;
    const bool open = home == from->id || the_machine().pool_open_to_peer[home];
    *flags = open ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
  });
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc* access,
                            std::size_t /*count*/) {
  return api(__func__, none, [&] {
    const int home = reinterpret_cast<CUcontext>(pool)->device;
    if (setting("PEERS", 1) == 0 || access->location.id == home)
      reject(CUDA_ERROR_INVALID_DEVICE, "access for a GPU that is no peer");
    the_machine().pool_open_to_peer[home] = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* start, std::size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  return api(__func__, allocating, [&] {
    if (reinterpret_cast<CUcontext>(pool) != queue_in_context(stream)->context) {
      reject(CUDA_ERROR_INVALID_VALUE, "a pool of another device");
    }
    *start = allocate(size, memory_kind::pooled);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr start, CUstream stream) {
  return api(__func__, allocating | releases, [&] {
    enqueue(queue_in_context(stream), {[start] { release(start, {memory_kind::pooled}); }});
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
