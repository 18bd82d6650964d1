// The CUDA driver's entry points, and its errors.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>

#include "core/base/error.hpp"

namespace devbuf::cuda {

// Each line has a field, a function, and the CUDA version to look it up at. That version selects
// the signature, so it is fixed here and never follows the installed driver's.
#define DEVBUF_DRIVER(X)                                             \
  X(device_count, cuDeviceGetCount, 2000)                            \
  X(device_get, cuDeviceGet, 2000)                                   \
  X(device_name, cuDeviceGetName, 2000)                              \
  X(device_attribute, cuDeviceGetAttribute, 2000)                    \
  X(device_memory, cuDeviceTotalMem, 3020)                           \
  X(device_uuid, cuDeviceGetUuid, 11040)                             \
  X(device_bus_id, cuDeviceGetPCIBusId, 4010)                        \
  X(can_access_peer, cuDeviceCanAccessPeer, 4000)                    \
  X(retain_primary, cuDevicePrimaryCtxRetain, 7000)                  \
  X(current_context, cuCtxGetCurrent, 4000)                          \
  X(push_context, cuCtxPushCurrent, 4000)                            \
  X(pop_context, cuCtxPopCurrent, 4000)                              \
  X(context_device, cuCtxGetDevice, 2000)                            \
  X(synchronize_context, cuCtxSynchronize, 2000)                     \
  X(priority_range, cuCtxGetStreamPriorityRange, 5050)               \
  X(memory_info, cuMemGetInfo, 3020)                                 \
  X(alloc, cuMemAlloc, 3020)                                         \
  X(alloc_managed, cuMemAllocManaged, 6000)                          \
  X(free, cuMemFree, 3020)                                           \
  X(alloc_pinned, cuMemHostAlloc, 2020)                              \
  X(free_pinned, cuMemFreeHost, 2000)                                \
  X(pin, cuMemHostRegister, 6050)                                    \
  X(unpin, cuMemHostUnregister, 4000)                                \
  X(device_pointer, cuMemHostGetDevicePointer, 3020)                 \
  X(pointer_attributes, cuPointerGetAttributes, 7000)                \
  X(prefetch, cuMemPrefetchAsync, 8000)                              \
  X(advise, cuMemAdvise, 8000)                                       \
  X(page_size, cuMemGetAllocationGranularity, 10020)                 \
  X(reserve_addresses, cuMemAddressReserve, 10020)                   \
  X(free_addresses, cuMemAddressFree, 10020)                         \
  X(create_pages, cuMemCreate, 10020)                                \
  X(release_pages, cuMemRelease, 10020)                              \
  X(export_pages, cuMemExportToShareableHandle, 10020)               \
  X(import_pages, cuMemImportFromShareableHandle, 10020)             \
  X(map, cuMemMap, 10020)                                            \
  X(unmap, cuMemUnmap, 10020)                                        \
  X(set_mapping_access, cuMemSetAccess, 10020)                       \
  X(mapping_access, cuMemGetAccess, 10020)                           \
  X(pool_access, cuMemPoolGetAccess, 11020)                          \
  X(set_pool_access, cuMemPoolSetAccess, 11020)                      \
  X(create_pool, cuMemPoolCreate, 11020)                             \
  X(alloc_pooled, cuMemAllocFromPoolAsync, 11020)                    \
  X(free_pooled, cuMemFreeAsync, 11020)                              \
  X(copy, cuMemcpyAsync, 4000)                                       \
  X(copy_pitched, cuMemcpy2DAsync, 3020)                             \
  X(copy_peer, cuMemcpyPeerAsync, 4000)                              \
  X(set8, cuMemsetD8Async, 3020)                                     \
  X(set16, cuMemsetD16Async, 3020)                                   \
  X(set32, cuMemsetD32Async, 3020)                                   \
  X(set8_pitched, cuMemsetD2D8Async, 3020)                           \
  X(create_stream, cuStreamCreate, 2000)                             \
  X(create_ranked_stream, cuStreamCreateWithPriority, 5050)          \
  X(stream_priority, cuStreamGetPriority, 5050)                      \
  X(destroy_stream, cuStreamDestroy, 4000)                           \
  X(query_stream, cuStreamQuery, 2000)                               \
  X(synchronize_stream, cuStreamSynchronize, 2000)                   \
  X(wait_event, cuStreamWaitEvent, 3020)                             \
  X(add_callback, cuStreamAddCallback, 5000)                         \
  X(stream_id, cuStreamGetId, 12000)                                 \
  X(stream_context, cuStreamGetCtx, 9020)                            \
  X(is_capturing, cuStreamIsCapturing, 10000)                        \
  X(capture_info, cuStreamGetCaptureInfo, 11030)                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010) \
  X(create_user_object, cuUserObjectCreate, 11030)                   \
  X(release_user_object, cuUserObjectRelease, 11030)                 \
  X(retain_in_graph, cuGraphRetainUserObject, 11030)                 \
  X(create_event, cuEventCreate, 2000)                               \
  X(destroy_event, cuEventDestroy, 4000)                             \
  X(record_event, cuEventRecord, 2000)                               \
  X(query_event, cuEventQuery, 2000)                                 \
  X(elapsed_time, cuEventElapsedTime, 2000)                          \
  X(create_linker, cuLinkCreate, 6050)                               \
  X(add_to_linker, cuLinkAddData, 6050)                              \
  X(link, cuLinkComplete, 5050)                                      \
  X(destroy_linker, cuLinkDestroy, 5050)                             \
  X(load_module, cuModuleLoadData, 2000)                             \
  X(module_function, cuModuleGetFunction, 2000)                      \
  X(launch, cuLaunchKernel, 4000)

