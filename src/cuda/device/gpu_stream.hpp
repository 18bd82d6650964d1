// CUDA streams, devbuf's own and other libraries', as the core's device queues.
#pragma once

#include "core/stream/stream.hpp"
#include "cuda/resources/gpu_resources.hpp"

namespace devbuf::cuda {

// Makes a non-blocking CUDA stream. The priority is clamped to the GPU's range.
intrusive_ptr<device_queue> create_queue(gpu_resources& gpu, int priority);

// A new stream object over a handle that someone else owns.
intrusive_ptr<stream> borrow_stream(gpu_resources& gpu, stream_handle handle);

// The one stream object for a handle, so that all its users share one job queue and one hold queue.
// Only a capturing stream gets a new stand-in each time. `home` is the GPU of a default handle, and
// is ignored for any other.
intrusive_ptr<stream> find_stream(stream_handle handle, device* home);

}  // namespace devbuf::cuda
