#include "cuda/transfer/two_hops.hpp"

#include <algorithm>
#include <array>
#include <vector>

#include "core/array/box_grid.hpp"
#include "cuda/transfer/conversions.hpp"
#include "cuda/transfer/copies.hpp"
#include "cuda/transfer/staging.hpp"

namespace devbuf::cuda {
namespace {

// Cuts the pieces into boxes (see box_grid), and lists the two hops of each. A hop's side in
// scratch starts at address 0 until a round gives it a slot.
struct hop_lists {
  hop_lists(std::span<const two_hop_piece* const> pieces, std::size_t round_size) {
    for (const two_hop_piece* each : pieces) {
      const strided_piece& part = each->bytes;
      // NOLINTNEXTLINE(bugprone-unchecked-optional-access): suits_two_hops() has paired them.
      paired_layout to_host = *paired_layout::of(part.dst, part.src, part.cast);
      if (each->up) to_host = to_host.mirrored();
      to_host.sort_by_dst();
      const box_grid grid(to_host, round_size / to_host.dst_item(),
                          divide_up(tuning.scratch_box_run, to_host.src_item()));
      for (std::size_t i = 0; i < grid.count(); ++i) {
        const paired_layout from_host = grid.box(i).mirrored();
        const auto hop = [&](const paired_layout& upwards) {
          return strided_piece::of(each->up ? upwards : upwards.mirrored());
        };
        over_bus.strided.push_back(hop(from_host.packing(0)));
        by_kernel.push_back(hop(from_host.from_packed(0)));
        by_kernel.back().host_to_pinned = part.host_to_pinned;
      }
    }
  }

  piece_list over_bus;
  std::vector<strided_piece> by_kernel;
};

// The boxes are packed end to end, and cut into *rounds* that each fit a slot of scratch. A
// schedule never changes once it is made.
class schedule : immovable {
 public:
  struct round {
    std::size_t first_box;
    std::size_t end_box;
    extent bytes;  // in the packed layout
  };

  explicit schedule(std::span<const two_hop_piece* const> pieces)
      : up(pieces[0]->up),
        hops_(pieces, round_size_),
        packed_(hops_.over_bus, up ? direction::up : direction::down) {
    for (std::size_t i = 0; i < hops_.by_kernel.size(); ++i) {
      const std::size_t begin = packed_.offset_of(i);
      const std::size_t end = begin + hops_.over_bus.strided[i].end;
      if (rounds.empty() || end - rounds.back().bytes.low > round_size_)
        rounds.push_back({i, i, {begin, begin}});
      rounds.back().end_box = i + 1;
      rounds.back().bytes.high = end;
    }
  }

  const packed_layout& packed() const noexcept { return packed_; }

  // Both hops of a round, for pinned memory.
  void queue_round(const target& on, const round& now, address scratch) const {
    on.how.stop.poll();
    if (!up) queue_kernel_hop(on, now, scratch);
    for (std::size_t i = now.first_box; i < now.end_box; ++i) {
      strided_piece hop = hops_.over_bus.strided[i];
      (up ? hop.dst : hop.src).base = scratch + packed_.offset_of(i) - now.bytes.low;
      queue_engine_copy(on, hop);
    }
    if (up) queue_kernel_hop(on, now, scratch);
  }

  void queue_kernel_hop(const target& on, const round& now, address scratch) const {
    on.how.stop.before_chunk();
    on.how.count(route::scratch, now.bytes.size());
    piece_list local;
    piece_list to_pinned;
    for (std::size_t i = now.first_box; i < now.end_box; ++i) {
      strided_piece hop = hops_.by_kernel[i];
      (up ? hop.src : hop.dst).base = scratch + packed_.offset_of(i) - now.bytes.low;
      (hop.host_to_pinned ? to_pinned : local).strided.push_back(std::move(hop));
    }
    queue_reachable(on, local, link::local);
    queue_reachable(on, to_pinned, link::bus);
  }

  const bool up;
  small_vector<round, 4> rounds;

 private:
  const std::size_t round_size_ = std::min(tuning.scratch_round, bounds::scratch_slot);
  const hop_lists hops_;
  const packed_layout packed_;
};

// For pageable memory: moves the chunks of staging to or from a single slot. The CPU sets the pace
// there, and staging goes on while a kernel runs, so all the work can be on the one stream.
class staged_rounds final : public chunk_mover {
 public:
  staged_rounds(const target& on, const schedule& work, address scratch) noexcept
      : on_(on), work_(work), scratch_(scratch) {}

