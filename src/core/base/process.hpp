// State that must not outlive a fork, and the lock that guards most shared state.
#pragma once

#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>
#include <thread>
#include <type_traits>

#include "core/base/ref_counted.hpp"

namespace devbuf {

// Goes up by one in the child of each fork. An object that remembers it can tell that it was
// inherited from a parent.
inline std::atomic<unsigned> process_generation{1};

inline unsigned this_generation() noexcept {
  return process_generation.load(std::memory_order_relaxed);
}

// Set at interpreter exit: background work ends, and no more is started.
inline std::atomic<bool> process_exiting{false};

inline void relax_cpu() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time at all on server cores
#endif
}

// A lock for short sections that never call the driver or Python, at a third of the cost of a
// mutex. It stores the process generation, so if a parent's thread held it at a fork, the child
// finds it free.
class spin_lock : immovable {
 public:
  void lock() noexcept {
    const unsigned me = this_generation();
    for (unsigned tries = 0; locked_in_.exchange(me, std::memory_order_acquire) == me;) {
      while (locked_in_.load(std::memory_order_relaxed) == me) {
        if (++tries < spins) {
          relax_cpu();
        } else {
          std::this_thread::yield();
        }
      }
    }
  }
  void unlock() noexcept { locked_in_.store(0, std::memory_order_release); }

 private:
  static constexpr unsigned spins = 128;
  std::atomic<unsigned> locked_in_{0};
};

// The process's one T. It is never destroyed, so nothing runs at exit. A forked child constructs a
// new one in its place, because the threads that used the parent's are gone. It is not on the heap,
// because the first caller may be clean-up that must not fail.
template <class T>
T& per_process() noexcept {
  static_assert(std::is_nothrow_default_constructible_v<T>);
  alignas(T) static constinit std::byte storage[sizeof(T)]{};
  static constinit std::atomic<unsigned> made_in{0};
  static constinit spin_lock making;
  if (made_in.load(std::memory_order_acquire) != this_generation()) [[unlikely]] {
    const std::scoped_lock guard(making);
    if (made_in != this_generation()) new (storage) T();
    made_in = this_generation();
  }
  return *std::launder(reinterpret_cast<T*>(storage));
}

}  // namespace devbuf
