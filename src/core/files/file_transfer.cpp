#include "core/files/file_transfer.hpp"

#include <algorithm>
#include <bit>
#include <chrono>
#include <span>
#include <thread>
#include <tuple>

#include "core/backend/platform.hpp"
#include "core/base/tuning.hpp"
#include "core/base/workers.hpp"
#include "core/files/file_cutter.hpp"
#include "core/host_copy/host_executor.hpp"
#include "core/plan/checks.hpp"

namespace devbuf {
namespace {

bool transfer_files(file_context& with, plan& pieces);

chunk_rules rules_for(const file_context& with, std::span<const file_piece> pieces) {
  std::size_t total = 0;
  for (const file_piece& each : pieces) total += each.size;
  const std::size_t block = with.work.file_at(pieces[0].file_at()).block;
  const std::size_t wanted =
      std::clamp(std::bit_floor(total / tuning.chunks_wanted), tuning.chunk_min, tuning.chunk_max);
  // A job must be able to let go of pageable or resizable memory without waiting for the disk.
  return {.writing = pieces[0].writes(),
          .ordinal = on_gpu(pieces[0].memory_at().kind) ? with.backend.home.ordinal : cpu_ordinal,
          .capacity = std::max<std::size_t>(wanted / block, 4) * block,
          .total = total,
          .threads = workers::threads(),
          .small = pieces.size() == 1 &&
                   extent_of(pieces[0], pieces[0].file_side()).size() < tuning.threaded_min,
          .pageable_in_place = !with.in_job,
          .pinned_in_place = !with.in_job || !check_unmoved(with.work)};
}

// One transfer, in one direction, with either GPU or host memory. Its chunks take turns in a ring
// of slots. In a read, the file threads fill a slot and then the chunk's plan empties it; in a
// write, the reverse. The calling thread cuts the chunks and starts their plans.
//
// The ring lives on the calling thread's stack. The file threads read the sealed chunks, count down
// each slot's `portions_left`, and leave the first failure under `lock_`.
class file_ring final : private chunk_source, immovable {
 public:
  file_ring(file_context& with, std::span<const file_piece> pieces)
      : with_(with),
        pieces_(pieces),
        rules_(rules_for(with, pieces)),
        depth_(std::clamp<std::size_t>(tuning.ring_bytes / rules_.capacity, 1, most_slots)),
        // A second writer has its bytes ready when the first gives up the file's lock.
        cache_threads_(rules_.writing ? files_at_once(pieces) + 1
                                      : workers::helpers_for(rules_.total)),
        outermost_(with.rings++ == 0),
        cancellable_(with.in_job && with.work.touches_pageable()),
        only_feeds_gpu_(rules_.ordinal != cpu_ordinal && rules_.total > tuning.ring_bytes &&
                        cache_threads_ >= tuning.readers_for_bus) {}

  ~file_ring() { --with_.rings; }

  void run() {
    const auto run_portion = [this](std::size_t grain) { this->run_portion(grain); };
    task_group group(run_portion, 0, thread_pool::files);
    group_ = &group;
    try {
      if (rules_.ordinal != cpu_ordinal)
        with_.backend.executor.expect_staging(std::min(rules_.total, depth_ * rules_.capacity));
      cut_pieces(pieces_, with_.work, rules_.capacity, *this);
      all_cut_ = true;
      submit();
      // The last plans of a read stay queued.
      wait_for([&] { return (rules_.writing ? finished_ : halfway_) == submitted_; });
    } catch (...) {
      failed_ = true;
      with_.how.stop.before_draining();
      throw;
    }
  }

 private:
  static constexpr std::size_t most_slots = 16;
  static constexpr std::size_t portions = 16;  // of a chunk's segments; each is a task_group grain

  struct slot {
    explicit slot(const chunk_rules& rules) noexcept : chunk(rules) {}

    file_chunk chunk;
    allocation heap;
    address leased = 0;  // pinned staging, which is used instead once there is any
    intrusive_ptr<event> moved;
    std::atomic<std::size_t> portions_left{0};
  };

  slot& slot_of(std::size_t chunk) const noexcept { return *slots_[chunk % depth_]; }

  file_chunk& current() override {
    if (!filling_) {
      wait_for([&] { return submitted_ - finished_ < depth_; });
      std::unique_ptr<slot>& next = slots_[submitted_ % depth_];
      if (!next) next = std::make_unique<slot>(rules_);
      next->chunk.clear();
      filling_ = next.get();
    }
    return filling_->chunk;
  }

