// Copies and memsets.
#include <algorithm>
#include <cstring>

#include "machine.hpp"

using namespace test_driver;

namespace {

// Null for pageable memory. Like the real driver, it goes by the first byte.
const allocation* check_range(CUdeviceptr at, std::size_t size, bool peer = false) {
  const allocation* const found = find_allocation(at);
  if (found && size > found->start + found->size - at) {
    reject(CUDA_ERROR_INVALID_VALUE, "a transfer runs past the end of an allocation");
  }
  if (found && found->on_device() && found->device != current_context()->device && !peer) {
    reject(CUDA_ERROR_INVALID_VALUE, "another GPU's memory without a peer copy");
  }
  return found;
}

void copy(CUdeviceptr dst, CUdeviceptr src, std::size_t size, CUstream stream, bool peer = false) {
  constexpr std::size_t inline_limit = 64 << 10;
  static const bool reads_in_place = setting("HOST_PAGE_TABLES", 0) != 0;
  const auto on = queue_in_context(stream);
  const allocation* const to = check_range(dst, size, peer);
  const allocation* const from = check_range(src, size, peer);
  if (dst < src + size && src < dst + size) reject(CUDA_ERROR_INVALID_VALUE, "an overlapping copy");
  auto* const host_dst = reinterpret_cast<std::byte*>(dst);
  const auto* const host_src = reinterpret_cast<const std::byte*>(src);

  if (to && from && (on->capture || !to->on_host() || !from->on_host())) {
    enqueue(on, {[=] { std::memcpy(reach(dst, size, true), reach(src, size, false), size); }});
    return;
  }
  spoil_capture(*on, "a copy of pageable memory");
  if (to && !to->on_host() && !from && reads_in_place) {
    enqueue(on, {[=] { std::memcpy(reach(dst, size, true), host_src, size); }});
    return;
  }
  if (to && !to->on_host() && size <= inline_limit) {
    enqueue(on, {[=, saved = std::vector(host_src, host_src + size)] {
              std::memcpy(reach(dst, size, true), saved.data(), size);
            }});
    return;
  }
  // Larger pageable copies, and all from host to host, block the caller.
  const bool dst_known = to != nullptr;
  const bool src_known = from != nullptr;
  wait({on, on->issued()});
  std::memcpy(dst_known ? reach(dst, size, true) : host_dst,
              src_known ? reach(src, size, false) : host_src, size);
}

template <class Word>
void set(CUdeviceptr dst, std::size_t pitch, Word value, std::size_t width, std::size_t height,
         CUstream stream) {
  const std::size_t span = (height - 1) * pitch + width * sizeof value;
  if (dst % sizeof value != 0) reject(CUDA_ERROR_INVALID_VALUE, "a misaligned memset");
  if (!check_range(dst, span)) reject(CUDA_ERROR_INVALID_VALUE, "a memset of pageable memory");
  enqueue(queue_in_context(stream), {[=] {
            std::byte* const start = reach(dst, span, true);
            for (std::size_t row = 0; row < height; ++row) {
              std::fill_n(reinterpret_cast<Word*>(start + row * pitch), width, value);
            }
          }});
}

}  // namespace

// It knows only batches with one set of attributes, whose first field asks for stream order.
CUresult test_driver::copy_batch_12080(const CUdeviceptr* dsts, const CUdeviceptr* srcs,
                                       const std::size_t* sizes, std::size_t count,
                                       const int* attributes, const std::size_t* firsts,
                                       std::size_t attribute_count, std::size_t* failed,
                                       CUstream stream) {
  return api("cuMemcpyBatchAsync", needs_context, [&] {
    *failed = SIZE_MAX;
    if (!stream || stream == CU_STREAM_LEGACY || attribute_count != 1 || *firsts != 0 ||
        *attributes != 1) {
      reject(CUDA_ERROR_INVALID_VALUE, "a batch on the legacy stream, or with other attributes");
    }
    spoil_capture(*queue_in_context(stream), "a batch of copies");
    for (std::size_t i = count; i-- > 0;) copy(dsts[i], srcs[i], sizes[i], stream);
  });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, std::size_t size, CUstream stream) {
  return api_on(stream, __func__, [&] { copy(dst, src, size, stream); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src,
                           CUcontext src_context, std::size_t size, CUstream stream) {
  return api(__func__, needs_context, [&] {
    for (const auto& [at, context] : {std::pair(dst, dst_context), std::pair(src, src_context)}) {
      const allocation* const found = find_allocation(at);
      if (!found || found->device != context->device)
        reject(CUDA_ERROR_INVALID_VALUE, "a peer copy's context is wrong");
    }
    spoil_capture(*queue_of(stream), "a peer copy");
    copy(dst, src, size, stream, true);
  });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* shape, CUstream stream) {
  return api(__func__, needs_context, [&] {
    if (std::min(shape->dstPitch, shape->srcPitch) < shape->WidthInBytes ||
        std::max(shape->dstPitch, shape->srcPitch) > INT32_MAX) {
      reject(CUDA_ERROR_INVALID_VALUE, "a pitch out of range");
    }
    const auto* const to =
        check_range(shape->dstDevice, (shape->Height - 1) * shape->dstPitch + shape->WidthInBytes);
    const auto* const from =
        check_range(shape->srcDevice, (shape->Height - 1) * shape->srcPitch + shape->WidthInBytes);
    // The documentation lets the driver refuse pitches that it did not choose.
    if (to && from && to->on_device() && from->on_device() && shape->dstPitch % 2 != 0) {
      throw refusal{CUDA_ERROR_INVALID_VALUE};
    }
    for (std::size_t row = 0; row < shape->Height; ++row) {
      copy(shape->dstDevice + row * shape->dstPitch, shape->srcDevice + row * shape->srcPitch,
           shape->WidthInBytes, stream);
    }
  });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, std::size_t count, CUstream stream) {
  return api_on(stream, __func__, [&] { set(dst, 0, value, count, 1, stream); });
}

CUresult cuMemsetD16Async(CUdeviceptr dst, unsigned short value, std::size_t count,
                          CUstream stream) {
  return api_on(stream, __func__, [&] { set(dst, 0, value, count, 1, stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned value, std::size_t count, CUstream stream) {
  return api_on(stream, __func__, [&] { set(dst, 0, value, count, 1, stream); });
}

CUresult cuMemsetD2D8Async(CUdeviceptr dst, std::size_t pitch, unsigned char value,
                           std::size_t width, std::size_t height, CUstream stream) {
  return api(__func__, needs_context, [&] { set(dst, pitch, value, width, height, stream); });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
