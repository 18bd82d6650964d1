// The GPU memory through which two-hop transfers pass.
#pragma once

#include <array>
#include <cstddef>

#include "core/base/tuning.hpp"
#include "core/stream/tracked_queue.hpp"
#include "cuda/resources/allocator.hpp"

namespace devbuf::cuda {

// A few slots, each allocated when it is first needed. A slot stays with a stream until that
// stream's work on it is over, but the stream's next call may use it again at once. Nobody ever
// waits for a slot: a call that gets none takes a route that needs none.
//
// As in an arena, a stream that may be stalled gets only a quota, and none of the last quarter.
//
// Any thread may call. `lock_` guards who has each slot, and whether it has memory.
class scratch_pool : immovable {
 public:
  static constexpr std::size_t slot_count = bounds::scratch / bounds::scratch_slot;
  static constexpr std::size_t quota = slot_count / 2;

  scratch_pool(const context& owner_context, device& home, memory_resource& source);

  usage stats() noexcept;

  // Gives the memory of the idle slots back. It is freed when the deferred releases next run.
  void trim() noexcept;

  // A slot is in use for as long as it has references.
  class slot final : public memory_owner {
   public:
    address start() const noexcept { return memory_.start; }

    // A stream of the highest priority, for the work on this slot. It is made on first use, and
    // never destroyed.
    CUstream side();

   private:
    friend class scratch_pool;
    void dispose() noexcept override;

    scratch_pool* pool_ = nullptr;
    allocation memory_;
    CUstream side_ = nullptr;
    const tracked_queue* client_ = nullptr;  // null while it is idle
    bool in_call_ = false;
  };

  // The slots of one call, which no other call gets meanwhile. Before the loan ends, the client
  // stream must be behind all work on the slots, and hold them if that work may not be over.
  class loan : immovable {
   public:
    // Takes up to `wanted` slots. It may get none, as on a full GPU.
    loan(scratch_pool& pool, tracked_queue& client, std::size_t wanted);
    ~loan();

    std::size_t size() const noexcept { return slots_.size(); }
    slot& operator[](std::size_t i) const noexcept { return *slots_[i]; }

   private:
    explicit loan(scratch_pool& pool) noexcept : pool_(pool) {}
    void take(const tracked_queue& client, std::size_t wanted, std::size_t usable) noexcept;
    void allocate();
    void give_up_last() noexcept;

    scratch_pool& pool_;
    small_vector<intrusive_ptr<slot>, quota> slots_;
  };

 private:
  const context& context_;
  usage_meter allocated_;
  usage_meter taken_;
  allocator source_;  // has no cache of its own, since idle slots keep their memory
  spin_lock lock_;
  std::array<slot, slot_count> slots_;
};

}  // namespace devbuf::cuda
