// Memory that can give its pages back for a while, and get new ones at the same addresses.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <thread>

#include "core/memory/mapping.hpp"
#include "core/memory/range_registry.hpp"

namespace devbuf {

// Any thread may call, without the GIL unless a comment allows it. A call that uses the memory
// counts itself in `calls_` and then reads `state_`. suspend() changes `state_` and then waits for
// that count to reach zero, so one of the two always sees the other.
class suspendable final : public typed_owner<owner_type::suspendable> {
 public:
  static intrusive_ptr<suspendable> create(device& home, std::size_t size, cancel_token& stop);

  // The GIL may be held for any(), covers(), is_suspended() and check_resident().
  static bool any() noexcept { return !all_.empty(); }
  static bool covers(extent bytes) noexcept;
  static bool is_suspended(extent bytes) noexcept { return away_ != 0 && find_suspended(bytes); }
  static void check_resident(extent bytes) {
    if (is_suspended(bytes)) refuse_use();
  }

  // In a forked child, with registry_lock held: forgets the calls of the parent's threads.
  static void after_fork() noexcept;

  suspendable(device& home, intrusive_ptr<mapping> mapped, std::size_t size) noexcept;

  // A repeated suspend() or resume() does nothing. A failure leaves the state as it was, except
  // that memory is suspended once the driver has been asked to take its pages. Both are refused
  // within a call that is using the memory, since they would wait for that call for ever.
  void suspend(bool keep_bytes, cancel_token& stop);
  void resume(cancel_token& stop);

  // The GIL may be held for bytes() and suspended().
  extent bytes() const noexcept { return {pages_->bytes().low, pages_->bytes().low + size_}; }
  bool suspended() const noexcept { return state_ != state::resident; }

  void note_export() noexcept override { pages_->note_export(); }
  bool allocated_on(int ordinal) const noexcept override { return ordinal == home_.ordinal; }

 private:
  friend class resident_scope;
  enum class state : std::uint8_t { resident, changing, suspended };
  class change;

  ~suspendable() override;
  static bool find_suspended(extent bytes) noexcept;
  [[noreturn]] static void refuse_use();
  memory_kind kind() const noexcept;
  void commit(cancel_token& stop);
  void copy_saved(role host_side, const allocation& saved, cancel_token& stop);

  static constinit inline range_registry<suspendable> all_;
  static constinit inline std::atomic<std::size_t> away_{0};  // how many are not resident

  device& home_;
  const intrusive_ptr<mapping> pages_;
  const std::size_t size_;
  std::atomic<state> state_{state::resident};
  std::atomic<std::size_t> calls_{0};
  std::atomic<std::thread::id> changer_;  // the thread that has made the state `changing`

  // Only the thread that has made the state `changing` touches `saved_` and `counted_`.
  allocation saved_;
  std::optional<metered> counted_;  // empty while there are no pages
};

// Refuses operands in suspended memory, and keeps the rest from being suspended until the call has
// queued its work. It lives on the calling thread's stack. Unless the process has some suspendable
// memory, it costs one load.
class resident_scope : immovable {
 public:
  [[gnu::always_inline]] explicit resident_scope(request& work) {
    if (suspendable::any()) [[unlikely]]
      enter(work);
  }
  [[gnu::always_inline]] resident_scope(const view& first, const view& second) {
    if (suspendable::any()) [[unlikely]]
      enter(first, second);
  }
  [[gnu::always_inline]] explicit resident_scope(std::span<const extent> all) {
    if (suspendable::any()) [[unlikely]]
      enter(all);
  }

  // Whether a call on this thread is using the memory. Calls nest when one runs a signal handler or
  // a progress callback.
  static bool on_this_thread(const suspendable& memory) noexcept;

 private:
  struct leave {
    void operator()(suspendable* memory) const noexcept;
  };

  // The memory that one call is using, and a link to that of the call which it has interrupted.
  struct uses : immovable {
    uses() noexcept : outer(std::exchange(innermost_, this)) {}
    ~uses() { innermost_ = outer; }

    const uses* const outer;
    small_vector<std::unique_ptr<suspendable, leave>, 2> memories;
  };

  void enter(request& work);
  void enter(const view& first, const view& second);
  void enter(std::span<const extent> all);
  void enter_under_lock(extent bytes);

  static constinit inline thread_local const uses* innermost_ = nullptr;

  std::optional<uses> entered_;
};

}  // namespace devbuf
