#include "cuda/resources/pins.hpp"

#include "core/base/deferred_release.hpp"
#include "core/memory/exportable.hpp"
#include "core/stream/busy_streams.hpp"
#include "cuda/resources/pointers.hpp"

namespace devbuf::cuda {

// One range that devbuf has registered with the driver. It is unpinned after its last reference.
class pin_registry::registration final : public exportable, private deferred_release {
 public:
  registration(pin_registry& registry, extent range, intrusive_ptr<memory_owner> owner,
               device& home, const context& owner_context) noexcept
      : exportable(home),
        bytes(range),
        registry_(registry),
        context_(owner_context),
        owner_(std::move(owner)) {}

  void lock_pages(bool readonly) {
    const auto attempt = [&](unsigned flags) {
      return driver.pin.attempt(host_pointer(bytes.low), bytes.size(),
                                CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP | flags);
    };
    // The map's node is allocated first, so that listing cannot fail. Pages that were locked but
    // not listed would pass for another library's pin.
    decltype(registry_.by_end_) entry{{bytes.high, this}};
    const relaxed_capture_scope scope(context_);
    // Try a writable pin even for a read-only view, since another operand may write the same
    // memory.
    CUresult result = attempt(0);
    if (result == CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED) {
      fail(failure::value, "part of the ", bytes.size(), " bytes at ", hex{bytes.low},
           " is pinned already; pin the whole range first, and its parts afterwards");
    }
    gpu_readonly = result != CUDA_SUCCESS && readonly;
    if (gpu_readonly) result = attempt(CU_MEMHOSTREGISTER_READ_ONLY);
    if (result == CUDA_ERROR_INVALID_VALUE) {
      const error cause = driver_error(result, driver.pin.name);
      throw error(
          cause.kind(),
          concat(cause.what(),
                 ". The usual cause is a mapping of a file on disk, whose pages the system will "
                 "not lock for writing; map it with mmap.ACCESS_COPY, or use it without pinning"),
          cause.status());
    }
    check(result, driver.pin.name);
    locked_ = true;
    const std::scoped_lock guard(registry_.lock_);
    registry_.by_end_.merge(entry);
  }

  memory_location at() const noexcept {
    return {static_cast<std::int16_t>(context_.ordinal), memory_kind::pinned};
  }

  memory_state state_of_memory() const noexcept override {
    return owner_ ? owner_->state_of_memory() : memory_state::fixed;
  }

  const extent bytes;
  bool gpu_readonly = false;

 private:
  void unused() noexcept override {
    if (locked_) return deferred::blocking.add(*this);
    delete this;
  }

  void clean_up() noexcept override {
    const std::scoped_lock one_at_a_time(registry_.pinning_);
    release_in(context_, "unpinning memory", [&] { driver.unpin(host_pointer(bytes.low)); });
    {
      const std::scoped_lock guard(registry_.lock_);
      registry_.by_end_.erase(bytes.high);
    }
    delete this;
  }

  pin_registry& registry_;
  const context& context_;
  intrusive_ptr<memory_owner> owner_;
  bool locked_ = false;
};

pin_registry::overlap pin_registry::find_ours(extent bytes, pointer_info& found) {
  const std::scoped_lock guard(lock_);
  const auto next = by_end_.upper_bound(bytes.low);
  if (next == by_end_.end() || !next->second->bytes.overlaps(bytes)) return overlap::none;
  registration& ours = *next->second;
  // Once a pinned tensor has moved, its addresses may have other pages than those that were locked.
  if (ours.bytes.contains(bytes) && ours.state_of_memory() != memory_state::moved &&
      ours.try_retain()) {
    found = {ours.at(), ours.bytes, ours.gpu_readonly, intrusive_ptr<memory_owner>::adopt(&ours)};
    return overlap::some;
  }
  found.at.maybe_pinned = found.partly_pinned = true;
  for (auto each = next; each != by_end_.end() && each->second->bytes.overlaps(bytes); ++each) {
    if (each->second->use_count() == 0) return overlap::leaving;
  }
  return overlap::some;
}

pointer_info pin_registry::locate(extent bytes) {
  pointer_info found;
  return find_ours(bytes, found) == overlap::none ? ask_driver(bytes) : found;
}

bool pin_registry::overlaps(extent bytes) {
  pointer_info found;
  return find_ours(bytes, found) != overlap::none;
}

intrusive_ptr<memory_owner> pin_registry::pin(extent bytes, bool readonly,
                                              intrusive_ptr<memory_owner> owner, device& home,
                                              const context& owner_context) {
  busy_streams::collect();
  for (backoff waiting(never_cancel);; waiting.pause()) {
    std::unique_lock one_at_a_time(pinning_);
    pointer_info found;
    const overlap ours = find_ours(bytes, found);
    if (ours == overlap::leaving) {
      one_at_a_time.unlock();
      deferred::driver.run();
      deferred::blocking.run();
      continue;
    }
    if (ours == overlap::none) found = ask_driver(bytes);
    if (found.gpu_readonly && !readonly) {
      fail(failure::value,
           "the memory is pinned already, for reading only; pin a read-only view of it");
    }
    if (found.at.kind == memory_kind::pinned) return join(std::move(found.pin), std::move(owner));
    auto fresh =
        intrusive_ptr<registration>::make(*this, bytes, std::move(owner), home, owner_context);
    fresh->lock_pages(readonly);
    return fresh;
  }
}

}  // namespace devbuf::cuda