  void add(const file_part& part) override {
    slot& into = *filling_;
    if (into.chunk.try_add_in_place(part)) return;
    if (!into.chunk.slot_plan()) find_memory(into);
    const memory_location pinned{static_cast<std::int16_t>(rules_.ordinal), memory_kind::pinned};
    if (into.leased != 0) return into.chunk.add(part, into.leased, pinned);
    into.chunk.add(part, into.heap.start, {});
  }

  // Gives a slot its memory without waiting for staging, which a slow disk may be holding. A slot
  // on the heap is only slower, since its copies are staged in turn.
  void find_memory(slot& into) {
    if (into.leased == 0 && rules_.ordinal != cpu_ordinal) {
      with_.leases.reserve(with_.leases.size() + 1);
      allocation lease = with_.backend.executor.try_lease_staging(with_.on, rules_.capacity);
      into.leased = lease.start;
      if (lease.owner) with_.leases.push_back(std::move(lease.owner));
    }
    if (into.leased != 0) {
      into.heap = {};
    } else if (!into.heap.owner) {
      into.heap = back_ends.cpu().allocate(memory_kind::pageable, rules_.capacity, with_.how.stop);
    }
  }

  void submit() override {
    slot* const full = std::exchange(filling_, nullptr);
    if (!full || full->chunk.empty()) return;
    with_.how.stop.poll();
    full->chunk.seal();
    ++submitted_;
    if (rules_.writing) {
      start_plan(*full);
    } else {
      start_segments(*full);
    }
    while (start_second_half()) {
    }
  }

  void start_plan(slot& of) {
    of.moved = {};
    plan* const copies = of.chunk.slot_plan();
    if (!copies) return;
    with_.how.stop.before_chunk();
    if (rules_.ordinal == cpu_ordinal) {
      execute_on_host(*copies, with_.how);
      transfer_files(with_, *copies);  // the reading half of a copy between files
    } else if (with_.backend.executor.execute(with_.on, *copies, with_.how)) {
      of.moved = with_.backend.record_event(false);
      // A callback may free a tensor at any moment, and its allocator knows only `follower`.
      if (with_.follower) with_.follower->wait_event(*of.moved);
    }
  }

  void start_segments(slot& of) {
    const file_chunk& chunk = of.chunk;
    on_disk_ += chunk.segments_on_disk();
    if (rules_.writing || chunk.segments_on_disk() != 0) slow_until_ = started_ + 1;
    const bool lone = all_cut_ && submitted_ == 1 && chunk.segment_count() == 1;
    const std::size_t helpers = std::max(cache_threads_, std::min(on_disk_, tuning.disk_threads));
    group_->ask_for(std::max<std::size_t>(lone ? 0 : helpers, cancellable_ ? 1 : 0));
    of.portions_left = portions;
    group_->release(++started_ * portions);
  }

  void run_portion(std::size_t grain) noexcept {
    slot& of = slot_of(grain / portions);
    try {
      if (!failed_) of.chunk.run(grain % portions, portions);
    } catch (...) {
      const std::scoped_lock guard(lock_);
      if (!problem_) problem_ = std::current_exception();
      failed_ = true;
    }
    of.portions_left.fetch_sub(1, std::memory_order_release);
  }

  bool segments_done(const slot& of) {
    const bool done = of.portions_left == 0;
    if (!failed_) return done;
    const std::scoped_lock guard(lock_);
    std::rethrow_exception(problem_);
  }

  static bool plan_done(const slot& of) { return !of.moved || of.moved->done(); }

  bool start_second_half() {
    if (halfway_ == submitted_) return false;
    slot& next = slot_of(halfway_);
    if (!(rules_.writing ? plan_done(next) : segments_done(next))) return false;
    ++halfway_;
    if (rules_.writing) {
      start_segments(next);
    } else {
      start_plan(next);
      report(next);
    }
    return true;
  }

  bool finish_next() {
    if (finished_ == halfway_) return false;
    const slot& next = slot_of(finished_);
    if (!(rules_.writing ? segments_done(next) : plan_done(next))) return false;
    ++finished_;
    if (rules_.writing) report(next);
    return true;
  }

  void report(const slot& done) {
    if (done.chunk.bytes(false) != 0) with_.how.count(route::file, done.chunk.bytes(false));
    if (done.chunk.bytes(true) != 0) with_.how.count(route::direct_io, done.chunk.bytes(true));
    // This can run the user's progress callback, which may throw, call devbuf or free a tensor.
    if (outermost_) with_.how.stop.report_progress(done.chunk.payload());
  }

