#include "cuda/resources/arena.hpp"

#include <algorithm>
#include <bit>

#include "core/stream/busy_streams.hpp"

namespace devbuf::cuda {
namespace {

constexpr unsigned units_per_slab = 64;

std::uint64_t unit_mask(unsigned first, unsigned count) noexcept {
  return UINT64_MAX >> (units_per_slab - count) << first;
}

// The result has bit i set if `bits` has `count` set bits in a row from bit i on.
std::uint64_t run_starts(std::uint64_t bits, unsigned count) noexcept {
  for (unsigned have = 1; have < count;) {
    const unsigned shift = std::min(have, count - have);
    bits &= bits >> shift;
    have += shift;
  }
  return bits;
}

}  // namespace

// Some neighbouring units of a slab, which become free again with the last reference.
class arena::lease final : public memory_owner {
 public:
  using memory_owner::revive;

  arena* source = nullptr;
  std::uint64_t* slab_used = nullptr;
  std::uint64_t mask = 0;
  std::size_t size = 0;
  const tracked_queue* client = nullptr;  // null while it is free

 private:
  void dispose() noexcept override {
    const std::scoped_lock guard(source->lock_);
    *slab_used &= ~mask;
    source->leased_ -= size;
    source->meter_.remove(size);
    client = nullptr;
  }
};

// One pinned allocation, divided into 64 units. `used` has a bit for each.
struct arena::slab {
  allocation memory;
  std::uint64_t used = 0;
  std::array<lease, units_per_slab> leases;  // indexed by a lease's first unit
};

arena::arena(const context& owner_context, memory_resource& source, usage_meter& meter,
             std::size_t slab_size, std::size_t capacity)
    : context_(owner_context),
      resource_(source),
      meter_(meter),
      slab_size_(slab_size),
      slabs_(capacity / slab_size) {}

arena::~arena() = default;

unsigned arena::units_for(std::size_t size) const noexcept {
  const std::size_t unit = slab_size_ / units_per_slab;
  return static_cast<unsigned>((size + unit - 1) / unit);
}

std::size_t arena::slabs_for(bool ready) const noexcept {
  return ready ? slabs_.size() : slabs_.size() / 4 * 3;
}

bool arena::within_quota(std::size_t size, const tracked_queue& client) const noexcept {
  const std::size_t quota = slabs_.size() / 4 * slab_size_;
  if (leased_ + size <= quota) return true;
  for (const auto& each : slabs_) {
    if (!each || each->used == 0) continue;
    for (const lease& taken : each->leases) size += taken.client == &client ? taken.size : 0;
  }
  return size <= quota;
}

arena::spot arena::find(std::size_t size, const tracked_queue& client, bool ready) const noexcept {
  if (!ready && !within_quota(size, client)) return {};
  for (std::size_t i = 0; i < slabs_for(ready); ++i) {
    const std::uint64_t starts = slabs_[i] ? run_starts(~slabs_[i]->used, units_for(size)) : 0;
    if (starts != 0) return {slabs_[i].get(), static_cast<unsigned>(std::countr_zero(starts))};
  }
  return {};
}

bool arena::has_room(std::size_t size, const tracked_queue& client) noexcept {
  const std::scoped_lock guard(lock_);
  return size <= slab_size_ && find(size, client, false).in;
}

allocation arena::take(std::size_t size, const tracked_queue& client, bool ready) noexcept {
  const std::size_t unit = slab_size_ / units_per_slab;
  const std::scoped_lock guard(lock_);
  const spot found = find(size, client, ready);
  if (!found.in) return {};
  lease& taken = found.in->leases[found.unit];
  taken.revive();
  taken.source = this;
  taken.slab_used = &found.in->used;
  taken.mask = unit_mask(found.unit, units_for(size));
  taken.size = units_for(size) * unit;
  taken.client = &client;
  found.in->used |= taken.mask;
  leased_ += taken.size;
  meter_.add(taken.size);
  return {found.in->memory.start + found.unit * unit, intrusive_ptr<lease>::adopt(&taken)};
}

std::unique_ptr<arena::slab> arena::pin_slab() {
  auto fresh = std::make_unique<slab>();
  const relaxed_capture_scope scope(context_);
  fresh->memory = resource_.allocate(slab_size_);
  if (fresh->memory.start == 0) check(CUDA_ERROR_OUT_OF_MEMORY, "pinning memory for staging");
  return fresh;
}

void arena::pin_ahead(std::size_t bytes, thread_pool helpers) {
  const std::size_t count = std::min(bytes / slab_size_, slabs_.size());
  if (count < 2 || pinned_bytes() >= count * slab_size_) return;
  const std::scoped_lock one_at_a_time(resizing_);
  const auto pin = [&](std::size_t i) {
    try {
      if (!slabs_[i]) {
        std::unique_ptr<slab> fresh = pin_slab();
        const std::scoped_lock guard(lock_);
        slabs_[i] = std::move(fresh);
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): grow() tries again
    }
  };
  task_group group(pin, std::min(count, workers::threads()) - 1, helpers);
  group.release(count);
  while (group.help()) {
  }
}

// Pins another slab, if the client may have one. Returns whether there may now be room.
bool arena::grow(std::size_t size, const tracked_queue& client, bool ready) {
  const std::scoped_lock one_at_a_time(resizing_);
  std::unique_lock guard(lock_);
  if (find(size, client, ready).in) return true;
  const auto end = slabs_.begin() + static_cast<std::ptrdiff_t>(slabs_for(ready));
  const auto gap = std::find(slabs_.begin(), end, nullptr);
  if (gap == end || (!ready && !within_quota(size, client))) return false;
  guard.unlock();

  std::unique_ptr<slab> fresh = pin_slab();
  guard.lock();
  *gap = std::move(fresh);
  guard.unlock();
  return true;
}

void arena::trim() {
  const relaxed_capture_scope scope(context_);
  for (auto& each : slabs_) {
    std::unique_ptr<slab> idle;
    {
      const std::scoped_lock guard(resizing_);
      const std::scoped_lock inner(lock_);
      if (each && each->used == 0) idle = std::move(each);
    }
    if (idle) resource_.deallocate(idle->memory);
  }
}

std::size_t arena::pinned_bytes() noexcept {
  const std::scoped_lock guard(lock_);
  return slab_size_ * (slabs_.size() -
                       static_cast<std::size_t>(std::count(slabs_.begin(), slabs_.end(), nullptr)));
}

allocation arena_client::try_lease_within_quota(std::size_t size) {
  allocation found = arena_.take(size, queue_, ready_);
  if (found.owner) return found;
  busy_streams::collect();
  do {
    found = arena_.take(size, queue_, ready_);
  } while (!found.owner && arena_.grow(size, queue_, ready_));
  return found;
}

allocation arena_client::try_lease(std::size_t size) {
  allocation found = try_lease_within_quota(size);
  if (found.owner || ready_ || !queue_.backend().query()) return found;
  ready_ = true;
  return try_lease_within_quota(size);
}

allocation arena_client::lease(std::size_t size, cancel_token& stop) {
  // Only a stream that is making progress may use the arena's last quarter. It may never be idle,
  // so record an event and take its completion as progress.
  intrusive_ptr<event> reached;
  for (backoff waiting(stop);; waiting.pause()) {
    if (allocation found = try_lease(size); found.owner) return found;
    observation::add_reason(reason::staging);
    if (!reached) reached = queue_.backend().record_event(false);
    ready_ = ready_ || reached->done();
  }
}

}  // namespace devbuf::cuda