  void move(std::size_t begin, std::size_t end, address origin) const override {
    const auto* now = std::ranges::upper_bound(work_.rounds, begin, {},
                                               [](const auto& each) { return each.bytes.high; });
    for (; now != work_.rounds.end() && now->bytes.low < end; ++now) {
      const extent part{std::max(begin, now->bytes.low), std::min(end, now->bytes.high)};
      const address near = scratch_ + part.low - now->bytes.low;
      const address far = origin + part.low;
      if (!work_.up && part.low == now->bytes.low) work_.queue_kernel_hop(on_, *now, scratch_);
      queue_memcpy(on_, work_.up ? near : far, work_.up ? far : near, part.size());
      if (work_.up && part.high == now->bytes.high) work_.queue_kernel_hop(on_, *now, scratch_);
    }
  }

 private:
  const target& on_;
  const schedule& work_;
  address scratch_;
};

// For pinned memory: the rounds take turns in the slots, and each slot's work is on its own side
// stream. While a model runs, a kernel may wait a millisecond for an SM, and the other side streams
// keep the bus busy meanwhile. The object lives on the calling thread's stack.
class pinned_rounds : immovable {
 public:
  pinned_rounds(const target& on, const scratch_pool::loan& slots) noexcept
      : on_(on), slots_(slots) {}

  void run(const schedule& work) {
    try {
      for (std::size_t slot = 0; slot < slots_.size(); ++slot) order(slots_[slot].side(), on_.raw);
      for (std::size_t i = 0; i < work.rounds.size(); ++i) {
        const std::size_t slot = i % slots_.size();
        side_work& away = sides_[slot];
        away.busy = slots_[slot].side();
        work.queue_round(target(on_, away.busy, away.holds), work.rounds[i], slots_[slot].start());
        // Tables come free only once the stream holds them, and a long call could use them all up.
        if (away.holds.size() >= most_table_holds) join(away);
      }
      for (side_work& each : sides_) join(each);
    } catch (...) {
      // The stream will hold the operands, but may not be behind the side streams, so wait.
      for (const side_work& each : sides_) {
        if (each.busy) driver.synchronize_stream.attempt(each.busy);
      }
      throw;
    }
  }

 private:
  static constexpr std::size_t most_table_holds = 4;

  struct side_work {
    CUstream busy = nullptr;  // null once the caller's stream is behind it
    hold_list holds;
  };

  // Puts the caller's stream behind a side stream.
  void join(side_work& away) const {
    if (!away.busy) return;
    order(on_.raw, away.busy);
    if (!away.holds.empty()) on_.queue.hold(away.holds);
    away = {};
  }

  void order(CUstream later, CUstream earlier) const {
    const intrusive_ptr<gpu_event> point = on_.gpu.events.take(on_.gpu.home, on_.gpu.ctx, false);
    driver.record_event(point->raw(), earlier);
    driver.wait_event(later, point->raw(), 0U);
  }

  const target& on_;
  const scratch_pool::loan& slots_;
  std::array<side_work, scratch_pool::quota> sides_;
};

void run_rounds(const target& on, const schedule& work, const scratch_pool::loan& slots,
                bool pageable) {
  if (pageable) return stage(on, work.packed(), staged_rounds(on, work, slots[0].start()));
  if (work.rounds.size() == 1) return work.queue_round(on, work.rounds[0], slots[0].start());
  // In relaxed mode, waiting for the side streams after an error spoils no other thread's capture.
  const relaxed_capture_scope scope(on.gpu.ctx);
  pinned_rounds(on, slots).run(work);
}

}  // namespace

bool try_two_hops(const target& on, std::span<const two_hop_piece* const> pieces) {
  const bool to_pinned =
      std::ranges::any_of(pieces, [](const two_hop_piece* it) { return it->bytes.host_to_pinned; });
  // A graph would keep its scratch for as long as it lives.
  if (on.how.captured || !on.wait_for_kernels(to_pinned ? link::bus : link::local)) return false;
  const bool pageable = pieces[0]->pageable;
  const schedule work(pieces);
  const scratch_pool::loan slots(on.gpu.scratch, on.queue, pageable ? 1 : work.rounds.size());
  if (slots.size() == 0) return false;
  hold_list held;
  for (std::size_t i = 0; i < slots.size(); ++i)
    held.push_back(intrusive_ptr<memory_owner>::retain(&slots[i]));
  try {
    run_rounds(on, work, slots, pageable);
  } catch (...) {
    on.queue.hold(held);
    throw;
  }
  // A staged download has waited for its work.
  if (work.up || !pageable) on.queue.hold(held);
  return true;
}

}  // namespace devbuf::cuda