  // The calling thread helps to read while that is quick. In a slow system call it could neither
  // feed the GPU nor hear Ctrl-C, and spinning would waste a core for as long as the disk takes.
  template <class Condition>
  void wait_for(Condition met) {
    for (backoff waiting(with_.how.stop); !met();) {
      const bool slow = slow_until_ > (rules_.writing ? finished_ : halfway_);
      const bool helps = (!slow && !cancellable_ && !only_feeds_gpu_) || group_->short_handed();
      if (start_second_half() || finish_next() || (helps && group_->help())) {
        waiting.reset();
      } else if (slow) {
        with_.how.stop.poll();
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      } else {
        waiting.pause();
      }
    }
  }

  file_context& with_;
  const std::span<const file_piece> pieces_;
  const chunk_rules rules_;
  const std::size_t depth_;
  const std::size_t cache_threads_;  // how many helpers can work on the page cache
  const bool outermost_;             // false for the reading half of a copy between files
  const bool cancellable_;  // an event loop may be waiting for this thread to notice a cancellation
  const bool only_feeds_gpu_;  // the file threads fill the bus without the caller
  std::array<std::unique_ptr<slot>, most_slots> slots_;
  slot* filling_ = nullptr;
  task_group* group_ = nullptr;
  bool all_cut_ = false;

  // A chunk's two *halves* are its segments and its plan. These count the chunks that have begun
  // their first half, begun their second, and finished.
  std::size_t submitted_ = 0;
  std::size_t halfway_ = 0;
  std::size_t finished_ = 0;
  std::size_t started_ = 0;     // how many chunks have been given to the file threads
  std::size_t slow_until_ = 0;  // the chunks from this one on only read the page cache
  std::size_t on_disk_ = 0;     // segments so far that go to the disk

  spin_lock lock_;
  std::exception_ptr problem_;
  std::atomic<bool> failed_{false};
};

// Pieces share a ring if they agree in direction, and in whether their memory is on a GPU.
auto sort_of(const file_piece& part) noexcept {
  return std::pair(part.writes(), on_gpu(part.memory_at().kind));
}

void check_file_sizes(const request& work, const plan& pieces) {
  small_vector<std::size_t, 8> ends;
  ends.resize(work.files.size());
  const auto note = [&](const file_piece& each, role side, memory_location at) {
    if (at.kind != memory_kind::file) return;
    std::size_t& furthest = ends[at.file_index()];
    furthest = std::max(furthest, file_address_range::offset_of(extent_of(each, side).high));
  };
  for (const plan* part = &pieces; part; part = part->first.get()) {
    for (const file_piece& each : part->files) {
      note(each, role::destination, each.dst_at);
      note(each, role::source, each.src_at);
    }
  }
  for (std::size_t i = 0; i < ends.size(); ++i) work.files[i]->check_reaches(ends[i]);
}

bool transfer_files(file_context& with, plan& pieces) {
  std::ranges::sort(pieces.files, {}, [](const file_piece& part) {
    return std::tuple(sort_of(part), part.file_address());
  });
  bool queued = false;
  for (std::span<const file_piece> rest = pieces.files; !rest.empty();) {
    const auto sort = sort_of(rest[0]);
    const auto [writes, with_gpu] = sort;
    const std::span alike(rest.begin(), std::ranges::upper_bound(rest, sort, {}, sort_of));
    // The CPU is about to use memory that the stream's earlier work may concern.
    if (!with_gpu) with.backend.record_event(false)->synchronize(with.how.stop);
    file_ring(with, alike).run();
    queued = queued || (with_gpu && !writes);
    rest = rest.subspan(alike.size());
  }
  return queued;
}

}  // namespace

bool execute_with_files(file_context& with, plan& pieces) {
  check_file_sizes(with.work, pieces);
  if (pieces.first) transfer_files(with, *pieces.first);
  const bool queued = with.backend.executor.execute(with.on, pieces, with.how);
  return transfer_files(with, pieces) || queued;
}

bool suits_side_stream(const device_queue& wanted, const plan& pieces) noexcept {
  if (wanted.home.ordinal == cpu_ordinal || !is_default(wanted.handle())) return false;
  std::size_t bytes = 0;
  for (const file_piece& each : pieces.files) bytes += on_gpu(each.dst_at.kind) ? each.size : 0;
  return bytes > tuning.ring_bytes;
}

bool execute_with_files_aside(file_context& with, plan& pieces, device_queue& wanted) {
  with.follower = &wanted;
  with.backend.wait_event(*wanted.record_event(false));
  std::exception_ptr problem;
  try {
    execute_with_files(with, pieces);
  } catch (...) {
    problem = std::current_exception();
  }
  try {
    wanted.wait_event(*with.backend.record_event(false));
  } catch (...) {
    // `wanted` will hold the operands but is not ordered after the work, so wait for that here.
    with.backend.synchronize();
    throw;
  }
  if (problem) std::rethrow_exception(problem);
  return true;
}

}  // namespace devbuf
