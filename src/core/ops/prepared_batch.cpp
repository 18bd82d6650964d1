#include "core/ops/prepared_batch.hpp"

#include <map>
#include <tuple>

#include "core/base/tuning.hpp"
#include "core/memory/suspendable.hpp"
#include "core/ops/locate.hpp"
#include "core/ops/operations.hpp"
#include "core/plan/checks.hpp"
#include "core/plan/planner.hpp"
#include "core/stream/pending_search.hpp"
#include "core/stream/tracked_queue.hpp"

namespace devbuf {
namespace {

// Runs on two streams could not share a temporary, so a plan that wants one is not kept.
class no_temporaries final : public temporary_source {
 public:
  region take(std::size_t size, int ordinal) override {
    wanted = true;
    return {{0, size}, {}, 0, {static_cast<std::int16_t>(ordinal), memory_kind::device}};
  }

  bool wanted = false;
};

// Describes the block that a short fill of that region is copied from, apart from its address.
view block_for(const region& dst) {
  view block{.kind = dst.at.kind, .ordinal = dst.at.ordinal};
  block.set_bytes(dst.span.low, dst.span.size());
  locate(block);
  if (on_gpu(block.kind)) {
    block.kind = memory_kind::device;
  } else if (block.kind != memory_kind::pinned || !back_ends.gpus_if_started()) {
    block.kind = memory_kind::pageable;
    block.ordinal = cpu_ordinal;
  }
  return block;
}

void add_producers(request& work, std::span<const batch_producer> producers) {
  for (const batch_producer& each : producers) {
    for (const role side : {role::destination, role::source}) {
      const region_list& regions = work.regions(side);
      const auto* const found = std::ranges::find_if(regions, [&](const region& part) {
        return part.at.ordinal == each.ordinal && part.span.size() != 0;
      });
      if (found == regions.end()) continue;
      work.producers.push_back(
          {each.handle, side, static_cast<std::uint32_t>(found - regions.begin())});
      break;
    }
  }
}

}  // namespace

prepared_batch::prepared_batch(request copies) : size_(copies.dsts.size()) {
  for (const region& dst : copies.dsts) add_to_total(nbytes_, copies.size_of(dst), "dsts", 0);
  copies.name = name;
  requests_.push_back(std::move(copies));
}

void prepared_batch::add_fill(const view& dst, memory_owner* owner, const pattern& value) {
  add_to_total(nbytes_, dst.nbytes, "fills", size_ - requests_[0].dsts.size());
  check_piece_count(++size_);
  if (dst.nbytes == 0) return;
  request work(name, request::form::fill);
  work.add(role::destination, dst, owner);
  if (dst.c_contiguous && dst.nbytes <= tuning.fill_as_copy_max) {
    return short_fills_.push_back(
        {std::move(work.dsts[0]), {reinterpret_cast<const char*>(value.data()), value.width()}});
  }
  work.value = value;
  requests_.push_back(std::move(work));
}

// A short fill becomes a copy from a block that holds its pattern, and so joins the copies' launch.
void prepared_batch::turn_fills_into_copies(cancel_token& stop) {
  struct block {
    view bytes;
    intrusive_ptr<memory_owner> owner;
  };
  std::map<std::tuple<memory_kind, int, std::string_view>, block> blocks;
  // The longest fills come first, so that each block is made long enough for the rest.
  std::ranges::stable_sort(short_fills_, std::greater(),
                           [](const auto& it) { return it.dst.span.size(); });
  request& copies = requests_[0];
  for (short_fill& each : short_fills_) {
    const view wanted = block_for(each.dst);
    block& found = blocks[{wanted.kind, wanted.ordinal, each.value}];
    if (!found.owner) {
      auto [start, owner] = device_at(wanted.ordinal).allocate(wanted.kind, wanted.nbytes, stop);
      found = {wanted, std::move(owner)};
      found.bytes.data = start;
      pattern value;
      read_pattern(each.value.data(), each.value.size(), value);
      // The fill runs on a side stream, so that it waits for nobody's work.
      request fill("Batch", request::form::fill);
      fill.add(role::destination, found.bytes, found.owner.get());
      fill.value = value;
      const auto borrowed = side_stream::borrow(device_at(wanted.ordinal));
      borrowed->queue().run(fill, stop);
      borrowed->queue().drain(stop);
    }
    if (!copies.casts.empty()) copies.casts.emplace_back();
    copies.srcs.push_back({{found.bytes.data, found.bytes.data + wanted.nbytes},
                           found.owner,
                           0,
                           {wanted.ordinal, wanted.kind}});
    copies.dsts.push_back(std::move(each.dst));
  }
  blocks.clear();
  short_fills_ = {};
}

void prepared_batch::prepare(cancel_token& stop) {
  turn_fills_into_copies(stop);
  for (request& each : requests_) {
    each.producers.clear();  // each run asks for the producers anew
    each.for_each_region([&](const region& part) {
      if (check_unmoved(part.owner.get())) resizable_.push_back(part.owner.get());
      if (part.span.size() != 0) bytes_.push_back(part.span);
    });
  }
  std::ranges::sort(bytes_, {}, &extent::low);
  // Only pieces that share bytes are joined. Neighbours may lie in two allocations.
  std::size_t kept = 0;
  for (const extent next : bytes_) {
    if (kept == 0 || next.low >= bytes_[kept - 1].high) bytes_[kept++] = next;
    bytes_[kept - 1].high = std::max(bytes_[kept - 1].high, next.high);
  }
  bytes_.resize(kept);
  prepare_plan(stop);
}

void prepared_batch::prepare_plan(cancel_token& stop) {
  auto made = intrusive_ptr<prepared_plan>::make();
  made->requests = requests_;
  bool reachable = true;
  for (request& each : made->requests) {
    const int ordinal = locate(each, {});
    if (ordinal_ == cpu_ordinal) ordinal_ = ordinal;
    reachable = reachable && !each.touches_pageable() && !each.touches_file();
  }
  if (!reachable || ordinal_ == cpu_ordinal) return;

  no_temporaries temporaries;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    request& work = made->requests[i];
    plan& pieces = made->plans.emplace_back(ordinal_);
    make_plan(work, pieces, temporaries);
    if (temporaries.wanted || !pieces.elsewhere.empty() || !pieces.crossings.empty()) return;
    made->summary.add(work);
    for (const role side : {role::destination, role::source}) {
      const region* unlocated = requests_[i].regions(side).begin();
      for (region& part : work.regions(side)) {
        const bool known = gpu_can_reach((unlocated++)->at.kind);
        if (part.span.size() == 0) continue;
        if (!known) borrowed_.emplace_back(part.span, part.at.kind);
        one_home_ = one_home_ && part.at.ordinal == ordinal_;
        made->sides[static_cast<std::size_t>(side)].push_back(std::move(part));
      }
    }
  }
  std::ranges::sort(borrowed_, {}, [](const auto& it) { return it.first.low; });
  stream& legacy = device_at(ordinal_).default_stream();
  made->recording = legacy.backend().executor.record(legacy, made->plans[0], stop);
  if (made->plans[0].empty()) made->plans.pop_front();
  plan_ = std::move(made);
}

