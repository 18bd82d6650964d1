// The driver, called from C in a loop, as the floor for each case. Loaded with ctypes.
#include <cuda.h>
#include <dlfcn.h>

#include <cstddef>

namespace {

template <class Call>
CUresult repeat(CUstream stream, int times, bool wait, Call call) {
  CUresult result = CUDA_SUCCESS;
  for (int i = 0; i < times && result == CUDA_SUCCESS; ++i) {
    result = call();
    if (wait && result == CUDA_SUCCESS) result = cuStreamSynchronize(stream);
  }
  return result;
}

}  // namespace

extern "C" {

CUresult raw_fill(CUstream stream, int times, bool wait, CUdeviceptr dst, std::size_t size,
                  unsigned value, int width) {
  return repeat(stream, times, wait, [&] {
    if (width == 1) return cuMemsetD8Async(dst, static_cast<unsigned char>(value), size, stream);
    if (width == 2)
      return cuMemsetD16Async(dst, static_cast<unsigned short>(value), size / 2, stream);
    return cuMemsetD32Async(dst, value, size / 4, stream);
  });
}

CUresult raw_copy(CUstream stream, int times, bool wait, CUdeviceptr dst, CUdeviceptr src,
                  std::size_t size) {
  return repeat(stream, times, wait, [&] { return cuMemcpyAsync(dst, src, size, stream); });
}

// Looked up by name, since CUDA 12.0's header lacks it. It needs a driver for CUDA 13.
CUresult raw_copy_batch(CUstream stream, int times, bool wait, CUdeviceptr* dsts, CUdeviceptr* srcs,
                        std::size_t* sizes, std::size_t count) {
  struct attributes {
    int source_order = 1;  // in stream order
    int hints_and_flags[5] = {};
  } in_order;
  std::size_t from = 0;
  using function = CUresult(CUdeviceptr*, CUdeviceptr*, std::size_t*, std::size_t, attributes*,
                            std::size_t*, std::size_t, CUstream);
  auto* const batch = reinterpret_cast<function*>(dlsym(RTLD_DEFAULT, "cuMemcpyBatchAsync_v2"));
  if (!batch) return CUDA_ERROR_NOT_FOUND;
  return repeat(stream, times, wait,
                [&] { return batch(dsts, srcs, sizes, count, &in_order, &from, 1, stream); });
}

CUresult raw_allocate(CUstream stream, int times, bool wait, std::size_t size) {
  return repeat(stream, times, wait, [&] {
    CUdeviceptr memory = 0;
    const CUresult result = cuMemAllocAsync(&memory, size, stream);
    return result == CUDA_SUCCESS ? cuMemFreeAsync(memory, stream) : result;
  });
}
}
