// Carries out the pieces of a plan that have a file on one side, for both back ends.
#pragma once

#include "core/backend/device_queue.hpp"
#include "core/backend/plan_executor.hpp"

namespace devbuf {

// What the file transfers of one request share. It lives on the stack of the thread that runs them.
struct file_context {
  const request& work;
  device_queue& backend;
  tracked_queue& on;  // the layer above `backend`
  const execution& how;
  bool in_job;
  device_queue* follower = nullptr;  // null, or the queue that `backend` stands in for
  // Staging that the GPU may still be using. The caller gives it to `on`, after an error too.
  small_vector<intrusive_ptr<memory_owner>, 8> leases;
  std::size_t rings = 0;  // how many file_rings are running, one inside the other
};

// Carries out a whole plan, having checked that no file has become too short for it. On return the
// files and all host memory are done with. Returns whether work on GPU memory may still be queued.
// The pieces get reordered.
bool execute_with_files(file_context& with, plan& pieces);

// The driver's batched copy, which fills the bus best, refuses a default stream. So a long read for
// a default stream should run on a side stream.
bool suits_side_stream(const device_queue& wanted, const plan& pieces) noexcept;

// Carries out the plan on `with.backend`, a side stream, with events before and after it that give
// it its place on `wanted`.
bool execute_with_files_aside(file_context& with, plan& pieces, device_queue& wanted);

}  // namespace devbuf
