#include "core/plan/observer.hpp"

#include <cstdio>
#include <mutex>

#include "core/base/error.hpp"
#include "core/base/process.hpp"
#include "core/base/tuning.hpp"

namespace devbuf {
namespace {

constinit bool printing = false;
constinit observation::range_hooks range{};
constinit spin_lock recorders_lock;
constinit intrusive_list<recorder> recorders;

constexpr std::uint8_t bit(auto member) noexcept {
  return static_cast<std::uint8_t>(1U << static_cast<unsigned>(member));
}

// A path that has not asked the driver has found that it can treat the memory as pageable.
constexpr std::uint8_t kind_bit(memory_kind kind) noexcept {
  return bit(kind == memory_kind::unknown_host ? memory_kind::pageable : kind);
}

constexpr std::uint8_t gpu_kinds = bit(memory_kind::device) | bit(memory_kind::managed);

std::string names_in(unsigned set, std::size_t count, auto name_of) {
  std::string text;
  for (std::size_t i = 0; i < count; ++i) {
    if ((set >> i & 1) != 0) text += concat(text.empty() ? "" : ", ", name_of(i));
  }
  return text;
}

// Gaps between short runs waste the cache lines or the bus. A dense permutation does not.
bool has_short_runs(const request& work, const region& part) noexcept {
  if (part.layout_number == 0 || work.shape == request::form::blocks) return false;
  const strided_layout& layout = work.layouts[part.layout_number - 1];
  return layout.run < tuning.pitched_row_min && layout.size() < part.span.size();
}

}  // namespace

void call_record::add(const request& work) noexcept {
  if (!work.counted) return;
  const bool checksums = work.shape == request::form::checksums;
  unsigned kinds[2] = {};
  for (const region_list* side : {&work.dsts, &work.srcs}) {
    for (const region& part : *side) {
      if (part.span.size() == 0) continue;
      kinds[side == &work.srcs ? 1 : 0] |= kind_bit(part.at.kind);
      if (part.at.kind <= memory_kind::pinned && has_short_runs(work, part))
        reasons |= bit(reason::strided);
    }
  }
  dst_kinds |= kinds[0];
  src_kinds |= kinds[1];
  if (!checksums && work.touches_pageable() && ((kinds[0] | kinds[1]) & gpu_kinds) != 0)
    reasons |= bit(reason::pageable);

  const bool blocks = work.shape == request::form::blocks;
  pieces += blocks ? work.dsts.size() * work.dst_index.size()
                   : std::max(work.dsts.size(), work.srcs.size());
  for (const region& part :
       checksums || work.shape == request::form::scatter ? work.srcs : work.dsts) {
    if (part.span.size() == 0) continue;
    const std::size_t size = work.size_of(part);
    nbytes += !blocks ? size
                      : size / work.layouts[part.layout_number - 1].axes.back().count *
                            work.dst_index.size();
  }
}

void call_record::add(const call_record& other) noexcept {
  nbytes += other.nbytes;
  pieces += other.pieces;
  reasons |= other.reasons;
  dst_kinds |= other.dst_kinds;
  src_kinds |= other.src_kinds;
}

void call_record::add(memory_kind dst, std::optional<memory_kind> src, std::size_t size) noexcept {
  dst_kinds |= kind_bit(dst);
  if (src) src_kinds |= kind_bit(*src);
  if (src && on_gpu(dst) && !gpu_can_reach(*src)) reasons |= bit(reason::pageable);
  ++pieces;
  nbytes += size;
}

std::string call_record::route_text() const {
  return names_in(routes, route_names.size(), [](std::size_t i) { return route_names[i]; });
}

// Memory that is partly pinned is treated as pageable, and that is the more useful thing to say.
std::string call_record::reason_text() const {
  const unsigned implied = (reasons & bit(reason::partly_pinned)) != 0 ? bit(reason::pageable) : 0;
  return names_in(reasons & ~implied, reason_names.size(),
                  [](std::size_t i) { return reason_names[i]; });
}

std::string call_record::kind_text(std::uint8_t kinds) {
  return names_in(kinds, 1 + static_cast<std::size_t>(memory_kind::file),
                  [](std::size_t i) { return kind_name(static_cast<memory_kind>(i)); });
}

void observation::configure(bool tracing, range_hooks ranges) noexcept {
  if (tracing || ranges.push) ++watchers_;
  printing = tracing;
  range = ranges;
}

observation*& observation::innermost() noexcept {
  static constinit thread_local observation* call = nullptr;
  return call;
}

observation::observation(const char* operation) noexcept
    : outer_(std::exchange(innermost(), this)), record_{operation} {
  if (range.push) range.push(operation);
}

observation::~observation() {
  innermost() = outer_;
  if (range.pop) range.pop();
  if (!ordinal_) return;
  record_.seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  recorder::add_to_all(record_);
  try {
    if (printing) print();
  } catch (...) {
    report_unraisable("tracing");
  }
}

void observation::count(route taken, std::size_t bytes) noexcept {
  const auto number = static_cast<unsigned>(taken);
  total& sum = totals_[number];
  sum = (record_.routes >> number & 1) != 0 ? total{sum.times + 1, sum.bytes + bytes}
                                            : total{1, bytes};
  record_.routes |= static_cast<std::uint16_t>(1U << number);
}

void observation::note_single(int ordinal, route taken, const view& dst, const view* src) noexcept {
  runs_on(ordinal).add(dst.kind, src ? std::optional(src->kind) : std::nullopt, dst.nbytes);
  count(taken, dst.nbytes);
}

void observation::print() const {
  const std::string routes = names_in(record_.routes, route_names.size(), [&](std::size_t i) {
    return concat(route_names[i], " x", totals_[i].times, " (", totals_[i].bytes, " B)");
  });
  std::fprintf(stderr, "devbuf: %s on %s: %s\n", record_.operation,
               device_label(ordinal_.value_or(cpu_ordinal)).c_str(),
               routes.empty() ? "nothing to move" : routes.c_str());
}

// The room is reserved now, so that adding a record cannot fail. Its pages come as they are used.
void recorder::start() {
  const std::scoped_lock guard(recorders_lock);
  if (started_) fail(failure::runtime, "the profile is running already");
  records_.reserve(most_records);
  started_ = true;
  recorders.push_front(*this);
  ++observation::watchers_;
}

void recorder::stop() noexcept {
  const std::scoped_lock guard(recorders_lock);
  if (!std::exchange(started_, false)) return;
  recorders.remove_if([&](const recorder& each) { return &each == this; });
  --observation::watchers_;
}

std::vector<call_record> recorder::records() const {
  const std::scoped_lock guard(recorders_lock);
  return records_;
}

void recorder::add_to_all(const call_record& record) noexcept {
  const std::scoped_lock guard(recorders_lock);
  for (recorder& each : recorders) {
    if (each.records_.size() < most_records) {
      each.records_.push_back(record);
    } else {
      ++each.dropped_;
    }
  }
}

}  // namespace devbuf
