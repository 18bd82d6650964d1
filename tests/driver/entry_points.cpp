// cuGetProcAddress. Like a real driver, it gives the signature that a function had at the version
// asked for, and knows nothing that came after the version it poses as.
#include <cuda.h>
#include <cudaTypedefs.h>

#include <algorithm>
#include <string_view>

#include "machine.hpp"

namespace test_driver {
namespace {

// The signatures that came after the 12.0 headers. They are not exported, as 12.0 lacks them.

CUresult context_device_13000(CUdevice* device, CUcontext context) {
  if (!context) return cuCtxGetDevice(device);
  return api("cuCtxGetDevice", none, [&] { *device = context->device; });
}

CUresult stream_context_12050(CUstream stream, CUcontext* context, void** green_context) {
  const CUresult result = cuStreamGetCtx(stream, context);
  if (result != CUDA_SUCCESS) return result;
  if (green_context) *green_context = (*context)->green ? *context : nullptr;
  *context = whole_context(*context);
  return result;
}

CUresult capture_info_12030(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                            CUgraph* graph, const CUgraphNode** dependencies, const void** edges,
                            std::size_t* count) {
  if (edges) *edges = nullptr;
  return cuStreamGetCaptureInfo(stream, status, id, graph, dependencies, count);
}

// Stands for the signatures that devbuf must not ask for. Most have 32-bit addresses and sizes.
CUresult obsolete() {
  return api(__func__, none,
             [] { reject(CUDA_ERROR_NOT_SUPPORTED, "an obsolete signature was called"); });
}

struct entry_point {
  std::string_view name;
  int since;
  void* function;
};

// The cast has the compiler check the signature against NVIDIA's for that version.
#define CURRENT(name, since) {#name, since, reinterpret_cast<void*>(PFN_##name##_v##since{name})}
#define LATER(name, since, function) {#name, since, reinterpret_cast<void*>(function)}
#define OBSOLETE(name, since) {#name, since, reinterpret_cast<void*>(obsolete)}

// Every version of each function in CUDA 13.0's cudaTypedefs.h, oldest first.
const entry_point entry_points[] = {
    CURRENT(cuCtxGetCurrent, 4000),
    CURRENT(cuCtxGetDevice, 2000),
    LATER(cuCtxGetDevice, 13000, context_device_13000),
    CURRENT(cuCtxGetStreamPriorityRange, 5050),
    OBSOLETE(cuCtxPopCurrent, 2000),
    CURRENT(cuCtxPopCurrent, 4000),
    OBSOLETE(cuCtxPushCurrent, 2000),
    CURRENT(cuCtxPushCurrent, 4000),
    CURRENT(cuCtxSynchronize, 2000),
    OBSOLETE(cuCtxSynchronize, 13000),
    CURRENT(cuDeviceCanAccessPeer, 4000),
    CURRENT(cuDeviceGet, 2000),
    CURRENT(cuDeviceGetAttribute, 2000),
    CURRENT(cuDeviceGetCount, 2000),
    CURRENT(cuDeviceGetName, 2000),
    CURRENT(cuDeviceGetPCIBusId, 4010),
    OBSOLETE(cuDeviceGetUuid, 9020),
    LATER(cuDeviceGetUuid, 11040, cuDeviceGetUuid_v2),
    CURRENT(cuDevicePrimaryCtxRetain, 7000),
    OBSOLETE(cuDeviceTotalMem, 2000),
    CURRENT(cuDeviceTotalMem, 3020),
    CURRENT(cuEventCreate, 2000),
    OBSOLETE(cuEventDestroy, 2000),
    CURRENT(cuEventDestroy, 4000),
    CURRENT(cuEventElapsedTime, 2000),
    LATER(cuEventElapsedTime, 12080, cuEventElapsedTime),
    CURRENT(cuEventQuery, 2000),
    CURRENT(cuEventRecord, 2000),
    CURRENT(cuGraphRetainUserObject, 11030),
    CURRENT(cuLaunchKernel, 4000),
    OBSOLETE(cuLinkAddData, 5050),
    CURRENT(cuLinkAddData, 6050),
    CURRENT(cuLinkComplete, 5050),
    OBSOLETE(cuLinkCreate, 5050),
    CURRENT(cuLinkCreate, 6050),
    CURRENT(cuLinkDestroy, 5050),
    CURRENT(cuMemAddressFree, 10020),
    CURRENT(cuMemAddressReserve, 10020),
    CURRENT(cuMemAdvise, 8000),
    OBSOLETE(cuMemAdvise, 12020),
    OBSOLETE(cuMemAlloc, 2000),
    CURRENT(cuMemAlloc, 3020),
    CURRENT(cuMemAllocFromPoolAsync, 11020),
    CURRENT(cuMemAllocManaged, 6000),
    CURRENT(cuMemCreate, 10020),
    CURRENT(cuMemExportToShareableHandle, 10020),
    OBSOLETE(cuMemFree, 2000),
    CURRENT(cuMemFree, 3020),
    CURRENT(cuMemFreeAsync, 11020),
    CURRENT(cuMemFreeHost, 2000),
    CURRENT(cuMemGetAccess, 10020),
    CURRENT(cuMemGetAllocationGranularity, 10020),
    OBSOLETE(cuMemGetInfo, 2000),
    CURRENT(cuMemGetInfo, 3020),
    CURRENT(cuMemHostAlloc, 2020),
    OBSOLETE(cuMemHostGetDevicePointer, 2020),
    CURRENT(cuMemHostGetDevicePointer, 3020),
    OBSOLETE(cuMemHostRegister, 4000),
    CURRENT(cuMemHostRegister, 6050),
    CURRENT(cuMemHostUnregister, 4000),
    CURRENT(cuMemImportFromShareableHandle, 10020),
    CURRENT(cuMemMap, 10020),
    CURRENT(cuMemPoolCreate, 11020),
    CURRENT(cuMemPoolGetAccess, 11020),
    CURRENT(cuMemPoolSetAccess, 11020),
    CURRENT(cuMemPrefetchAsync, 8000),
    OBSOLETE(cuMemPrefetchAsync, 12020),
    CURRENT(cuMemRelease, 10020),
    CURRENT(cuMemSetAccess, 10020),
    CURRENT(cuMemUnmap, 10020),
    OBSOLETE(cuMemcpy2DAsync, 2000),
    CURRENT(cuMemcpy2DAsync, 3020),
    CURRENT(cuMemcpyAsync, 4000),
    LATER(cuMemcpyBatchAsync, 12080, copy_batch_12080),
    OBSOLETE(cuMemcpyBatchAsync, 13000),
    CURRENT(cuMemcpyPeerAsync, 4000),
    CURRENT(cuMemsetD16Async, 3020),
    CURRENT(cuMemsetD2D8Async, 3020),
    CURRENT(cuMemsetD32Async, 3020),
    CURRENT(cuMemsetD8Async, 3020),
    CURRENT(cuModuleGetFunction, 2000),
    CURRENT(cuModuleLoadData, 2000),
    CURRENT(cuPointerGetAttributes, 7000),
    CURRENT(cuStreamAddCallback, 5000),
    CURRENT(cuStreamCreate, 2000),
    CURRENT(cuStreamCreateWithPriority, 5050),
    OBSOLETE(cuStreamDestroy, 2000),
    CURRENT(cuStreamDestroy, 4000),
    OBSOLETE(cuStreamGetCaptureInfo, 10010),
    CURRENT(cuStreamGetCaptureInfo, 11030),
    LATER(cuStreamGetCaptureInfo, 12030, capture_info_12030),
    CURRENT(cuStreamGetCtx, 9020),
    LATER(cuStreamGetCtx, 12050, stream_context_12050),
    CURRENT(cuStreamGetId, 12000),
    CURRENT(cuStreamGetPriority, 5050),
    CURRENT(cuStreamIsCapturing, 10000),
    CURRENT(cuStreamQuery, 2000),
    CURRENT(cuStreamSynchronize, 2000),
    CURRENT(cuStreamWaitEvent, 3020),
    CURRENT(cuThreadExchangeStreamCaptureMode, 10010),
    CURRENT(cuUserObjectCreate, 11030),
    CURRENT(cuUserObjectRelease, 11030),
};

#undef CURRENT
#undef LATER
#undef OBSOLETE

}  // namespace
}  // namespace test_driver

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" CUresult cuGetProcAddress(const char* name, void** function, int version,
                                     cuuint64_t flags, CUdriverProcAddressQueryResult* status) {
  using namespace test_driver;
  const int posing_as = setting("VERSION", 13000);
  if (version > posing_as) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult result = injected_result(__func__)) return result;
  if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
  *function = nullptr;
  CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const entry_point& each : entry_points) {
    if (each.name != name || each.since > posing_as) continue;
    if (each.since <= version) *function = each.function;
    found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  }
  if (status) *status = found;
  return CUDA_SUCCESS;
}
