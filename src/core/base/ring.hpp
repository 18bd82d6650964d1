// A first-in, first-out queue that stops allocating once it has grown to its working size.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

namespace devbuf {

// A ring's user supplies the lock. An element's position is the number of pushes before it, so it
// stays the same while others come and go.
template <class T>
class ring {
 public:
  std::uint64_t first() const noexcept { return first_; }
  std::uint64_t end() const noexcept { return end_; }
  std::size_t size() const noexcept { return end_ - first_; }
  bool empty() const noexcept { return first_ == end_; }
  T& operator[](std::uint64_t position) noexcept { return slots_[position & (capacity_ - 1)]; }

  bool has_room(std::size_t count) const noexcept { return size() + count <= capacity_; }

  // Makes sure that the next `count` pushes cannot fail.
  void reserve_more(std::size_t count) {
    if (!has_room(count)) [[unlikely]]
      grow(size() + count);
  }
  // A free slot holds an empty T, which needs no destructor.
  void push(T item) noexcept { new (&(*this)[end_++]) T(std::move(item)); }
  void pop() noexcept { (*this)[first_++] = T(); }

  // Gives back the memory that one huge burst left behind.
  void shrink() noexcept {
    if (empty() && slots_.size() > kept_slots) {
      slots_ = std::vector<T>();
      capacity_ = 0;
    }
  }

 private:
  static constexpr std::size_t first_slots = 64;
  static constexpr std::size_t kept_slots = 1 << 16;

  [[gnu::noinline]] void grow(std::size_t count) {
    std::vector<T> larger(std::bit_ceil(std::max(count, first_slots)));
    const std::size_t mask = larger.size() - 1;
    for (std::uint64_t i = first_; i != end_; ++i) larger[i & mask] = std::move((*this)[i]);
    slots_ = std::move(larger);
    capacity_ = slots_.size();
  }

  std::vector<T> slots_;
  std::size_t capacity_ = 0;
  std::uint64_t first_ = 0;
  std::uint64_t end_ = 0;
};

}  // namespace devbuf
