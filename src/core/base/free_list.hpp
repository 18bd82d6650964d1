// Objects that are kept for reuse instead of being destroyed.
#pragma once

#include <mutex>

#include "core/base/process.hpp"
#include "core/base/ref_counted.hpp"

namespace devbuf {

template <class T>
class free_list;

// A base for a counted object whose last release puts it back on its free list.
template <class T, class Base = ref_counted>
class recycled : public Base {
 protected:
  explicit recycled(free_list<T>& home) noexcept : home_(home) {}
  void dispose() noexcept override { home_.put(static_cast<T*>(this)); }

 private:
  friend class free_list<T>;
  using Base::revive;
  free_list<T>& home_;
  T* next_free_ = nullptr;
};

// The spare objects of one type, which are never destroyed. Any thread may call, under `lock_`.
template <class T>
class free_list : immovable {
 public:
  // Gives a spare object as it was left, or else makes one as T(*this, args...).
  template <class... Args>
  intrusive_ptr<T> take(Args&&... args) {
    intrusive_ptr<T> item = take_spare();
    return item ? std::move(item) : intrusive_ptr<T>::make(*this, std::forward<Args>(args)...);
  }

  // Null if there is no spare object.
  intrusive_ptr<T> take_spare() noexcept {
    const std::scoped_lock guard(lock_);
    if (!head_) return {};
    head_->revive();
    return intrusive_ptr<T>::adopt(std::exchange(head_, head_->next_free_));
  }

  void put(T* item) noexcept {
    const std::scoped_lock guard(lock_);
    item->next_free_ = std::exchange(head_, item);
  }

 private:
  spin_lock lock_;
  T* head_ = nullptr;
};

}  // namespace devbuf
