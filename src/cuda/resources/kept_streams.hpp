// CUDA streams that must never be destroyed, because PyTorch's record_stream() was given them.
#pragma once

#include <algorithm>
#include <mutex>
#include <vector>

#include "cuda/driver/driver.hpp"

namespace devbuf::cuda {

// New Streams reuse them, so that their number stays bounded. Any thread may call, under `mutex_`,
// inside a relaxed_capture_scope.
class kept_stream_list {
 public:
  void put(CUstream raw, int priority) {
    const std::scoped_lock guard(mutex_);
    streams_.push_back({raw, priority});
  }

  // Null if none is idle. A stream that still has work would hold up its next user.
  CUstream take_idle(int priority) {
    const std::scoped_lock guard(mutex_);
    const auto found = std::ranges::find_if(streams_, [&](const entry& it) {
      return it.priority == priority &&
             check_ready(driver.query_stream.attempt(it.raw), driver.query_stream.name);
    });
    if (found == streams_.end()) return nullptr;
    CUstream raw = found->raw;
    streams_.erase(found);
    return raw;
  }

 private:
  struct entry {
    CUstream raw;
    int priority;
  };

  std::mutex mutex_;
  std::vector<entry> streams_;
};

}  // namespace devbuf::cuda
