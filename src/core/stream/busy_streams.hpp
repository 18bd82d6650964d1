// The list of streams that have work pending. Its functions are defined in tracked_queue.cpp.
#pragma once

#include <atomic>

#include "core/base/intrusive_list.hpp"
#include "core/base/process.hpp"
#include "core/base/small_vector.hpp"
#include "core/stream/failed_work.hpp"

namespace devbuf {

class tracked_queue;

// Any thread may call. `lock_` guards the list.
class busy_streams {
 public:
  // False only if nothing is queued anywhere and no failure is listed. The GIL may be held.
  static bool any() noexcept { return (!list_.empty() && !all_idle()) || failed_work::any(); }

  // Whether the list is empty. A stream stays in it for a while after it has become idle.
  static bool empty() noexcept { return list_.empty(); }

  // Call this after giving a stream holds or a job. The list keeps it alive until it is idle.
  static void enlist(tracked_queue& busy) noexcept;

  // The streams that are not idle now.
  static small_vector<intrusive_ptr<tracked_queue>, 16> snapshot();

  // Retires finished holds on every stream.
  static void collect() noexcept;

  // Retires finished holds, and then takes the idle streams off the list.
  static void sweep() noexcept;

  // In a forked child: empties the list without touching the parent's work.
  static void forget() noexcept;

 private:
  static bool all_idle() noexcept;

  static constinit inline spin_lock lock_;
  static constinit inline intrusive_list<tracked_queue> list_;
};

// An *interrupted call* is one without a stream that raised, as after Ctrl-C, and left work on a
// GPU. This is not zero while such work may be pending; see stream::settle_interrupted.
inline constinit std::atomic<std::size_t> interrupted_calls{0};

}  // namespace devbuf
