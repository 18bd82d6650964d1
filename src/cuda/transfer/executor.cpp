#include "cuda/transfer/executor.hpp"

#include <map>

#include "core/base/tuning.hpp"
#include "core/host_copy/host_executor.hpp"
#include "core/stream/tracked_queue.hpp"
#include "cuda/transfer/checksums.hpp"
#include "cuda/transfer/conversions.hpp"
#include "cuda/transfer/copies.hpp"
#include "cuda/transfer/fills.hpp"
#include "cuda/transfer/launches.hpp"
#include "cuda/transfer/staging.hpp"
#include "cuda/transfer/two_hops.hpp"

namespace devbuf::cuda {
namespace {

// Queues the parts of a plan that involve other GPUs than the stream's own. It lives on the stack
// of the thread that executes the plan.
class other_gpus {
 public:
  explicit other_gpus(const target& home) noexcept : home_(home) {}

  // Calls `queue(target)` with a stream of that GPU. Events before and after it make the work
  // behave as if it were on the home stream.
  template <class Queue>
  void visit(int ordinal, Queue queue) {
    if (ordinal == home_.gpu.ctx.ordinal) return queue(home_);
    intrusive_ptr<side_stream>& borrowed = borrowed_[ordinal];
    if (!borrowed) borrowed = side_stream::borrow(device_at(ordinal));
    device_queue& away = borrowed->queue().backend();
    try {
      away.wait_event(*home_.record_event());
      queue(target(borrowed->queue(), resources_of(ordinal), home_.how));
      home_.queue.backend().wait_event(*away.record_event(false));
    } catch (...) {
      // The home stream holds the operands but is not behind this work, so wait for the work here.
      away.synchronize();
      throw;
    }
    home_.queue.hold(borrowed);
  }

  void cross(const crossing& part) {
    const strided_piece& bytes = part.bytes;
    if (std::min(bytes.dst.run, bytes.src.run) < std::min(bytes.end, tuning.peer_run_min)) {
      return bounce(part);
    }
    for_each_rows(bytes.dst, bytes.src, 0, bytes.end, [&](const rows& block) {
      for_each_row(block, [&](address dst, address src) {
        home_.how.stop.poll();
        driver.copy_peer(dst, resources_of(part.dst_ordinal).ctx.handle, src,
                         resources_of(part.src_ordinal).ctx.handle, block.width, home_.raw);
        home_.how.count(route::peer, block.width);
      });
    });
  }

 private:
  // Copies through a pinned chunk, which both GPUs can reach even if they cannot reach each other.
  void bounce(const crossing& part) {
    const std::size_t size = part.bytes.end;
    const std::size_t chunk = std::min(size, home_.gpu.staging.largest_lease());
    allocation between = arena_client(home_.gpu.staging, home_.queue).lease(chunk, home_.how.stop);
    const auto copy = [&](int ordinal, const strided_piece& step) {
      visit(ordinal, [&](const target& there) {
        if (step.dst.contiguous() && step.src.contiguous()) {
          queue_memcpy(there, step.dst.base + step.begin, step.src.base + step.begin,
                       step.end - step.begin);
        } else {
          queue_strided_copy(there, step, link::bus);
        }
      });
    };
    try {
      for (std::size_t begin = 0; begin < size; begin += chunk) {
        const strided_layout staged{between.start - begin, size, {}};
        const std::size_t end = std::min(begin + chunk, size);
        copy(part.src_ordinal, {staged, part.bytes.src, begin, end});
        copy(part.dst_ordinal, {part.bytes.dst, staged, begin, end});
      }
    } catch (...) {
      home_.queue.hold(std::move(between.owner));
      throw;
    }
    home_.queue.hold(std::move(between.owner));
  }

