// The virtual memory calls, for memory that is mapped once and whole. Device pages are a memfd, so
// they can be shared between processes as real ones are.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "machine.hpp"

namespace test_driver {
namespace {

constexpr std::size_t granule = 2 << 20;

std::string memfd_name(int ordinal) {
  return "test_gpu" + std::to_string(visible_gpus().at(ordinal));
}

physical_pages& pages_of(CUmemGenericAllocationHandle handle) {
  const auto found = the_machine().physical.find(handle);
  if (found == the_machine().physical.end()) reject(CUDA_ERROR_INVALID_VALUE, "a dead handle");
  return found->second;
}

CUmemGenericAllocationHandle add(const physical_pages& made) {
  // A forked child has no part in the real driver's handles.
  static CUmemGenericAllocationHandle count = pthread_atfork(nullptr, nullptr, [] {
    for (const auto& [handle, each] : std::exchange(the_machine().physical, {})) close(each.memfd);
  });
  the_machine().physical[++count] = made;
  return count;
}

void* checked(void* mapped) {
  if (mapped == MAP_FAILED) throw refusal{CUDA_ERROR_OUT_OF_MEMORY};
  return mapped;
}

int checked(int number) {
  if (number < 0) throw refusal{CUDA_ERROR_OPERATING_SYSTEM};
  return number;
}

}  // namespace
}  // namespace test_driver

using namespace test_driver;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetAllocationGranularity(std::size_t* size, const CUmemAllocationProp* /*properties*/,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  return api(__func__, none, [&] { *size = granule; });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  return api(__func__, unsafe_in_capture, [&] {
    if (size == 0 || size % granule != 0) reject(CUDA_ERROR_INVALID_VALUE, "a part of a granule");
    physical_pages made{.size = size,
                        .device = properties->location.id,
                        .shareable = properties->requestedHandleTypes != 0};
    if (properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE) {
      if (bytes_in_use(made.device, false) + size > the_machine().capacity)
        throw refusal{CUDA_ERROR_OUT_OF_MEMORY};
      made.memfd = checked(memfd_create(memfd_name(made.device).c_str(), MFD_CLOEXEC));
      checked(ftruncate(made.memfd, static_cast<off_t>(size)));
      const std::string rubbish(4096, '\xCD');
      checked(static_cast<int>(write(made.memfd, rubbish.data(), rubbish.size())));
    }
    *handle = add(made);
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return api(__func__, releases, [&] {
    close(pages_of(handle).memfd);
    the_machine().physical.erase(handle);
  });
}

CUresult cuMemExportToShareableHandle(void* out, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType /*type*/,
                                      unsigned long long /*flags*/) {
  return api(__func__, none, [&] {
    if (!pages_of(handle).shareable) reject(CUDA_ERROR_INVALID_VALUE, "an export of private pages");
    *static_cast<int*>(out) = checked(fcntl(pages_of(handle).memfd, F_DUPFD_CLOEXEC, 0));
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* given,
                                        CUmemAllocationHandleType /*type*/) {
  return api(__func__, unsafe_in_capture, [&] {
    const auto number = static_cast<int>(reinterpret_cast<std::intptr_t>(given));
    std::array<char, 64> name{};
    struct stat facts{};
    checked(fstat(number, &facts));
    checked(static_cast<int>(readlink(("/proc/self/fd/" + std::to_string(number)).c_str(),
                                      name.data(), name.size() - 1)));
    for (int i = 0; std::cmp_less(i, visible_gpus().size()); ++i) {
      if (!std::strstr(name.data(), memfd_name(i).c_str())) continue;
      *handle = add({checked(fcntl(number, F_DUPFD_CLOEXEC, 0)),
                     static_cast<std::size_t>(facts.st_size), i, false});
      return;
    }
    throw refusal{CUDA_ERROR_UNKNOWN};
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*wanted*/, unsigned long long /*flags*/) {
  return api(__func__, none, [&] {
    *start = reinterpret_cast<CUdeviceptr>(
        checked(mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)));
    ++the_machine().reservations;
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, std::size_t size) {
  return api(__func__, releases, [&] {
    if (find_allocation(start)) reject(CUDA_ERROR_INVALID_VALUE, "a free of mapped addresses");
    munmap(reinterpret_cast<void*>(start), size);
    --the_machine().reservations;
  });
}

CUresult cuMemMap(CUdeviceptr start, std::size_t size, std::size_t /*offset*/,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  return api(__func__, none, [&] {
    const physical_pages& mapped = pages_of(handle);
    if (size != mapped.size) throw refusal{CUDA_ERROR_NOT_SUPPORTED};
    if (find_allocation(start)) reject(CUDA_ERROR_INVALID_VALUE, "a second mapping at an address");
    void* backing = reinterpret_cast<void*>(start);
    if (mapped.memfd < 0) {
      mprotect(backing, size, PROT_READ | PROT_WRITE);
    } else {
      backing = checked(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, mapped.memfd, 0));
      madvise(backing, size, MADV_DONTFORK);
    }
    const auto kind = mapped.memfd < 0 ? memory_kind::host_mapping : memory_kind::device_mapping;
    the_machine().allocations.emplace(
        start,
        allocation{
            start, size, kind, mapped.device, static_cast<std::byte*>(backing), false, {0, 0}});
  });
}

// It does not wait, so queued work on the memory shows up as a fault.
CUresult cuMemUnmap(CUdeviceptr start, std::size_t size) {
  return api(__func__, releases, [&] {
    const allocation* const found = find_allocation(start);
    if (!found || !found->is_mapping())
      reject(CUDA_ERROR_INVALID_VALUE, "an unmap of something else");
    if (found->on_device()) munmap(found->backing, size);
    the_machine().allocations.erase(start);
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, std::size_t /*size*/, const CUmemAccessDesc* access,
                        std::size_t /*count*/) {
  return api(__func__, none, [&] {
    if (access->location.type != CU_MEM_LOCATION_TYPE_DEVICE) return;
    the_machine().allocations.at(start).access.at(access->location.id) = access->flags;
  });
}

CUresult cuMemGetAccess(unsigned long long* flags, const CUmemLocation* from, CUdeviceptr at) {
  return api(__func__, none, [&] {
    const allocation* const found = find_allocation(at);
    if (!found || !found->is_mapping()) throw refusal{CUDA_ERROR_INVALID_VALUE};
    *flags = found->access.at(from->id);
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
