// A vector whose first elements live inside it, so that short lists never touch the heap.
#pragma once

#include <algorithm>
#include <cstddef>
#include <initializer_list>
#include <memory>
#include <utility>

#include "core/base/heap_blocks.hpp"

namespace devbuf {

// A part of std::vector's interface, with room for `Inline` elements. It is not thread-safe.
template <class T, std::size_t Inline>
class small_vector {
 public:
  using value_type = T;

  // Not defaulted: value-initialisation would then clear the inline storage.
  small_vector() noexcept {}  // NOLINT(modernize-use-equals-default)
  // The constructors delegate, so that the destructor runs if copying an element throws.
  small_vector(std::initializer_list<T> items) : small_vector() {
    assign(items.begin(), items.end());
  }
  small_vector(const small_vector& other) : small_vector() { assign(other.begin(), other.end()); }
  small_vector(small_vector&& other) noexcept { take(other); }
  ~small_vector() { destroy(); }

  small_vector& operator=(const small_vector& other) {
    if (this != &other) assign(other.begin(), other.end());
    return *this;
  }
  small_vector& operator=(small_vector&& other) noexcept {
    if (this != &other) {
      destroy();
      take(other);
    }
    return *this;
  }

  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }
  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  T* begin() noexcept { return data_; }
  T* end() noexcept { return data_ + size_; }
  const T* begin() const noexcept { return data_; }
  const T* end() const noexcept { return data_ + size_; }
  T& operator[](std::size_t i) noexcept { return data_[i]; }
  const T& operator[](std::size_t i) const noexcept { return data_[i]; }
  T& back() noexcept { return data_[size_ - 1]; }
  const T& back() const noexcept { return data_[size_ - 1]; }

  void reserve(std::size_t count) {
    if (count > capacity_) grow(count);
  }

  // The arguments must not refer to an element: growth would move it.
  template <class... Args>
  [[gnu::always_inline]] T& emplace_back(Args&&... args) {
    if (size_ == capacity_) [[unlikely]]
      grow(2 * capacity_);
    T* const item = new (data_ + size_) T{std::forward<Args>(args)...};
    ++size_;
    return *item;
  }
  [[gnu::always_inline]] void push_back(T item) { emplace_back(std::move(item)); }
  void pop_back() noexcept { std::destroy_at(data_ + --size_); }

  void clear() noexcept {
    std::destroy_n(data_, size_);
    size_ = 0;
  }

  void resize(std::size_t count) {
    reserve(count);
    while (size_ > count) pop_back();
    std::uninitialized_value_construct(data_ + size_, data_ + count);
    size_ = count;
  }

  template <class Item>
  void assign(const Item* first, const Item* last) {
    clear();
    reserve(static_cast<std::size_t>(last - first));
    // A call to memcpy would cost more than the few items of a shape.
    if (std::cmp_greater(last - first, Inline)) {
      size_ = static_cast<std::size_t>(std::uninitialized_copy(first, last, data_) - data_);
      return;
    }
    for (; first != last; ++first) emplace_back(*first);
  }

  friend bool operator==(const small_vector& a, const small_vector& b) {
    return std::ranges::equal(a, b);
  }

 private:
  T* inline_data() noexcept { return reinterpret_cast<T*>(storage_); }

  void destroy() noexcept {
    std::destroy_n(data_, size_);
    if (capacity_ > Inline) heap_blocks::give_back(data_, capacity_ * sizeof(T));
  }

  void take(small_vector& other) noexcept {
    size_ = other.size_;
    capacity_ = other.capacity_;
    if (capacity_ > Inline) {
      data_ = std::exchange(other.data_, other.inline_data());
      other.size_ = 0;
      other.capacity_ = Inline;
    } else {
      data_ = inline_data();
      std::uninitialized_move_n(other.data_, size_, data_);
      other.clear();
    }
  }

  [[gnu::noinline]] void grow(std::size_t count) {
    auto* const larger = static_cast<T*>(heap_blocks::take(count, sizeof(T)));
    std::uninitialized_move_n(data_, size_, larger);
    destroy();
    data_ = larger;
    capacity_ = count;
  }

  T* data_ = inline_data();
  std::size_t size_ = 0;
  std::size_t capacity_ = Inline;
  alignas(T) std::byte storage_[Inline * sizeof(T)];  // NOLINT(bugprone-sizeof-expression)
};

// Every shape, stride and index list.
using ssize_array = small_vector<std::ptrdiff_t, 6>;

}  // namespace devbuf
