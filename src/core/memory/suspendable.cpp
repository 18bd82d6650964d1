#include "core/memory/suspendable.hpp"

#include "core/backend/platform.hpp"
#include "core/stream/failed_work.hpp"
#include "core/stream/pending_search.hpp"
#include "core/stream/stream.hpp"

namespace devbuf {

// One thread's turn to change the state. It waits for any other thread's turn to end.
class suspendable::change : devbuf::immovable {
 public:
  change(suspendable& memory, cancel_token& stop) : memory_(memory) {
    if (memory.changer_ == std::this_thread::get_id() || resident_scope::on_this_thread(memory)) {
      fail(failure::runtime,
           "a signal handler or a callback has interrupted a call on this memory; ",
           "try again once that call has returned");
    }
    wait_until(stop, [&] {
      return (result = memory.state_.exchange(state::changing)) != state::changing;
    });
    memory.changer_ = std::this_thread::get_id();
    if (result == state::resident) ++away_;
  }
  ~change() {
    memory_.changer_ = std::thread::id();
    memory_.state_ = result;
    if (result == state::resident) --away_;
  }

  state result{};  // at first, the state before

 private:
  suspendable& memory_;
};

suspendable::suspendable(device& home, intrusive_ptr<mapping> mapped, std::size_t size) noexcept
    : home_(home), pages_(std::move(mapped)), size_(size) {
  failed_work::forget(pages_->bytes());
}

suspendable::~suspendable() {
  failed_work::forget(pages_->bytes());
  if (suspended()) --away_;
  const std::scoped_lock guard(registry_lock);
  all_.remove(pages_->bytes());
}

intrusive_ptr<suspendable> suspendable::create(device& home, std::size_t size, cancel_token& stop) {
  auto made = intrusive_ptr<suspendable>::make(
      home, home.reserve(std::max<std::size_t>(size, 1), mapped_for::this_process), size);
  made->commit(stop);
  const std::scoped_lock guard(registry_lock);
  all_.add(made->pages_->bytes(), *made);
  return made;
}

void suspendable::after_fork() noexcept {
  all_.for_each([](suspendable& each) {
    each.calls_ = 0;
    each.changer_ = std::thread::id();
    if (each.state_ == state::changing) each.state_ = state::suspended;
  });
}

bool suspendable::covers(extent bytes) noexcept {
  if (!any()) return false;
  const std::scoped_lock guard(registry_lock);
  return all_.find(bytes) != nullptr;
}

bool suspendable::find_suspended(extent bytes) noexcept {
  const std::scoped_lock guard(registry_lock);
  const suspendable* const found = all_.find(bytes);
  return found && found->suspended();
}

void suspendable::refuse_use() {
  fail(failure::value, "the memory is suspended; call resume() on its Buffer first");
}

memory_kind suspendable::kind() const noexcept {
  return home_.ordinal == cpu_ordinal ? memory_kind::pageable : memory_kind::device;
}

void suspendable::commit(cancel_token& stop) {
  make_room_for(home_, size_, kind(), stop, [&] { return pages_->try_commit(); });
  counted_.emplace(home_.meter(kind()), pages_->bytes().size());
}

// The request is made here, since an ordinary call would refuse the memory.
void suspendable::copy_saved(role host_side, const allocation& saved, cancel_token& stop) {
  const bool saving = host_side == role::destination;
  view on_host;
  on_host.set_allocated(saved.start, size_, memory_kind::pageable, cpu_ordinal);
  view own;
  own.set_allocated(bytes().low, size_, kind(), home_.ordinal);
  request work(saving ? "suspend" : "resume", request::form::pairs);
  const observed_call observed(work.name);
  work.add(host_side, on_host, saved.owner.get());
  work.add(saving ? role::source : role::destination, own, this);
  (saving ? work.writes_pageable : work.reads_pageable) = true;
  work.reaches_gpu_memory = true;
  home_.default_stream().complete(work, stop);
}

void suspendable::suspend(bool keep_bytes, cancel_token& stop) {
  change turn(*this, stop);
  const bool first = turn.result == state::resident;
  // A resume that failed half way leaves suspended memory with pages, which go back too.
  if (!first && (!counted_ || home_.ordinal == cpu_ordinal)) return;
  wait_until(stop, [&] { return calls_ == 0; });
  extent all = pages_->bytes();
  wait_for_work_touching({&all, 1}, stop);
  home_.synchronize(stop);
  // On the cpu, keeping the bytes means keeping the pages.
  if (!keep_bytes || home_.ordinal != cpu_ordinal) {
    allocation saved;
    if (keep_bytes && first && size_ != 0) {
      saved = back_ends.cpu().allocate(memory_kind::pageable, size_, stop);
      copy_saved(role::destination, saved, stop);
    }
    // If the driver fails now the pages may be gone, so the bytes are kept for resume() first.
    if (first) saved_ = std::move(saved);
    turn.result = state::suspended;
    pages_->decommit();
    counted_.reset();
  }
  turn.result = state::suspended;
}

void suspendable::resume(cancel_token& stop) {
  if (!suspended()) return;  // taking a turn would refuse other threads' calls for a moment
  change turn(*this, stop);
  if (turn.result == state::resident) return;
  commit(stop);
  if (saved_.owner) copy_saved(role::source, saved_, stop);
  saved_ = {};
  turn.result = state::resident;
}

bool resident_scope::on_this_thread(const suspendable& memory) noexcept {
  for (const uses* call = innermost_; call; call = call->outer) {
    for (const auto& each : call->memories) {
      if (each.get() == &memory) return true;
    }
  }
  return false;
}

void resident_scope::leave::operator()(suspendable* memory) const noexcept {
  --memory->calls_;
  memory->release();
}

[[gnu::noinline]] void resident_scope::enter(request& work) {
  const std::scoped_lock guard(registry_lock);
  work.for_each_region([&](const region& part) { enter_under_lock(part.span); });
}

[[gnu::noinline]] void resident_scope::enter(const view& first, const view& second) {
  enter(std::array{first.span(), second.span()});
}

[[gnu::noinline]] void resident_scope::enter(std::span<const extent> all) {
  const std::scoped_lock guard(registry_lock);
  for (const extent bytes : all) enter_under_lock(bytes);
}

void resident_scope::enter_under_lock(extent bytes) {
  suspendable* const found = suspendable::all_.find(bytes);
  if (!found) return;
  auto& entered = (entered_ ? *entered_ : entered_.emplace()).memories;
  if (!entered.empty() && entered.back().get() == found) return;
  // Make room in the list first, so that nothing can fail once the call has been counted.
  auto& slot = entered.emplace_back();
  if (!found->try_retain()) return entered.pop_back();
  ++found->calls_;
  slot.reset(found);
  if (found->suspended()) suspendable::refuse_use();
}

}  // namespace devbuf
