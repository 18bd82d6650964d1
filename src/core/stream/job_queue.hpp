// The queue in front of a stream. It holds work that has its place in the stream's order, but needs
// a host thread before it can reach the device queue.
#pragma once

#include <mutex>
#include <thread>

#include "core/backend/event.hpp"
#include "core/base/intrusive_list.hpp"
#include "core/base/process.hpp"
#include "core/base/ring.hpp"
#include "core/plan/request.hpp"
#include "core/stream/address_index.hpp"

namespace devbuf {

class job;

// Either a job, which a worker will run, or the *ticket* of a thread that will do its own work.
struct queue_entry : list_node<queue_entry> {
  job* background = nullptr;      // null for a ticket
  event* end = nullptr;           // the job as an event
  const request* work = nullptr;  // the job's, if it has one; its addresses never change
  std::thread::id caller;         // of a ticket
};

// Only the entry at the head may put work on the device. `lock_` guards the entries.
class job_queue : immovable {
 public:
  // empty() takes no lock, so the GIL may be held. In a forked child it can wrongly be false.
  bool empty() const noexcept { return entries_.empty(); }
  bool empty_under_lock() noexcept;

  // Adds a job's entry. Unless it throws, it first calls `joining(the entry before, or null)` under
  // the lock.
  template <class Joining>
  void push(queue_entry& entry, Joining joining) {
    const auto guard = lock();
    jobs_.reserve_more(1);
    joining(entries_.back());
    jobs_.push(&entry);
    entries_.push_back(entry);
  }

  // Removes the entry, and returns the job that so comes to the head, if any.
  job* remove(queue_entry& entry) noexcept;

  // The newest job that touches the bytes, or null.
  intrusive_ptr<event> last_touching(const extent_set& bytes);

  // Waits until all the entries that are now in the queue have left it.
  void wait_for_earlier(cancel_token& stop);

  // Throws if this thread has a ticket. A signal handler has then interrupted the ticket's call,
  // and would hang if it waited for anything behind that.
  void refuse_reentry();

 private:
  friend class queue_ticket;
  std::unique_lock<spin_lock> lock() noexcept;
  void refuse_own_ticket_before(const queue_entry* limit) const;  // null stands for the end

  spin_lock lock_;
  unsigned generation_ = this_generation();
  intrusive_list<queue_entry> entries_;
  std::size_t tickets_ = 0;
  ring<queue_entry*> jobs_;  // the entries that are jobs, which leave only from the head
  address_index index_;
};

// Gives the calling thread the head of the queue for as long as this lives. The constructor waits
// for earlier entries, and later ones wait for the destructor.
class queue_ticket : immovable {
 public:
  queue_ticket(job_queue& jobs, cancel_token& stop);
  ~queue_ticket() { leave(); }

 private:
  void leave() noexcept;  // in job.cpp, since it starts the next job

  job_queue& jobs_;
  queue_entry entry_{.caller = std::this_thread::get_id()};
};

}  // namespace devbuf
