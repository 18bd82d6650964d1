#include "core/stream/job_queue.hpp"

#include "core/base/error.hpp"

namespace devbuf {

// A forked child drops the parent's entries here, since the threads that would serve them are gone.
std::unique_lock<spin_lock> job_queue::lock() noexcept {
  std::unique_lock guard(lock_);
  if (std::exchange(generation_, this_generation()) != this_generation()) {
    entries_.clear();
    tickets_ = 0;
    // The fork may have come in the middle of a change, so replace both without reading them.
    new (&jobs_) ring<queue_entry*>;
    new (&index_) address_index;
  }
  return guard;
}

bool job_queue::empty_under_lock() noexcept {
  if (empty()) return true;
  const auto guard = lock();
  return empty();
}

job* job_queue::remove(queue_entry& entry) noexcept {
  const auto guard = lock();
  const bool was_head = entries_.front() == &entry;
  entries_.remove(entry);
  if (!entry.background) --tickets_;
  if (was_head && entry.background) jobs_.pop();
  if (jobs_.empty()) {
    jobs_.shrink();
    index_.clear();
  }
  return was_head && !empty() ? entries_.front()->background : nullptr;
}

intrusive_ptr<event> job_queue::last_touching(const extent_set& bytes) {
  if (empty()) return {};
  const auto guard = lock();
  const position after =
      index_.last_touching(bytes, jobs_.first(), jobs_.end(), [&](position at, auto test) {
        const request* const work = jobs_[at]->work;
        if (!work) return test(extent{});  // which counts towards the length of the scan
        return std::ranges::any_of(work->dsts, test, &region::span) ||
               std::ranges::any_of(work->srcs, test, &region::span);
      });
  if (after == 0) return {};
  refuse_own_ticket_before(jobs_[after - 1]);
  return intrusive_ptr<event>::retain(jobs_[after - 1]->end);
}

void job_queue::refuse_reentry() {
  if (empty()) return;
  const auto guard = lock();
  refuse_own_ticket_before(nullptr);
}

void job_queue::refuse_own_ticket_before(const queue_entry* limit) const {
  if (tickets_ == 0) return;
  for (const queue_entry& each : entries_) {
    if (&each == limit) return;
    if (each.caller == std::this_thread::get_id()) {
      fail(failure::runtime, "a signal handler cannot use the stream of the call it interrupted");
    }
  }
}

void job_queue::wait_for_earlier(cancel_token& stop) {
  if (!empty()) const queue_ticket reached(*this, stop);
}

queue_ticket::queue_ticket(job_queue& jobs, cancel_token& stop) : jobs_(jobs) {
  {
    const auto guard = jobs.lock();
    jobs.refuse_own_ticket_before(nullptr);
    jobs.entries_.push_back(entry_);
    ++jobs.tickets_;
  }
  try {
    wait_until(stop, [&] { return jobs.entries_.front() == &entry_; });
  } catch (...) {
    leave();
    throw;
  }
}

}  // namespace devbuf
