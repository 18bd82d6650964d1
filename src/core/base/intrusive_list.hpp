// A singly linked list whose links live in its items, so that it never allocates.
#pragma once

#include <atomic>
#include <utility>

#include "core/base/ref_counted.hpp"

namespace devbuf {

template <class T>
class intrusive_list;

// A T derives from this, and can then be in one intrusive_list<T> at a time.
template <class T>
class list_node {
  friend class intrusive_list<T>;
  T* next_in_list_ = nullptr;
};

// The list does not own its items, and its user supplies the lock. Only empty() and front() may be
// called without that lock.
template <class T>
class intrusive_list : immovable {
 public:
  struct iterator {
    T* item;
    T& operator*() const noexcept { return *item; }
    void operator++() noexcept { item = item->next_in_list_; }
    friend bool operator==(iterator, iterator) = default;
  };
  iterator begin() const noexcept { return {front()}; }
  iterator end() const noexcept { return {nullptr}; }

  bool empty() const noexcept { return front() == nullptr; }

  // front(), back() and pop_front() give null if the list is empty.
  T* front() const noexcept { return first_.load(std::memory_order_acquire); }
  T* back() const noexcept { return empty() ? nullptr : last_; }
  T* pop_front() noexcept {
    T* const item = front();
    if (item) link(nullptr, item->next_in_list_);
    return item;
  }

  void push_front(T& item) noexcept {
    item.next_in_list_ = front();
    if (empty()) last_ = &item;
    link(nullptr, &item);
  }

  void push_back(T& item) noexcept {
    item.next_in_list_ = nullptr;
    link(back(), &item);
    last_ = &item;
  }

  // Takes time in proportion to the item's distance from the front. An absent item is ignored.
  void remove(T& item) noexcept {
    T* before = nullptr;
    for (T* each = front(); each; before = std::exchange(each, each->next_in_list_)) {
      if (each != &item) continue;
      if (last_ == &item) last_ = before;
      return link(before, item.next_in_list_);
    }
  }

  // Removes each item for which `take(item)` returns true. `take` may destroy such an item.
  template <class Take>
  void remove_if(Take take) noexcept {
    T* before = nullptr;
    for (T* each = front(); each;) {
      T* const next = each->next_in_list_;
      const bool was_last = each == last_;
      if (take(*each)) {
        link(before, next);
        if (was_last) last_ = before;
      } else {
        before = each;
      }
      each = next;
    }
  }

  // Forgets the items without touching them.
  void clear() noexcept { link(nullptr, nullptr); }

 private:
  // Makes `item` follow `before`, or come first if that is null.
  void link(T* before, T* item) noexcept {
    if (!before) return first_.store(item, std::memory_order_release);
    before->next_in_list_ = item;
  }

  std::atomic<T*> first_{nullptr};
  T* last_ = nullptr;  // stale while the list is empty
};

}  // namespace devbuf
