// Carries out the pieces of a plan that have a file on one side, for both back ends.
#pragma once

#include "core/stream/device_queue.hpp"

namespace devbuf {

// What the file transfers of one request share. It lives on the stack of the thread that runs them.
struct file_context {
  const request& work;
  device_queue& backend;
  tracked_queue& holder;
  const execution& how;
  bool in_job;
  device_queue* follower;  // null, or the queue that `backend` stands in for
  // Staging that the GPU may still be using. The caller gives it to `holder`, after an error too.
  small_vector<intrusive_ptr<ref_counted>, 8> leases;
  std::size_t rings = 0;  // how many are running, one inside the other
};

// Throws if a file has become too short for its pieces.
void check_file_sizes(const request& work, const plan& pieces);

// On return the files and all host memory are done with. Returns whether work on GPU memory may
// still be queued. It reorders the pieces.
bool transfer_files(file_context& with, plan& pieces);

}  // namespace devbuf
