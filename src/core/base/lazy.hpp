// A member that most calls never use, and so should not pay to construct.
#pragma once

#include <memory>
#include <new>
#include <utility>

#include "core/base/ref_counted.hpp"

namespace devbuf {

// Unlike std::optional, it never touches its storage until then, and it keeps the code that makes
// and destroys the T out of its owner's way. It lives on one thread's stack.
template <class T>
class lazy : immovable {
 public:
  lazy() noexcept {}  // NOLINT(modernize-use-equals-default): that would need T's constructor
  [[gnu::always_inline]] ~lazy() {
    if (made_) [[unlikely]]
      destroy();
  }

  explicit operator bool() const noexcept { return made_; }

  // The arguments are used only the first time.
  template <class... Args>
  [[gnu::always_inline]] T& get(Args... args) noexcept {
    if (!made_) make(args...);
    return value_;
  }

 private:
  template <class... Args>
  [[gnu::noinline]] void make(Args... args) noexcept {
    new (&value_) T(args...);
    made_ = true;
  }
  [[gnu::noinline]] void destroy() noexcept { std::destroy_at(&value_); }

  bool made_ = false;
  union {
    T value_;
  };
};

}  // namespace devbuf
