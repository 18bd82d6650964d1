#include "cuda/resources/scratch_pool.hpp"

#include <algorithm>
#include <climits>

#include "core/stream/busy_streams.hpp"

namespace devbuf::cuda {

scratch_pool::scratch_pool(const context& owner_context, device& home, memory_resource& source)
    : context_(owner_context), source_(home, owner_context, source, allocated_, 0) {
  for (slot& each : slots_) each.pool_ = this;
}

usage scratch_pool::stats() noexcept { return taken_.read_out_of(allocated_.read().in_use); }

void scratch_pool::trim() noexcept {
  for (slot& each : slots_) {
    allocation idle;  // released after the lock
    const std::scoped_lock guard(lock_);
    if (!each.client_) std::swap(idle, each.memory_);
  }
}

CUstream scratch_pool::slot::side() {
  if (side_) return side_;
  const relaxed_capture_scope scope(pool_->context_);
  // Lower numbers come first, and the driver clamps this one to its range.
  driver.create_ranked_stream(&side_, CU_STREAM_NON_BLOCKING, SHRT_MIN);
  return side_;
}

void scratch_pool::slot::dispose() noexcept {
  const std::scoped_lock guard(pool_->lock_);
  client_ = nullptr;
  pool_->taken_.remove(bounds::scratch_slot);
}

// This constructor delegates, so that the destructor runs if the body throws.
scratch_pool::loan::loan(scratch_pool& pool, tracked_queue& client, std::size_t wanted)
    : loan(pool) {
  constexpr std::size_t unreserved = slot_count / 4 * 3;
  wanted = std::min(wanted, quota);
  take(client, wanted, unreserved);
  if (size() < wanted) {
    busy_streams::collect();
    take(client, wanted, unreserved);
  }
  if (size() < wanted && client.backend().query()) take(client, wanted, slot_count);
  allocate();
}

scratch_pool::loan::~loan() {
  while (size() != 0) give_up_last();
}

// Takes the client's own slots first, and then idle ones. Only the first `usable` are considered.
void scratch_pool::loan::take(const tracked_queue& client, std::size_t wanted,
                              std::size_t usable) noexcept {
  const std::scoped_lock guard(pool_.lock_);
  auto held = static_cast<std::size_t>(std::ranges::count(pool_.slots_, &client, &slot::client_));
  for (const bool own : {true, false}) {
    for (slot& each : std::span(pool_.slots_).first(usable)) {
      if (size() == wanted) return;
      if (own) {
        if (each.client_ != &client || each.in_call_ || !each.try_retain()) continue;
      } else {
        if (each.client_ || held >= quota) continue;
        each.revive();
        each.client_ = &client;
        pool_.taken_.add(bounds::scratch_slot);
        ++held;
      }
      each.in_call_ = true;
      slots_.push_back(intrusive_ptr<slot>::adopt(&each));
    }
  }
}

// Keeps only the slots that have memory, or can get it without anything being freed.
void scratch_pool::loan::allocate() {
  const auto without =
      std::ranges::partition(slots_, [](const auto& it) { return it->start() != 0; });
  for (auto* next = without.begin(); next != slots_.end(); ++next) {
    allocation memory = pool_.source_.take_new(bounds::scratch_slot);
    if (!memory.owner) {
      while (slots_.end() != next) give_up_last();
      return;
    }
    const std::scoped_lock guard(pool_.lock_);
    (*next)->memory_ = std::move(memory);
  }
}

void scratch_pool::loan::give_up_last() noexcept {
  {
    const std::scoped_lock guard(pool_.lock_);
    slots_.back()->in_call_ = false;
  }
  slots_.pop_back();
}

}  // namespace devbuf::cuda