// One entry point, with its name for error messages.
template <class Pointer>
struct driver_function {
  Pointer address = nullptr;
  const char* name = nullptr;

  // Returns the driver's result, for calls where a failure is an expected answer.
  template <class... Args>
  CUresult attempt(Args... args) const noexcept {
    return address(args...);
  }

  // Throws the driver's error.
  template <class... Args>
  [[gnu::always_inline]] void operator()(Args... args) const;
};

// CUmemcpyAttributes, which the 12.0 headers lack.
struct copy_attributes {
  int source_order = 1;  // the source is read in stream order
  int location_hints[4] = {};
  unsigned flags = 1;  // CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
};

// load_driver() fills in the table once. After that any thread may call, without the GIL.
struct driver_table {
  int version = 0;
// NOLINTBEGIN(bugprone-macro-parentheses): `field` is the name being declared.
#define DEVBUF_FIELD(field, symbol, at) \
  driver_function<PFN_##symbol##_v##at> field{nullptr, #symbol};
  DEVBUF_DRIVER(DEVBUF_FIELD)
#undef DEVBUF_FIELD
  // NOLINTEND(bugprone-macro-parentheses)

  // From CUDA 12.5, and null before. For a stream of a green context it gives the primary context,
  // and the green one beside it. The 12.0 headers have no type for it.
  driver_function<CUresult (*)(CUstream, CUcontext*, void**)> stream_contexts{nullptr,
                                                                              "cuStreamGetCtx"};
  // From CUDA 12.8, and null before. cuMemcpyBatchAsync refuses the legacy stream.
  driver_function<CUresult (*)(CUdeviceptr*, CUdeviceptr*, std::size_t*, std::size_t,
                               copy_attributes*, std::size_t*, std::size_t, std::size_t*, CUstream)>
      copy_batch{nullptr, "cuMemcpyBatchAsync"};
};

// Usable once load_driver() has returned true.
inline constinit driver_table driver;

// Opens and initialises the driver; one thread at a time. Returns false, and the reason, if there
// is no driver or no GPU. Throws for a driver that is there but does not work.
bool load_driver(error& why_not);

// Whether some library has initialised the driver in this process. It starts nothing.
bool driver_in_use();

// The error for a failed call. Its name and meaning come from our own table, so this works even if
// the driver did not load.
error driver_error(CUresult code, const std::string& call);

[[noreturn, gnu::cold]] void throw_driver_error(CUresult code, const char* call);

inline void check(CUresult code, const char* call) {
  if (code != CUDA_SUCCESS) [[unlikely]]
    throw_driver_error(code, call);
}

// For queries: false if the work is not over.
inline bool check_ready(CUresult code, const char* call) {
  if (code == CUDA_ERROR_NOT_READY) return false;
  check(code, call);
  return true;
}

template <class Pointer>
template <class... Args>
inline void driver_function<Pointer>::operator()(Args... args) const {
  check(address(args...), name);
}

}  // namespace devbuf::cuda
