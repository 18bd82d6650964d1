// Searches the work that devbuf has pending on all streams.
#pragma once

#include <span>

#include "core/stream/tracked_queue.hpp"

namespace devbuf {

// The last work on each stream that touches any of the bytes. This may reorder `bytes`.
dependencies work_touching(std::span<extent> bytes, cancel_token& stop);

// Waits for what work_touching() found on those bytes. A job's failure is not raised, since it may
// concern other bytes, so follow this with raise_if_unwritten().
void wait_to_use(std::span<extent> bytes, const dependency& earlier, cancel_token& stop);

// Throws, once, if work that failed in the background should have written any of the bytes.
void raise_if_unwritten(std::span<extent> bytes);

// Waits for all pending work on the bytes, and raises the failure of any that should write them.
void wait_for_work_touching(std::span<extent> bytes, cancel_token& stop);

// An *orphan* is an allocation that its users have dropped, and that only queued work keeps alive.
// Waits until one orphan on that GPU has been released, or returns false if there is none.
bool wait_for_orphan(int ordinal, cancel_token& stop);

// Calls `attempt()` until it returns true, giving memory back to the device in between. Throws an
// OutOfMemoryError once there is no more to give.
template <class Attempt>
void make_room_for(device& where, std::size_t size, memory_kind kind, cancel_token& stop,
                   Attempt attempt) {
  if (attempt()) return;
  do {
    where.trim();
    if (attempt()) return;
  } while (wait_for_orphan(where.ordinal, stop));
  where.refuse_allocation(size, kind);
}

}  // namespace devbuf
