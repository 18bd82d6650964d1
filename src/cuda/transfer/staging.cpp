// The calling thread makes every driver call, and copies when it has none to make. The workers only
// copy: they never wait for the GPU, so a stalled stream takes none of them.
#include "cuda/transfer/staging.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/base/tuning.hpp"
#include "core/base/workers.hpp"
#include "cuda/transfer/copies.hpp"

namespace devbuf::cuda {
namespace {

stores stores_for_staging(std::size_t bytes, direction way) noexcept {
  if (way == direction::down) return stores_for(bytes, tuning.streaming_down_min);
  return bytes > tuning.streaming_up_max ? stores::cached
                                         : stores_for(bytes, tuning.streaming_up_min);
}

// One staged transfer. Its bytes are cut into chunks, which take turns in a ring of pinned slots.
// Going up, the CPU fills a slot and then the GPU empties it; going down, the reverse. The CPU's
// part of a chunk is cut into *grains*, each of which one thread copies.
//
// The object is on the calling thread's stack. Workers write only each slot's `grains_left`.
class pipeline : immovable {
 public:
  pipeline(const target& on, const packed_layout& bytes, const chunk_mover* mover)
      : on_(on),
        up_(bytes.way() == direction::up),
        bytes_(bytes),
        mover_(mover),
        chunk_(std::clamp(std::bit_floor(bytes_.size() / tuning.chunks_wanted), tuning.chunk_min,
                          tuning.chunk_max)),
        chunks_((bytes_.size() + chunk_ - 1) / chunk_),
        grain_(std::min(workers::grain_for(bytes_.size()), chunk_)),
        stores_(on.how.warm ? stores::cached : stores_for_staging(bytes_.size(), bytes.way())) {
    on.how.count(route::staged, bytes_.size());
    lease_slots();
  }

  void transfer() {
    try {
      run();
    } catch (...) {
      leave_slots_with_stream();
      throw;
    }
    // A download has waited for all its chunks.
    if (up_) leave_slots_with_stream();
  }

 private:
  static constexpr std::size_t most_slots = 32;

  struct slot {
    address start = 0;
    intrusive_ptr<event> moved;  // done once the GPU has moved the chunk that was last here
    std::atomic<std::size_t> grains_left{0};
  };

  void lease_slots() {
    const std::size_t wanted = std::min({chunks_, tuning.ring_bytes / chunk_, most_slots});
    on_.gpu.staging.pin_ahead(wanted * chunk_, thread_pool::copying);
    arena_client client(on_.gpu.staging, on_.queue);
    do {
      const std::size_t size = end_of(leases_.size()) - leases_.size() * chunk_;
      allocation next = leases_.empty() ? client.lease(size, on_.how.stop) : client.try_lease(size);
      if (!next.owner) break;
      slots_[leases_.size()].start = next.start;
      leases_.push_back(std::move(next.owner));
    } while (leases_.size() < wanted);
  }

  void leave_slots_with_stream() { on_.queue.hold(leases_); }

  std::size_t end_of(std::size_t chunk) const noexcept {
    return std::min((chunk + 1) * chunk_, bytes_.size());
  }
  std::size_t grains_through(std::size_t chunk) const noexcept {
    return (end_of(chunk) + grain_ - 1) / grain_;
  }
  slot& slot_of(std::size_t chunk) noexcept { return slots_[chunk % leases_.size()]; }
  address origin_of(std::size_t chunk) noexcept { return slot_of(chunk).start - chunk * chunk_; }

  void run() {
    const auto copy_grain = [this](std::size_t grain) {
      const std::size_t begin = grain * grain_;
      const std::size_t chunk = begin / chunk_;
      bytes_.copy_on_host(begin, std::min(begin + grain_, bytes_.size()), origin_of(chunk),
                          stores_);
      slot_of(chunk).grains_left.fetch_sub(1, std::memory_order_release);
    };
    // Warm bytes are in this core's cache. Workers would pull them out, and the next call would
    // pull them back, so this thread copies them alone.
    task_group group(copy_grain, on_.how.warm ? 0 : workers::helpers_for(bytes_.size()));
    for (backoff waiting(on_.how.stop); copied_ < chunks_;) {
      const bool advanced = up_ ? advance_upload(group) : advance_download(group);
      if (advanced || group.help()) {
        waiting.reset();
        if (chunks_ > 1) on_.how.stop.poll();
      } else {
        waiting.pause();
      }
    }
  }

  // Lets the CPU start on the next chunk.
  void open_next(task_group& group) noexcept {
    slot_of(opened_).grains_left = grains_through(opened_) - opened_ * chunk_ / grain_;
    group.release(grains_through(opened_++));
  }

  // Counts the oldest open chunk as copied, if the CPU has finished it.
  bool close_next() noexcept {
    if (copied_ == opened_ || slot_of(copied_).grains_left != 0) return false;
    ++copied_;
    return true;
  }

  void queue_next(bool with_event) {
    on_.how.stop.before_chunk();
    if (mover_) {
      mover_->move(queued_ * chunk_, end_of(queued_), origin_of(queued_));
    } else {
      piece_list pieces;
      bytes_.list_for_gpu(queued_ * chunk_, end_of(queued_), origin_of(queued_), pieces);
      queue_copies(on_, pieces, link::bus);
    }
    if (with_event) slot_of(queued_).moved = on_.record_event();
    ++queued_;
  }

  bool advance_upload(task_group& group) {
    const std::size_t ring = leases_.size();
    if (close_next()) {
      queue_next(queued_ + ring < chunks_);
      return true;
    }
    const bool slot_is_free =
        opened_ < chunks_ &&
        (opened_ < ring || (opened_ - ring < queued_ && slot_of(opened_).moved->done()));
    if (slot_is_free) open_next(group);
    return slot_is_free;
  }

  bool advance_download(task_group& group) {
    if (close_next()) return true;
    if (queued_ < chunks_ && queued_ - copied_ < leases_.size()) {
      queue_next(true);
      return true;
    }
    if (faulted_in_ < end_of(opened_)) faulted_in_ = bytes_.fault_in(faulted_in_, on_.how.stop);
    const bool arrived = opened_ < queued_ && slot_of(opened_).moved->done();
    if (arrived) open_next(group);
    return arrived;
  }

  const target& on_;
  const bool up_;
  const packed_layout& bytes_;
  const chunk_mover* const mover_;  // null if the chunks go straight to their pieces
  const std::size_t chunk_;
  const std::size_t chunks_;
  const std::size_t grain_;
  const stores stores_;
  small_vector<intrusive_ptr<memory_owner>, most_slots> leases_;
  std::array<slot, most_slots> slots_;

  // How many chunks have been opened for the CPU to copy, copied by it, and queued on the GPU.
  std::size_t opened_ = 0;
  std::size_t copied_ = 0;
  std::size_t queued_ = 0;
  std::size_t faulted_in_ = 0;  // how much of a download's destination has been faulted in
};

}  // namespace

void stage_uploads(const target& on, const piece_list& pieces) {
  pipeline(on, packed_layout(pieces, direction::up), nullptr).transfer();
}

void stage_downloads(const target& on, const piece_list& pieces) {
  pipeline(on, packed_layout(pieces, direction::down), nullptr).transfer();
}

void stage(const target& on, const packed_layout& bytes, const chunk_mover& mover) {
  pipeline(on, bytes, &mover).transfer();
}

}  // namespace devbuf::cuda
