// Work that is planned once and queued many times.
#pragma once

#include <deque>

#include "core/plan/observer.hpp"
#include "core/plan/plan.hpp"
#include "core/stream/hold_queue.hpp"

namespace devbuf {

// Plans whose memory one GPU can all reach, and which need no temporary. This object is also the
// one hold that a run takes on their operands. It never changes, so any thread may run it.
struct prepared_plan final : batch_hold {
  std::deque<request> requests;  // which the plans borrow from
  std::deque<plan> plans;        // what is left after plan_executor::record
  intrusive_ptr<ref_counted> recording;
  call_record summary;
};

}  // namespace devbuf
