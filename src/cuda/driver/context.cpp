#include "cuda/driver/context.hpp"

#include <array>

namespace devbuf::cuda {

void refuse_after_fork() {
  throw error(failure::cuda,
              "CUDA was started before this process forked, so it cannot be used here; use the "
              "'spawn' start method, or device 'cpu'",
              {.code = 3, .name = "CUDA_ERROR_NOT_INITIALIZED"});
}

bool reads_pageable_in_place(int ordinal) {
  CUdevice device = 0;
  driver.device_get(&device, ordinal);
  int value = 0;
  driver.device_attribute(&value, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES,
                          device);
  return value != 0;
}

context::context(int device_ordinal) : ordinal(device_ordinal) {
  CUdevice device = 0;
  driver.device_get(&device, ordinal);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver.device_attribute(&value, which, device);
    return static_cast<unsigned>(value);
  };
  architecture = static_cast<int>(10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                                  attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  widest_pitch = attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH);
  has_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
  pins_keep_address = attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0;
  reads_pageable = reads_pageable_in_place(ordinal);
  can_prefetch = attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS) != 0;
  can_map = attribute(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) != 0;
  can_share = attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) != 0;
  maps_for_rdma = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) != 0;
  std::array<char, 32> bus_id{};
  driver.device_bus_id(bus_id.data(), static_cast<int>(bus_id.size() - 1), device);
  numa_node = numa::node_of_device(bus_id.data());
  driver.device_memory(&total_memory, device);
  driver.retain_primary(&handle, device);
}

}  // namespace devbuf::cuda
