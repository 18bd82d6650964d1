// Driver calls that have been worked out for a prepared plan, and can be queued many times.
#pragma once

#include <functional>
#include <vector>

#include "core/plan/execution.hpp"
#include "cuda/driver/driver.hpp"

namespace devbuf::cuda {

// One thread makes a recording. From then on it never changes, and any thread may replay it.
class recording final : public ref_counted {
 public:
  void add(route taken, std::size_t bytes, std::function<void(CUstream)> queue) {
    steps_.push_back({std::move(queue), bytes, taken});
  }

  // Keeps alive a table that a recorded kernel reads.
  void hold(intrusive_ptr<memory_owner> memory) { holds_.push_back(std::move(memory)); }

  // The context must be current.
  void replay(CUstream on, const execution& how) const {
    for (const step& each : steps_) {
      if (&each != steps_.data()) how.stop.poll();
      each.queue(on);
      how.count(each.taken, each.bytes);
    }
  }

 private:
  struct step {
    std::function<void(CUstream)> queue;
    std::size_t bytes;
    route taken;
  };

  std::vector<step> steps_;
  std::vector<intrusive_ptr<memory_owner>> holds_;
};

}  // namespace devbuf::cuda