  const target& home_;
  std::map<int, intrusive_ptr<side_stream>> borrowed_;
};

// Carries out those of the plan's two-hop pieces that go this way, in one hop if need be. Returns
// whether there were any.
bool move_two_hop_pieces(const target& on, const plan& work, bool up, bool pageable) {
  small_vector<const two_hop_piece*, 8> chosen;
  for (const two_hop_piece& each : work.two_hops) {
    if (each.up == up && each.pageable == pageable) chosen.push_back(&each);
  }
  if (chosen.empty() || try_two_hops(on, chosen)) return !chosen.empty();
  piece_list pieces;
  for (const two_hop_piece* each : chosen) pieces.strided.push_back(each->bytes);
  if (pageable) {
    if (up) {
      stage_uploads(on, pieces);
    } else {
      stage_downloads(on, pieces);
    }
  } else {
    queue_reachable(on, pieces, up ? link::bus : link::bus_to_host);
  }
  return true;
}

// Without kernels it is the CPU that converts, which a graph cannot replay.
void check_needs_no_cpu(const target& on, const plan& work) {
  const auto converts = [](const strided_piece& part) { return static_cast<bool>(part.cast); };
  const bool over_bus = std::ranges::any_of(work.bus.strided, converts) ||
                        std::ranges::any_of(work.two_hops, converts, &two_hop_piece::bytes);
  if ((over_bus || std::ranges::any_of(work.local.strided, converts)) &&
      !on.wait_for_kernels(over_bus ? link::bus : link::local)) {
    refuse_capture("cast=True cannot be used without devbuf's kernels",
                   "see python -m devbuf for why they are off");
  }
}

bool needs_launches(const piece_list& pieces, link over) noexcept {
  const auto irregular = [&](const strided_piece& part) { return !suits_pitched(part, over); };
  return worth_a_kernel(pieces, over) || std::ranges::any_of(pieces.strided, irregular);
}

// Records the pieces, but leaves 2D copies in the list: the driver may refuse one as it is queued.
void record_pieces(const target& on, piece_list& pieces, link over) {
  piece_list rest;
  piece_list recorded{.flat = std::move(pieces.flat)};
  for (strided_piece& part : pieces.strided) {
    (suits_pitched(part, over) ? rest : recorded).strided.push_back(std::move(part));
  }
  if (!recorded.empty()) queue_reachable(on, recorded, over);
  pieces = std::move(rest);
}

// Downloads and host copies make this thread wait for the stream, so everything else is queued
// first.
bool execute_plan(const target& on, const plan& work) {
  if (on.how.captured) [[unlikely]]
    check_needs_no_cpu(on, work);
  bool queued = work.first && execute_plan(on, *work.first);
  const auto queue = [&](const piece_list& pieces, link over) {
    if (pieces.empty()) return;
    queue_reachable(on, pieces, over);
    queued = true;
  };
  if (work.fill.value && work.fill.kind != memory_kind::pageable) {
    queue_fill(on, work.fill);
    return true;
  }
  queue(work.local, link::local);
  if (work.of_file_chunk && try_engine_copies(on, work.bus)) {
    queued = true;
  } else {
    queue(work.bus, work.bus_link);
  }
  if (!work.two_hops.empty()) [[unlikely]] {
    queued |= move_two_hop_pieces(on, work, true, false);
    queued |= move_two_hop_pieces(on, work, false, false);
    queued |= move_two_hop_pieces(on, work, true, true);
  }
  if (suits_direct_upload(work.uploads) && !on.gpu.ctx.reads_pageable) {
    const piece& only = work.uploads.flat[0];
    queue_memcpy(on, only.dst, only.src, only.size);
    queued = true;
  } else if (!work.uploads.empty()) {
    stage_uploads(on, work.uploads);
    queued = true;
  }
  if (!work.elsewhere.empty() || !work.crossings.empty()) [[unlikely]] {
    other_gpus others(on);
    for (const crossing& part : work.crossings) others.cross(part);
    for (const plan& part : work.elsewhere) {
      others.visit(part.ordinal, [&](const target& there) { execute_plan(there, part); });
    }
    queued = true;
  }
  if (!work.two_hops.empty() && move_two_hop_pieces(on, work, false, true)) queued = false;
  if (!work.downloads.empty()) {
    stage_downloads(on, work.downloads);
    queued = false;
  }
  if (!work.checksums.empty()) checksum_on_gpu(on, work.checksums);
  if (has_host_work(work)) {
    if (work.downloads.empty()) on.record_event()->synchronize(on.how.stop);
    execute_on_host(work, on.how);
    queued = false;
  }
  return queued;
}

}  // namespace

bool gpu_executor::execute(tracked_queue& on, const plan& work, const execution& how) const {
  return execute_plan(target(on, gpu_, how), work);
}

intrusive_ptr<ref_counted> gpu_executor::record(tracked_queue& on, plan& work,
                                                cancel_token& stop) const {
  const execution how{stop};
  target into(on, gpu_, how);
  const bool launches = !work.two_hops.empty() || needs_launches(work.local, link::local) ||
                        needs_launches(work.bus, link::bus);
  if (launches && !into.wait_for_kernels(work.bus.empty() ? link::local : link::bus)) return {};
  auto made = intrusive_ptr<recording>::make();
  into.into = made.get();
  // A launch over the bus has few blocks, so it can take in only short local copies.
  if (!work.bus.flat.empty() && work.local.flat_bytes() <= tuning.joined_launch_max) {
    for (const piece& part : work.local.flat) work.bus.flat.push_back(part);
    work.local.flat.clear();
  }
  record_pieces(into, work.local, link::local);
  record_pieces(into, work.bus, work.bus_link);
  return made;
}

void gpu_executor::replay(const ref_counted& recorded, stream_handle on,
                          const execution& how) const {
  const context_scope scope(gpu_.ctx);
  static_cast<const recording&>(recorded).replay(raw_stream(on), how);
}

bool gpu_executor::runs_promptly(const tracked_queue& on, request& work) const {
  if (work.writes_pageable || on.backend().pending_callbacks() >= tuning.loop_backlog_max)
    return false;
  std::size_t bytes = 0;
  std::size_t staged = 0;
  bool plain = true;
  work.for_each_region([&](const region& part) {
    plain = plain && part.layout_number == 0 &&
            (!on_gpu(part.at.kind) || part.at.ordinal == gpu_.ctx.ordinal);
  });
  for (const region& part : work.srcs) {
    bytes += part.span.size();
    if (part.at.kind == memory_kind::pageable) staged += part.span.size() + kernels::word_size;
  }
  const bool has_kernels = gpu_.kernels.loaded() && gpu_.ctx.pins_keep_address;
  // A source that overlaps its destination needs a temporary, and allocating that can wait. Without
  // kernels, the driver's copy from the host to pinned memory blocks.
  for (const region& dst : work.dsts) {
    for (const region& src : work.srcs) {  // one of the lists has a single region
      const bool blocks =
          dst.at.kind == memory_kind::pinned && !on_gpu(src.at.kind) && !has_kernels;
      plain = plain && !blocks && !dst.span.overlaps(src.span);
    }
  }
  const std::size_t pieces = std::max(work.dsts.size(), work.srcs.size());
  const bool one_call =
      pieces == 1 && !work.dsts.empty() && work.dsts[0].at.kind != memory_kind::pinned;
  const std::size_t tables = one_call ? 0 : table_bytes_for(pieces, bytes);
  // Asking for kernels that are still PTX may load them, which waits for the GPU.
  const std::size_t most_calls =
      gpu_.kernels.loaded() || gpu_.kernels.off() ? tuning.loop_driver_calls_max : 1;
  return plain && staged <= tuning.loop_bytes_max && (has_kernels || pieces <= most_calls) &&
         (staged == 0 || gpu_.staging.has_room(staged, on)) &&
         (tables == 0 || gpu_.tables.has_room(tables, on));
}

}  // namespace devbuf::cuda
