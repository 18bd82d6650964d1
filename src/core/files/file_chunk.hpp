// The part of a file transfer that one slot of host memory holds at a time.
#pragma once

#include <atomic>
#include <cstddef>
#include <optional>
#include <vector>

#include "core/array/paired_layout.hpp"
#include "core/backend/open_file.hpp"
#include "core/plan/router.hpp"

namespace devbuf {

// The settings that all the chunks of a transfer share.
struct chunk_rules {
  bool writing;
  int ordinal;           // of the GPU that carries out the chunks' plans, or cpu_ordinal
  std::size_t capacity;  // of a slot, in whole blocks
  std::size_t total;     // the bytes in the whole transfer
  std::size_t threads;   // that may copy at once
  bool small;            // so small that asking what is cached would cost more than it could save
  // Whether the system may read into and write from the caller's own memory of that kind.
  bool pageable_in_place;
  bool pinned_in_place;
};

// A *part* is a box of a file piece. Its `dst` is the side in the file, whichever way the bytes go.
struct file_part {
  const paired_layout& box;
  std::size_t reach;  // from its first byte in the file to its last
  memory_location memory_at;
  bool follows;  // its memory is in the same allocation as that of the part before
};

// A chunk has two halves: *segments*, which the system reads or writes between files and the slot,
// and a plan of copies between the slot and the operands. Neighbours in the file share a segment,
// and a read takes in short gaps. Long runs of host memory skip the slot, and need no copy.
//
// One thread fills a chunk and runs its plan. From seal() to clear(), any thread may call run().
class file_chunk : immovable {
 public:
  explicit file_chunk(const chunk_rules& rules) noexcept : rules_(rules) {}

  // Says which file the next parts are in, and roughly where.
  void turn_to(open_file& file, address near);

  // The longest gap that a segment may take in.
  std::size_t widest_gap() const noexcept;

  // How many bytes of the file a part that starts at this address may span: 0 once the chunk is
  // full, and at least half the capacity while it is empty.
  std::size_t room_at(address start) const noexcept;

  // The part must fit. try_add_in_place() returns false, having done nothing, if it needs the slot.
  bool try_add_in_place(const file_part& part);
  void add(const file_part& part, address slot, memory_location slot_at);

  // Cuts the segments to the size that one thread takes at a time.
  void seal();
  void clear() noexcept;

  bool empty() const noexcept { return parts_ == 0; }
  std::size_t payload() const noexcept { return payload_; }  // the file's bytes, less the gaps
  plan* slot_plan() noexcept { return plan_ ? &*plan_ : nullptr; }

  // The two counts are known once the chunk is sealed.
  std::size_t segment_count() const noexcept { return segments_.size(); }
  std::size_t segments_on_disk() const noexcept { return on_disk_; }

  // The bytes that went round the page cache, or through it, once all portions have run.
  std::size_t bytes(bool direct) const noexcept {
    return direct ? direct_bytes_.load() : bytes_ - direct_bytes_;
  }

  // Reads or writes the segments of one of `portions` equal portions.
  void run(std::size_t portion, std::size_t portions);

 private:
  struct segment : file_segment {
    open_file* file;
    bool cached;
    bool in_slot;
  };

  std::size_t longest_call(std::size_t size, bool on_disk) const noexcept;
  bool goes_direct() const noexcept;
  bool joins_last(std::size_t offset) const noexcept;
  std::size_t position_for(std::size_t offset) const noexcept;
  void add_segment(std::size_t offset, address memory, std::size_t size, bool in_slot);

  const chunk_rules& rules_;
  open_file* file_ = nullptr;
  bool cached_ = true;
  std::vector<segment> segments_;
  std::size_t last_position_ = 0;  // of the last segment, from the start of the slot
  std::size_t used_ = 0;           // of the slot; runs that skip it count too
  std::size_t parts_ = 0;
  std::size_t payload_ = 0;
  std::size_t on_disk_ = 0;
  std::size_t bytes_ = 0;
  std::atomic<std::size_t> direct_bytes_{0};
  std::optional<plan> plan_;
  std::optional<router> router_;
};

}  // namespace devbuf
