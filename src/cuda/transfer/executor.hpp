// Carries out a plan on a CUDA stream, by handing each of its lists to the route for that list.
#pragma once

#include "core/plan/plan.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

// Returns whether some of the work may still be queued. It waits for the stream if the plan writes
// pageable memory, and may wait for room in an arena.
bool execute_plan(const target& on, const plan& work);

// See device_queue::record.
intrusive_ptr<recording> record_plan(target& on, plan& work);

// Whether the plan of a gather or a scatter is sure to be queued within microseconds, however busy
// the stream is. If not, an asynchronous call must leave it to a job.
bool runs_promptly(const tracked_queue& queue, gpu_resources& gpu, request& work);

}  // namespace devbuf::cuda
