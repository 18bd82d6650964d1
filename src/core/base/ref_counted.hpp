// Objects that count their own references.
#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <utility>

namespace devbuf {

// A base for objects that are never copied or moved, because others know their address.
class immovable {
 public:
  immovable(const immovable&) = delete;
  immovable& operator=(const immovable&) = delete;

 protected:
  immovable() = default;
  ~immovable() = default;
};

// An object with an atomic reference count, which any thread may retain and release. The last
// release can come under a lock or in a driver callback. So dispose() never calls the driver or
// Python: it leaves such work as a deferred_release.
class ref_counted : immovable {
 public:
  void retain() noexcept { count_.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept {
    if (count_.fetch_sub(1, std::memory_order_acq_rel) == 1) dispose();
  }
  std::size_t use_count() const noexcept { return count_.load(std::memory_order_acquire); }

  // Retains unless the count has already reached zero. This suits lookups in a table that does not
  // own its entries, where an entry may be dying.
  bool try_retain() noexcept {
    std::size_t seen = count_.load(std::memory_order_relaxed);
    while (seen != 0 && !count_.compare_exchange_weak(seen, seen + 1)) {
    }
    return seen != 0;
  }

 protected:
  ref_counted() = default;
  virtual ~ref_counted() = default;
  virtual void dispose() noexcept { delete this; }

  // Sets the count back to one, for a disposed object that was kept for reuse.
  void revive() noexcept { count_.store(1, std::memory_order_relaxed); }

 private:
  std::atomic<std::size_t> count_{1};
};

// Owns one reference to a ref_counted object. Like shared_ptr, one instance is not thread-safe.
template <class T>
class intrusive_ptr {
 public:
  intrusive_ptr() noexcept = default;
  intrusive_ptr(const intrusive_ptr& other) noexcept : intrusive_ptr(retain(other.object_)) {}
  intrusive_ptr(intrusive_ptr&& other) noexcept : object_(other.detach()) {}
  template <std::derived_from<T> U>
  intrusive_ptr(intrusive_ptr<U> other) noexcept : object_(other.detach()) {}
  ~intrusive_ptr() {
    if (object_) object_->release();
  }
  intrusive_ptr& operator=(intrusive_ptr other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }

  // Takes over a reference that the caller has.
  static intrusive_ptr adopt(T* object) noexcept {
    intrusive_ptr result;
    result.object_ = object;
    return result;
  }
  static intrusive_ptr retain(T* object) noexcept {
    if (object) object->retain();
    return adopt(object);
  }
  template <class... Args>
  static intrusive_ptr make(Args&&... args) {
    return adopt(new T(std::forward<Args>(args)...));
  }

  T* detach() noexcept { return std::exchange(object_, nullptr); }
  T* get() const noexcept { return object_; }
  T* operator->() const noexcept { return object_; }
  T& operator*() const noexcept { return *object_; }
  explicit operator bool() const noexcept { return object_ != nullptr; }

 private:
  T* object_ = nullptr;
};

}  // namespace devbuf
