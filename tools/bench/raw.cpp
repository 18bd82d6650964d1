// The driver, called from C in a loop, as the floor for each case. Loaded with ctypes.
#include <cuda.h>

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

CUresult raw_allocate(CUstream stream, int times, bool wait, std::size_t size) {
  return repeat(stream, times, wait, [&] {
    CUdeviceptr memory = 0;
    const CUresult result = cuMemAllocAsync(&memory, size, stream);
    return result == CUDA_SUCCESS ? cuMemFreeAsync(memory, stream) : result;
  });
}
}
