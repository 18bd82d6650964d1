// How a back end turns plans into work on its queues.
#pragma once

#include "core/backend/device.hpp"
#include "core/plan/execution.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

class tracked_queue;

// Work goes on the device queue under `on`, which also takes the holds on the staging chunks and
// tables that the work needs. Any thread may call, without the GIL.
class plan_executor {
 public:
  // Returns whether some of the plan's work may still be queued. It waits for the stream if the
  // plan writes pageable memory, and may wait for staging.
  virtual bool execute(tracked_queue& on, const plan& work, const execution& how) const = 0;

  // Whether a gather or a scatter is sure to be queued within microseconds, however busy the stream
  // is. If not, an asynchronous call must leave it to a job.
  virtual bool runs_promptly(const tracked_queue& on, request& work) const = 0;

  // The methods from here on are called only on a GPU.

  // Takes out of the plan what can be worked out now, down to the launches and their tables, and
  // queues nothing. The resulting *recording* can be replayed on any queue of this GPU.
  virtual intrusive_ptr<ref_counted> record(tracked_queue& /*on*/, plan& /*work*/,
                                            cancel_token& /*stop*/) const {
    return {};
  }
  virtual void replay(const ref_counted& /*recorded*/, stream_handle /*on*/,
                      const execution& /*how*/) const {}

  // Announces that a file transfer is about to lease `size` bytes of staging.
  virtual void expect_staging(std::size_t /*size*/) const {}

  // Pinned staging for a file transfer, or an empty result. It never waits, and never takes more
  // than a stalled stream could, since a disk can be as slow as that.
  virtual allocation try_lease_staging(tracked_queue& /*on*/, std::size_t /*size*/) const {
    return {};
  }

 protected:
  ~plan_executor() = default;
};

}  // namespace devbuf
