// Clean-up that cannot run where the last reference was dropped, because it needs the driver or the
// GIL. The object puts itself on one of three lists, which calls and the reaper run later.
#pragma once

#include <atomic>

#include "core/base/process.hpp"
#include "core/base/ref_counted.hpp"

namespace devbuf {

// An object that can wait on a release list. clean_up() usually deletes the object.
class deferred_release {
 public:
  virtual void clean_up() noexcept = 0;

 protected:
  ~deferred_release() = default;

 private:
  friend class release_list;
  friend class gil_release_list;
  deferred_release* next_ = nullptr;
};

// A lock-free stack that any thread may push to or run. Pushing takes no memory, so it is safe
// in a destructor or a driver callback.
class release_list : immovable {
 public:
  bool pending() const noexcept { return head_.load(std::memory_order_acquire) != nullptr; }

  void push(deferred_release& item) noexcept {
    item.next_ = head_.load(std::memory_order_relaxed);
    while (!head_.compare_exchange_weak(item.next_, &item)) {
    }
  }

  // Runs the releases that are listed now. Any that they add stay for the next run.
  void run() noexcept {
    ++runners_;
    for (deferred_release* item = head_.exchange(nullptr); item;) {
      std::exchange(item, item->next_)->clean_up();
    }
    --runners_;
  }
  bool running() const noexcept { return runners_ != 0; }

  void move_to(release_list& other) noexcept {
    for (deferred_release* item = head_.exchange(nullptr); item;) {
      other.push(*std::exchange(item, item->next_));
    }
  }

  // In a forked child: drops the list, since the parent's driver objects must be left alone.
  void forget() noexcept {
    head_ = nullptr;
    runners_ = 0;
  }

 private:
  friend class gil_release_list;
  std::atomic<deferred_release*> head_{nullptr};
  std::atomic<unsigned> runners_{0};
};

// Releases that one thread keeps to itself, so that it knows when they are over. On a common list,
// another thread could take them and finish later.
struct private_releases {
  release_list driver;
  release_list blocking;
};

// While it lives, what this thread adds to the common lists goes to `lists` instead. Nothing within
// it may wait for a release, or call Python.
class release_diversion : immovable {
 public:
  explicit release_diversion(private_releases& lists) noexcept
      : outer_(std::exchange(current_, &lists)) {
    count_.fetch_add(1, std::memory_order_relaxed);
  }
  ~release_diversion() {
    current_ = outer_;
    count_.fetch_sub(1, std::memory_order_relaxed);
  }

  // The count is read first, since a thread's first use of a thread_local allocates.
  static private_releases* current() noexcept {
    return count_.load(std::memory_order_relaxed) == 0 ? nullptr : current_;
  }

 private:
  static constinit inline std::atomic<unsigned> count_{0};
  static constinit inline thread_local private_releases* current_ = nullptr;
  private_releases* outer_;
};

// A list that every thread adds to, except within a release_diversion.
class common_release_list : public release_list {
 public:
  explicit constexpr common_release_list(release_list private_releases::* twin) noexcept
      : twin_(twin) {}

  void add(deferred_release& item) noexcept {
    private_releases* const own = release_diversion::current();
    (own ? own->*twin_ : *this).push(item);
  }

 private:
  release_list private_releases::* twin_;
};

// The list of releases that need the GIL. Any thread may add, and the GIL, or what stands in for
// it, guards running. A destructor may drop the GIL and stall, so items are popped one at a time:
// another thread's synchronize() can then finish the rest.
class gil_release_list : immovable {
 public:
  bool pending() const noexcept { return added_.pending() || taken_.pending(); }
  void add(deferred_release& item) noexcept { added_.push(item); }

  void run_all() noexcept {
    while (true) {
      deferred_release* item = taken_.head_.load(std::memory_order_relaxed);
      if (!item) item = added_.head_.exchange(nullptr);
      if (!item) return;
      taken_.head_.store(item->next_, std::memory_order_release);
      item->clean_up();
    }
  }

  // Runs only what was added since run_all() last looked. Use it from inside a release, where
  // run_all() would nest one call deeper for each item on the list.
  void run_new() noexcept {
    while (added_.pending()) added_.run();
  }

 private:
  release_list added_;
  release_list taken_;
};

namespace deferred {

// Releases that make quick driver calls. They need the GIL released.
inline constinit common_release_list driver{&private_releases::driver};
// Unpinning and freeing, which can wait for the whole device. A wait never runs them, and neither
// does a release on an event loop. Only a call that cannot go on without them does: trim(), pinning
// the same range again, or an allocation that has run out of memory.
inline constinit common_release_list blocking{&private_releases::blocking};
// Releases that need the GIL.
inline constinit gil_release_list python;

inline bool any_pending() noexcept {
  return python.pending() || driver.pending() || blocking.pending();
}

}  // namespace deferred
}  // namespace devbuf
