// Memory that other processes can map. It lives on a descriptor, so the system counts its users,
// and frees it when the last of them lets go or dies.
#pragma once

#include <array>
#include <mutex>
#include <optional>

#include "core/backend/platform.hpp"
#include "core/memory/mapping.hpp"
#include "core/memory/range_registry.hpp"

namespace devbuf {

// What is sent with the descriptor, as raw bytes, since both processes are on one machine.
struct shared_facts {
  std::array<char, 16> name;  // random, and the same in every process
  gpu_uuid gpu;               // that has the memory, or that first pinned it
  std::uint64_t size;         // of the mapping
  std::uint64_t kind;         // a memory_kind
};

// This process's one mapping of an allocation. A second would give the same bytes other addresses,
// and devbuf finds overlap and pending work by address.
//
// Any thread may call, without the GIL unless a comment allows it. `pinning_` is held across the
// driver's call, and `ordinal_` publishes `pin_`.
class shared_memory final : public memory_owner {
 public:
  static intrusive_ptr<shared_memory> create(device& home, memory_kind kind, std::size_t size,
                                             cancel_token& stop);

  // The caller keeps its descriptor. Pinned memory is pinned here only if the driver has started.
  static intrusive_ptr<shared_memory> attach(int descriptor_number, const shared_facts& facts);

  // Whether this process has any shared host memory.
  static bool any_on_host() noexcept { return !on_host_.empty(); }

  // The shared pinned memory that holds the bytes, or null.
  static intrusive_ptr<shared_memory> pinned_at(extent bytes) noexcept;

  // In a forked child, with registry_lock held. The child cannot use GPU memory, so it must not
  // keep that alive.
  static void after_fork() noexcept;

  shared_memory(intrusive_ptr<mapping> mapped, descriptor handle, const shared_facts& facts,
                int ordinal) noexcept;

  // Does nothing if the memory is pinned in this process already.
  void pin(gpu_platform& gpus);

  // The GIL may be held for the methods from here on.

  const shared_facts& facts() const noexcept { return facts_; }
  memory_kind kind() const noexcept { return static_cast<memory_kind>(facts_.kind); }
  int descriptor_number() const noexcept { return descriptor_.get(); }

  address start() const noexcept { return pages_->bytes().low; }

  // Describes the first `size` bytes. Pinned memory is pageable until this process pins it.
  void describe(view& part, std::size_t size) const;

  void note_export() noexcept override;
  bool allocated_on(int ordinal) const noexcept override {
    return kind() == memory_kind::device && ordinal == ordinal_;
  }

 private:
  ~shared_memory() override;
  static intrusive_ptr<shared_memory> find(const shared_facts& facts);
  static intrusive_ptr<shared_memory> list(intrusive_ptr<shared_memory> fresh);
  bool inherited() const noexcept { return generation_ != this_generation(); }

  static constinit inline range_registry<shared_memory> on_host_;

  const intrusive_ptr<mapping> pages_;
  descriptor descriptor_;
  const shared_facts facts_;
  std::optional<metered> counted_;

  std::mutex pinning_;
  intrusive_ptr<memory_owner> pin_;
  std::atomic<int> ordinal_;                 // of the GPU that has or has pinned it
  unsigned generation_ = this_generation();  // of the process that gave it to that GPU
};

}  // namespace devbuf