// Another library may have unpinned what it had pinned.
bool prepared_batch::plan_still_holds() const {
  gpu_platform* const gpus = back_ends.gpus_if_started();  // null after a fork
  if (!plan_ || !gpus) return false;
  extent checked;
  for (const auto& [bytes, kind] : borrowed_) {
    if (checked.contains(bytes)) continue;
    const pointer_info found = gpus->locate(bytes);
    if (found.at.kind != kind || found.gpu_readonly) return false;
    checked = found.range;
  }
  return true;
}

bool prepared_batch::try_plan(const stream_choice& choice,
                              std::span<const batch_producer> producers, cancel_token& stop) const {
  if (!plan_still_holds() || (!choice.given() && !one_home_)) return false;
  small_vector<stream_handle, 2> handles;
  for (const batch_producer& each : producers) {
    if (each.ordinal != ordinal_) return false;
    handles.push_back(each.handle);
  }
  const intrusive_ptr<stream> on = choice.resolve(ordinal_);
  if (on->home.ordinal != ordinal_) return false;
  if (!choice.given() && busy_streams::any()) {
    std::vector<extent> bytes = bytes_;
    wait_for_work_touching(bytes, stop);
  }
  return on->try_prepared(*plan_, handles, !choice.given(), stop);
}

void prepared_batch::run_requests(const stream_choice& choice,
                                  std::span<const batch_producer> producers,
                                  cancel_token& stop) const {
  // A default handle that names no device must mean one stream for all the requests.
  stream_choice on = choice;
  if (on.handle && !on.known && on.ordinal == cpu_ordinal) on.ordinal = ordinal_;
  if (requests_.size() > 1 && on.given()) check_can_run(on);
  for (const request& each : requests_) {
    if (each.dsts.empty()) continue;
    request work = each;
    add_producers(work, producers);
    perform(work, on, stop);
  }
}

// A refusal must come before the first request has written anything.
void prepared_batch::check_can_run(const stream_choice& on) const {
  check_stream_reaches(on, ordinal_);
  const intrusive_ptr<stream> target = on.resolve();
  if (!target->captured_now()) return;
  for (request work : requests_) {
    locate(work, on);
    work.for_each_region([&](const region& part) {
      const bool ours = on_gpu(part.at.kind) ? part.at.ordinal == target->home.ordinal
                                             : part.at.kind == memory_kind::pinned;
      if (ours || part.span.size() == 0) return;
      refuse_capture("pageable memory, a file or another GPU's memory cannot be used",
                     "keep to pinned memory and that of the stream's GPU");
    });
  }
}

void prepared_batch::run(const stream_choice& choice, std::span<const batch_producer> producers,
                         cancel_token& stop) const {
  for (const memory_owner* each : resizable_) check_unmoved(each);
  const resident_scope resident(bytes_);
  if (!try_plan(choice, producers, stop)) run_requests(choice, producers, stop);
}

}  // namespace devbuf
