// Finds special memory by its addresses, whichever object or pointer a call names it by.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "core/base/address.hpp"
#include "core/base/ref_counted.hpp"

namespace devbuf {

// Guards every registry. A fork takes it too, so that the child finds them whole.
inline constinit std::mutex registry_lock;

// A map of ranges that do not overlap. It does not own its entries, and is never destroyed. All
// calls but empty() need registry_lock.
template <class T>
class range_registry : immovable {
 public:
  bool empty() const noexcept { return count_.load(std::memory_order_relaxed) == 0; }

  void add(extent bytes, T& item) {
    if (!by_end_) by_end_ = new std::map<address, entry>;
    by_end_->emplace(bytes.high, entry{bytes.low, &item});
    count_ = by_end_->size();
  }

  void remove(extent bytes) noexcept {
    if (empty()) return;
    by_end_->erase(bytes.high);
    count_ = by_end_->size();
  }

  // The first entry that overlaps the bytes, or null. The entry may have lost its last reference.
  T* find(extent bytes) const noexcept {
    if (empty()) return nullptr;
    const auto next = by_end_->upper_bound(bytes.low);
    const bool found = next != by_end_->end() && bytes.overlaps({next->second.low, next->first});
    return found ? next->second.item : nullptr;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    if (empty()) return;
    for (const auto& each : *by_end_) visit(*each.second.item);
  }

 private:
  struct entry {
    address low;
    T* item;
  };
  std::map<address, entry>* by_end_ = nullptr;
  std::atomic<std::size_t> count_{0};
};

}  // namespace devbuf
