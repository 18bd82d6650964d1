// State that must not outlive a fork, and the lock that guards most shared state.
#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "core/owner.hpp"

namespace devbuf {

// Goes up by one in the child of each fork. The front end installs the hook.
inline std::atomic<unsigned> process_generation{1};

inline unsigned this_generation() noexcept {
  return process_generation.load(std::memory_order_relaxed);
}

// Set at interpreter exit: background work ends, and no more is started.
inline std::atomic<bool> process_exiting{false};

// The process's one T. It is never destroyed, so nothing runs at exit, and a forked child gets a
// new one, because the threads that used the parent's are gone.
template <class T>
T& per_process() {
  struct instance {
    unsigned generation = this_generation();
    T value;
  };
  static constinit std::atomic<instance*> current{nullptr};
  instance* seen = current.load(std::memory_order_acquire);
  if (!seen || seen->generation != this_generation()) [[unlikely]] {
    auto fresh = std::make_unique<instance>();
    if (current.compare_exchange_strong(seen, fresh.get())) seen = fresh.release();
  }
  return seen->value;
}

inline void relax_cpu() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// For short sections that never call the driver or Python; a third of the cost of a mutex.
// A lock that a thread of the parent held at a fork counts as free.
class spin_lock : immovable {
 public:
  void lock() noexcept {
    const unsigned me = this_generation();
    for (unsigned tries = 0; holder_.exchange(me, std::memory_order_acquire) == me;) {
      while (holder_.load(std::memory_order_relaxed) == me) {
        ++tries < spins ? relax_cpu() : std::this_thread::yield();
      }
    }
  }
  void unlock() noexcept { holder_.store(0, std::memory_order_release); }

 private:
  static constexpr unsigned spins = 128;
  std::atomic<unsigned> holder_{0};
};

}  // namespace devbuf
