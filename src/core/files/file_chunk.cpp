#include "core/files/file_chunk.hpp"

#include <algorithm>

#include "core/base/tuning.hpp"

namespace devbuf {
namespace {

// A limit on parts bounds the memory of a chunk's lists, however small the parts are.
constexpr std::size_t most_parts_per_chunk = 4096;

bool is_flat(const paired_layout& box) noexcept { return !box.cast && box.run() == box.count(); }

}  // namespace

void file_chunk::turn_to(open_file& file, address near) {
  if (std::exchange(file_, &file) == &file) return;
  const bool decided = rules_.writing && file.policy != caching::by_what_is_cached;
  cached_ = rules_.small || decided || file.is_cached(file_address_range::offset_of(near));
}

bool file_chunk::goes_direct() const noexcept {
  if (file_->policy != caching::by_what_is_cached) return file_->policy == caching::direct;
  return !cached_ && rules_.total >= tuning.direct_io_min;
}

// A write takes in no gap, since others may be writing the bytes there.
std::size_t file_chunk::widest_gap() const noexcept {
  return rules_.writing ? 0 : tuning.file_gap_max;
}

bool file_chunk::joins_last(std::size_t offset) const noexcept {
  if (segments_.empty()) return false;
  const segment& last = segments_.back();
  const std::size_t end = last.offset + last.size;
  return last.in_slot && last.file == file_ && last.direct == goes_direct() &&
         offset >= (rules_.writing ? end : last.offset) && offset <= end + widest_gap();
}

// Direct I/O needs a byte to lie as far into a block of memory as into a block of the file. Writes
// are placed like that too, so that a full chunk ends with a whole page.
std::size_t file_chunk::position_for(std::size_t offset) const noexcept {
  if (joins_last(offset)) return last_position_ + offset - segments_.back().offset;
  if (!rules_.writing && !goes_direct()) return used_;
  return round_up(used_, file_->block) + offset % file_->block;
}

std::size_t file_chunk::room_at(address start) const noexcept {
  const std::size_t offset = file_address_range::offset_of(start);
  // A new segment of a cached read may be moved on by up to a cache line; see add().
  const bool exact = rules_.writing || goes_direct() || joins_last(offset);
  const std::size_t position = position_for(offset) + (exact ? 0 : cache_line);
  return parts_ == most_parts_per_chunk ? 0 : rules_.capacity - std::min(position, rules_.capacity);
}

void file_chunk::add_segment(std::size_t offset, address memory, std::size_t size, bool in_slot) {
  const bool direct = goes_direct();
  segments_.push_back({{offset, memory, size, direct, direct && in_slot}, file_, cached_, in_slot});
}

bool file_chunk::try_add_in_place(const file_part& part) {
  const std::size_t offset = file_address_range::offset_of(part.box.dst);
  const memory_kind kind = part.memory_at.kind;
  const bool allowed = (kind == memory_kind::pageable && rules_.pageable_in_place) ||
                       (kind == memory_kind::pinned && rules_.pinned_in_place);
  const bool aligned =
      (part.box.src - offset) % file_->block == 0 && part.reach >= 2 * file_->block;
  if (!allowed || !is_flat(part.box) || part.reach < std::min(tuning.in_place_min, rules_.total) ||
      (goes_direct() && !aligned)) {
    return false;
  }
  used_ = std::max(used_, position_for(offset) + part.reach);
  add_segment(offset, part.box.src, part.reach, false);
  ++parts_;
  payload_ += part.box.count() * part.box.dst_item();
  if (router_) router_->stop_merging();
  return true;
}

void file_chunk::add(const file_part& part, address slot, memory_location slot_at) {
  const std::size_t offset = file_address_range::offset_of(part.box.dst);
  const bool flat = is_flat(part.box);
  std::size_t position = position_for(offset);
  if (joins_last(offset)) {
    segment& last = segments_.back();
    last.size = std::max(last.size, offset + part.reach - last.offset);
  } else {
    // The GPU is quickest where both sides are aligned alike.
    if (!rules_.writing && !goes_direct())
      position += ((flat ? part.box.src : 0) - position) % cache_line;
    add_segment(offset, slot + position, part.reach, true);
    last_position_ = position;
  }
  used_ = std::max(used_, round_up(position + part.reach, goes_direct() ? file_->block : 1));
  ++parts_;
  payload_ += part.box.count() * part.box.dst_item();

  if (!router_) {
    plan& fresh = plan_.emplace(rules_.ordinal);
    fresh.of_file_chunk = true;
    router_.emplace(fresh, 0);
  }
  slot_at.follows = true;
  memory_location memory_at = part.memory_at;
  memory_at.follows = part.follows;
  const memory_location dst_at = rules_.writing ? slot_at : memory_at;
  const memory_location src_at = rules_.writing ? memory_at : slot_at;
  if (flat) {
    const address staged = slot + position;
    return router_->add(rules_.writing ? staged : part.box.src, dst_at,
                        rules_.writing ? part.box.src : staged, src_at, part.reach);
  }
  paired_layout move = part.box;
  move.dst = slot + position;
  strided_piece bytes = strided_piece::of(rules_.writing ? move : move.mirrored());
  router_->add(std::move(bytes.dst), dst_at, std::move(bytes.src), src_at, bytes.end, bytes.cast);
}

std::size_t file_chunk::longest_call(std::size_t size, bool on_disk) const noexcept {
  // Writes to the page cache take turns on the file's lock, so cutting them would gain nothing.
  if (rules_.writing) return on_disk ? tuning.direct_write_max : size;
  if (on_disk) return tuning.cold_segment;
  return std::max(std::min(rules_.capacity / rules_.threads, tuning.cached_segment_max),
                  tuning.cached_segment);
}

void file_chunk::seal() {
  std::vector<segment> cut;
  cut.reserve(segments_.size());
  for (segment rest : segments_) {
    if (rules_.writing && rest.file->policy != caching::direct)
      rest.direct = rest.direct && rest.size >= tuning.direct_write_min;
    const bool on_disk = rest.direct || (!rules_.writing && !rest.cached);
    bytes_ += rest.size;
    const std::size_t step = round_up(longest_call(rest.size, on_disk), rest.file->block);
    while (rest.size != 0) {
      const std::size_t size =
          rest.size <= step ? rest.size : step - rest.offset % rest.file->block;
      cut.push_back(rest);
      cut.back().size = size;
      rest.offset += size;
      rest.memory += size;
      rest.size -= size;
      on_disk_ += on_disk ? 1 : 0;
    }
  }
  segments_ = std::move(cut);
}

void file_chunk::clear() noexcept {
  file_ = nullptr;
  segments_.clear();
  used_ = parts_ = payload_ = on_disk_ = bytes_ = direct_bytes_ = 0;
  router_.reset();
  plan_.reset();
}

void file_chunk::run(std::size_t portion, std::size_t portions) {
  const std::size_t count = segments_.size();
  for (std::size_t i = divide_up(count * portion, portions);
       i < divide_up(count * (portion + 1), portions); ++i) {
    const segment& each = segments_[i];
    if (rules_.writing ? each.file->write(each) : each.file->read(each)) direct_bytes_ += each.size;
  }
}

}  // namespace devbuf
