// The kernels' entry points. embed_kernels.py compiles this file at build time.
#define DEVBUF_BODY __device__ __forceinline__
#define DEVBUF_GLOBAL __device__
#define DEVBUF_UNROLL _Pragma("unroll")
#define DEVBUF_KEEP_ROLLED _Pragma("unroll 1")

namespace devbuf::kernels {

// Tells the compiler that the address is in global memory, so that each access need not check.
template <class T>
DEVBUF_BODY T* global_pointer(unsigned long long at) {
  return static_cast<T*>(__cvta_global_to_generic(at));
}

template <class T>
DEVBUF_BODY T load(unsigned long long at) {
  return *global_pointer<const T>(at);
}

template <class T>
DEVBUF_BODY void store(unsigned long long at, T value) {
  *global_pointer<T>(at) = value;
}

extern __shared__ __align__(16) unsigned char shared_memory[];

template <class T>
DEVBUF_BODY T load_shared(unsigned at) {
  return *reinterpret_cast<const T*>(shared_memory + at);
}

template <class T>
DEVBUF_BODY void store_shared(unsigned at, T value) {
  *reinterpret_cast<T*>(shared_memory + at) = value;
}

template <class Step>
DEVBUF_BODY void in_phase(Step step) {
  step({threadIdx.x, blockDim.x});
  __syncthreads();
}

}  // namespace devbuf::kernels

#include "cuda/kernels/convert_bodies.hpp"
#include "cuda/kernels/copy_bodies.hpp"
#include "cuda/kernels/crc_bodies.hpp"
#include "cuda/kernels/tiled_bodies.hpp"

namespace devbuf::kernels {

#define DEVBUF_ENTRY(name, argument, body)                                               \
  extern "C" __global__ void __launch_bounds__(most_threads) name(const argument args) { \
    body(args, {blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x});         \
  }
DEVBUF_THREAD_KERNELS(DEVBUF_ENTRY)

// Several blocks must share an SM, so that some read while the others write.
#define DEVBUF_BLOCK_ENTRY(name, argument, body)                                                  \
  extern "C" __global__ void __launch_bounds__(most_tiled_threads, 4) name(const argument args) { \
    body(args, {blockIdx.x, gridDim.x});                                                          \
  }
DEVBUF_BLOCK_KERNELS(DEVBUF_BLOCK_ENTRY)

}  // namespace devbuf::kernels
