#include "cuda/resources/pointers.hpp"

#include <algorithm>
#include <array>

#include "cuda/driver/driver.hpp"

namespace devbuf::cuda {
namespace {

// The driver's attributes of one address. All are zero for memory that it does not know.
struct attributes {
  explicit attributes(address at) {
    std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_IS_MANAGED,
                     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                     CU_POINTER_ATTRIBUTE_RANGE_SIZE,     CU_POINTER_ATTRIBUTE_ACCESS_FLAGS,
                     CU_POINTER_ATTRIBUTE_CONTEXT};
    std::array<void*, names.size()> values{&type, &managed, &ordinal, &start,
                                           &size, &access,  &context};
    driver.pointer_attributes(static_cast<unsigned>(names.size()), names.data(), values.data(), at);
  }

  unsigned type = 0;
  unsigned managed = 0;
  int ordinal = 0;
  CUdeviceptr start = 0;
  std::size_t size = 0;
  unsigned long long access = 0;
  CUcontext context = nullptr;  // null for memory from a pool or from cuMemCreate
};

template <class T>
T attribute_of(address at, CUpointer_attribute name) {
  T value{};
  void* into = &value;
  driver.pointer_attributes(1U, &name, &into, at);
  return value;
}

constexpr unsigned long long no_access = CU_MEM_ACCESS_FLAGS_PROT_NONE;
constexpr unsigned long long read_only = CU_MEM_ACCESS_FLAGS_PROT_READ;
constexpr unsigned long long full_access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

// Memory without a context is open only to the GPUs that its owner has named. The ACCESS_FLAGS
// attribute does not tell, since it depends on the thread's current context.
unsigned long long access_from(int ordinal, address at) {
  CUmemLocation gpu{CU_MEM_LOCATION_TYPE_DEVICE, ordinal};
  if (auto* const pool = attribute_of<CUmemoryPool>(at, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)) {
    CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
    driver.pool_access(&flags, pool, &gpu);
    return flags;
  }
  unsigned long long flags = no_access;
  const CUresult result = driver.mapping_access.attempt(&flags, &gpu, at);
  if (result == CUDA_ERROR_INVALID_VALUE) return no_access;  // nothing is mapped there
  check(result, driver.mapping_access.name);
  return flags;
}

// For memory without a context the driver gives the whole reserved address range, of which only a
// part may be mapped. So we ask about both ends, and the answer serves for these bytes alone.
unsigned long long access_to_ends(int ordinal, extent bytes) {
  return access_from(ordinal, bytes.low) & access_from(ordinal, bytes.high - 1);
}

pointer_info locate_device_memory(const attributes& found, extent bytes) {
  const memory_location at{static_cast<std::int16_t>(found.ordinal), memory_kind::device};
  if (found.context || found.access == full_access)
    return {at, {found.start, found.start + found.size}};
  const unsigned long long access = access_to_ends(found.ordinal, bytes);
  if (access == no_access) {
    fail(failure::value, "the ", bytes.size(), " bytes at ", hex{bytes.low}, " are not mapped for ",
         device_label(found.ordinal), "; give it access with cuMemSetAccess");
  }
  return {at, bytes, access == read_only};
}

pointer_info locate_host_memory(const attributes& found, extent bytes) {
  const memory_location at{static_cast<std::int16_t>(found.ordinal), memory_kind::pinned};
  const pointer_info staged{.at = {.maybe_pinned = true}, .partly_pinned = true};
  if (found.context) {
    const extent range{found.start, found.start + found.size};
    return range.contains(bytes) ? pointer_info{at, range, found.access == read_only} : staged;
  }
  unsigned long long access = bytes.size() <= found.size ? full_access : no_access;
  for (int i = 0; i < back_ends.gpus().count() && access != no_access; ++i) {
    access &= access_to_ends(i, bytes);
  }
  return access == no_access ? staged : pointer_info{at, bytes, access == read_only};
}

}  // namespace

bool driver_knows(address at) {
  return attribute_of<unsigned>(at, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != 0;
}

pointer_info ask_driver(extent bytes) {
  const attributes found(bytes.low);
  if (found.type == 0) return {};
  if (found.managed != 0) {
    return {{static_cast<std::int16_t>(found.ordinal), memory_kind::managed},
            {found.start, found.start + found.size}};
  }
  return found.type == CU_MEMORYTYPE_DEVICE ? locate_device_memory(found, bytes)
                                            : locate_host_memory(found, bytes);
}

}  // namespace devbuf::cuda
