#include "cuda/resources/allocator.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "core/base/deferred_release.hpp"
#include "core/base/tuning.hpp"
#include "core/memory/exportable.hpp"
#include "core/stream/failed_work.hpp"

namespace devbuf::cuda {
namespace {

// Rounds a size up to one of a few, so that a freed block suits later requests. This wastes at most
// an eighth, and never more than 2 MiB.
std::size_t rounded(std::size_t size) noexcept {
  const std::size_t step = std::clamp<std::size_t>(std::bit_floor(size) / 8, 512, 2 * mib);
  return (size + step - 1) / step * step;
}

}  // namespace

// One allocation from the driver. It is in use, in the cache, or waiting to be freed.
class allocator::block final : public exportable, private deferred_release {
 public:
  block(allocator& source, std::size_t bytes) noexcept
      : exportable(source.home_),
        size(bytes),
        slack(source.resource_.missing_alignment(bytes)),
        source_(source) {}

  bool allocated_on(int ordinal) const noexcept override {
    return ordinal == source_.context_.ordinal;
  }

  address aligned_start() const noexcept {
    return slack == 0 ? memory.start : round_up(memory.start, slack);
  }

  void note_advice() noexcept override { advised.store(true, std::memory_order_relaxed); }

  void evict() noexcept {
    (source_.resource_.frees_at_once() ? deferred::driver : deferred::blocking).add(*this);
  }
  using exportable::revive;

  allocation memory;
  const std::size_t size;
  const std::size_t slack;  // the extra bytes within which it is aligned
  std::atomic<bool> advised{false};
  block** shelf = nullptr;  // the cache's list for this size; null if it is too large to cache
  block* next = nullptr;

 private:
  void unused() noexcept override {
    failed_work::forget({aligned_start(), aligned_start() + size});
    if (memory.start != 0) return source_.put(*this);
    delete this;
  }

  void clean_up() noexcept override {
    release_in(source_.context_, "freeing memory", [&] { source_.resource_.deallocate(memory); });
    delete this;
  }

  allocator& source_;
};

allocation allocator::take_cached(std::size_t size) noexcept {
  const std::scoped_lock guard(lock_);
  const auto shelf = shelves_.find(rounded(size));
  if (shelf == shelves_.end() || !shelf->second) return {};
  block* const reused = std::exchange(shelf->second, shelf->second->next);
  cached_ -= reused->size;
  reused->revive();
  meter_.add(reused->size);
  return {reused->aligned_start(), intrusive_ptr<block>::adopt(reused)};
}

allocation allocator::take_new(std::size_t size) {
  auto fresh = intrusive_ptr<block>::make(*this, rounded(size));
  if (fresh->size <= cache_limit_) {
    const std::scoped_lock guard(lock_);
    fresh->shelf = &shelves_[fresh->size];
  }
  const relaxed_capture_scope scope(context_);
  fresh->memory = resource_.allocate(fresh->size + fresh->slack);
  if (fresh->memory.start == 0) return {};
  meter_.add(fresh->size);
  return {fresh->aligned_start(), std::move(fresh)};
}

void allocator::put(block& freed) noexcept {
  meter_.remove(freed.size);
  if (!freed.shelf || freed.advised.load(std::memory_order_relaxed)) return freed.evict();
  const std::scoped_lock guard(lock_);
  if (cached_ + freed.size > cache_limit_) [[unlikely]] {
    evict_until(cache_limit_ - freed.size, freed.size);
    if (cached_ + freed.size > cache_limit_) return freed.evict();
  }
  freed.next = std::exchange(*freed.shelf, &freed);
  cached_ += freed.size;
}

// Evicts the largest blocks until the cache holds at most `bytes`. It spares those of the size that
// is being freed now, since the program is likely to ask for that again.
void allocator::evict_until(std::size_t bytes, std::size_t spared_size) noexcept {
  for (auto shelf = shelves_.rbegin(); shelf != shelves_.rend() && cached_ > bytes; ++shelf) {
    auto& [size, first] = *shelf;
    while (first && size != spared_size && cached_ > bytes) {
      cached_ -= size;
      std::exchange(first, first->next)->evict();
    }
  }
}

void allocator::evict_all() noexcept {
  const std::scoped_lock guard(lock_);
  evict_until(0, 0);
}

usage allocator::stats() noexcept {
  const std::scoped_lock guard(lock_);
  return meter_.read(cached_);
}

}  // namespace devbuf::cuda
