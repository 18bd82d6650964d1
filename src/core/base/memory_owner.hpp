// What queued work, a Buffer or an export holds so that some memory stays valid.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/base/ref_counted.hpp"

namespace devbuf {

// A reference to *resizable* memory does not keep its bytes: another library may free or move them
// at any time, as FSDP does with a tensor. The state is unknown if asking would take the GIL.
enum class memory_state : std::uint8_t { fixed, resizable, unknown, moved };

// The kinds of memory_owner that other code needs to recognise.
enum class owner_type : std::uint8_t { other, file, suspendable, batch, python_export };

// An allocation, a pin, a file, a lease or another library's export. A *hold* is a reference to it.
class memory_owner : public ref_counted {
 public:
  virtual owner_type type() const noexcept { return owner_type::other; }

  // Null unless this owner is a T, which must derive from typed_owner.
  template <class T>
  T* as() noexcept {
    return type() == T::own_type ? static_cast<T*>(this) : nullptr;
  }

  // Call this when another library learns the memory's address, and so may queue work on it that no
  // hold covers.
  virtual void note_export() noexcept {}

  // Call this when managed memory is given advice, which must not pass to the memory's next user.
  virtual void note_advice() noexcept {}

  // Any thread may ask for the state, without the GIL.
  virtual memory_state state_of_memory() const noexcept { return memory_state::fixed; }

  // Whether the last release would give memory back to that GPU's allocator.
  virtual bool allocated_on(int /*ordinal*/) const noexcept { return false; }
};

template <owner_type Type>
class typed_owner : public memory_owner {
 public:
  static constexpr owner_type own_type = Type;
  owner_type type() const noexcept final { return Type; }
};

// Holds two owners, where there is room for only one reference.
class joint_owner final : public memory_owner {
 public:
  joint_owner(intrusive_ptr<memory_owner> first, intrusive_ptr<memory_owner> second) noexcept
      : first_(std::move(first)), second_(std::move(second)) {}

  void note_export() noexcept override {
    first_->note_export();
    second_->note_export();
  }
  memory_state state_of_memory() const noexcept override {
    return std::max(first_->state_of_memory(), second_->state_of_memory());
  }

 private:
  intrusive_ptr<memory_owner> first_;
  intrusive_ptr<memory_owner> second_;
};

// Returns one reference that keeps both owners alive. Either may be null.
inline intrusive_ptr<memory_owner> join(intrusive_ptr<memory_owner> first,
                                        intrusive_ptr<memory_owner> second) {
  if (!first) return second;
  if (!second) return first;
  return intrusive_ptr<joint_owner>::make(std::move(first), std::move(second));
}

}  // namespace devbuf
