#include "core/ops/operations.hpp"

#include <cstring>

#include "core/base/tuning.hpp"
#include "core/host_copy/host_bytes.hpp"
#include "core/memory/suspendable.hpp"
#include "core/ops/locate.hpp"
#include "core/ops/ordering.hpp"
#include "core/plan/routes.hpp"

namespace devbuf {
namespace {

// Whether the array is host memory that no queued work can concern. Memory of an unknown kind may
// be pinned, and so have work on the legacy default stream, unless the driver was never started.
[[gnu::always_inline]] inline bool needs_no_ordering(const view& array,
                                                     const stream_choice& choice) noexcept {
  const bool beyond_gpus = array.kind == memory_kind::pageable || array.immutable;
  if (!beyond_gpus && array.kind != memory_kind::unknown_host) return false;
  if (const stream* const on = choice.known)
    return on->home.ordinal == cpu_ordinal && !on->has_jobs() && !on->has_failure();
  return !choice.handle && !busy_streams::any() && (beyond_gpus || !back_ends.gpus_if_started());
}

// Subtracting one also rules out an empty array, whose pointer may be null.
[[gnu::always_inline]] inline bool is_small_run(const view& array) noexcept {
  return array.nbytes - 1 < tuning.gil_bytes_max && array.c_contiguous &&
         !suspendable::is_suspended(array.span());
}

[[gnu::always_inline]] inline bool suits_inline(const view& array,
                                                const stream_choice& choice) noexcept {
  return needs_no_ordering(array, choice) && is_small_run(array);
}

[[gnu::always_inline]] inline void fill_at_once(const view& dst, const pattern& value) noexcept {
  fill_bytes(dst.data, dst.nbytes, value);
  observation::note(cpu_ordinal, route::host, dst, nullptr);
}

[[gnu::always_inline]] inline void copy_at_once(const view& dst, const view& src) noexcept {
  std::memmove(host_pointer(dst.data), host_pointer(src.data), dst.nbytes);
  observation::note(cpu_ordinal, route::host, dst, &src);
}

bool is_surely_pageable(const view& array) {
  return back_ends.gpus().is_surely_pageable(array.span());
}

// The asked path: a small call without a stream is done at once, if the driver says that its memory
// is pageable.
bool try_after_asking(const operand& dst, const operand* src, const pattern* value) {
  const auto suits = [](const operand& each) {
    const view& array = *each.array;
    if (each.producer || !is_small_run(array)) return false;
    return needs_no_ordering(array, {}) ||
           (array.kind == memory_kind::unknown_host && !busy_streams::any() &&
            back_ends.gpus_if_started() && is_surely_pageable(array));
  };
  // A download is ruled out first, so that the driver is not asked about its destination.
  if ((src && on_gpu(src->array->kind)) || !suits(dst) || (src && !suits(*src))) return false;
  if (src) {
    copy_at_once(*dst.array, *src->array);
  } else {
    fill_at_once(*dst.array, *value);
  }
  return true;
}

// Whether one driver call on that stream can read or write the whole array.
bool within_reach(const view& array, const stream& on) noexcept {
  return array.c_contiguous && (on_gpu(array.kind) ? array.ordinal == on.home.ordinal
                                                   : array.kind == memory_kind::pinned);
}

// Whether the source is small and surely pageable, so that the driver reads it during the call.
[[gnu::noinline]] bool can_upload_directly(const view& dst, const view& src) {
  piece only{dst.data, src.data, src.nbytes};
  only.host_to_pinned = !on_gpu(dst.kind);
  const bool maybe_pageable =
      src.kind == memory_kind::unknown_host || src.kind == memory_kind::pageable;
  return src.c_contiguous && maybe_pageable && suits_direct_upload(only) && is_surely_pageable(src);
}

// Returns `attempt(stream)` if the choice has a GPU's stream object, and otherwise false. `src` is
// null for a fill.
template <class Attempt>
[[gnu::always_inline]] inline bool try_direct(const view& dst, const view* src,
                                              const stream_choice& choice, Attempt attempt) {
  if (dst.nbytes == 0) return false;
  stream* const on = choice.known;
  if (!on) [[unlikely]]
    return false;
  const resident_scope resident(dst, src ? *src : dst);
  if (on->home.ordinal == cpu_ordinal || !attempt(*on)) return false;
  observation::note(on->home.ordinal, src ? route::memcpy : route::memset, dst, src);
  return true;
}

[[gnu::always_inline]] inline bool try_direct_fill(operand& dst, const pattern& value,
                                                   const stream_choice& choice) {
  const view& to = *dst.array;
  return value.is_word_for(to.data, to.nbytes) &&
         try_direct(to, nullptr, choice, [&](stream& on) __attribute__((always_inline)) {
           return within_reach(to, on) &&
                  on.try_direct_call({to.data, to.nbytes, to.kind, 0, &value}, dst, nullptr);
         });
}

[[gnu::always_inline]] inline bool try_direct_copy(operand& dst, operand& src,
                                                   const stream_choice& choice) {
  const view& to = *dst.array;
  const view& from = *src.array;
  return try_direct(to, &from, choice, [&](stream& on) __attribute__((always_inline)) {
    if (!within_reach(to, on)) return false;
    const direct_call call{to.data, to.nbytes, to.kind, from.data, nullptr};
    const bool held = within_reach(from, on);
    // The driver's copy cannot take an overlap, and between pinned buffers it blocks the caller.
    const bool suits = held ? !extent{to.data, to.data + to.nbytes}.overlaps(
                                  {from.data, from.data + from.nbytes}) &&
                                  (on_gpu(to.kind) || on_gpu(from.kind))
                            : !src.producer && can_upload_directly(to, from);
    return suits && on.try_direct_call(call, dst, held ? &src : nullptr);
  });
}

// What follows when the direct path has declined. It is kept out of line so that the direct path
// does not set up a request's large stack frame.
[[gnu::noinline]] void perform_slowly(operand& dst, operand* src, const pattern* value,
                                      stream_choice choice, cancel_token& stop) {
  if (!choice.given() && try_after_asking(dst, src, value)) return;
  // A bare handle gets its turn at the direct path once it has been looked up.
  intrusive_ptr<stream> found;
  if (choice.handle && !choice.known && on_gpu(dst.array->kind) && dst.array->nbytes != 0) {
    found = choice.resolve(dst.array->ordinal);
    choice.known = found.get();
    if (src ? try_direct_copy(dst, *src, choice) : try_direct_fill(dst, *value, choice)) return;
  }
  request work(src ? "copy" : "fill", src ? request::form::pairs : request::form::fill);
  dst.add_to(work, role::destination);
  if (src) src->add_to(work, role::source);
  if (value) work.value = *value;
  perform(work, choice, stop);
}

}  // namespace

bool try_fill_inline(const view& dst, const pattern& value, const stream_choice& choice) noexcept {
  if (!suits_inline(dst, choice)) return false;
  fill_at_once(dst, value);
  return true;
}

bool try_copy_inline(const view& dst, const view& src, const stream_choice& choice) noexcept {
  if (!suits_inline(dst, choice) || !suits_inline(src, choice)) return false;
  copy_at_once(dst, src);
  return true;
}

void perform_fill(operand& dst, const pattern& value, const stream_choice& choice,
                  cancel_token& stop) {
  if (!try_direct_fill(dst, value, choice)) perform_slowly(dst, nullptr, &value, choice, stop);
}

void perform_copy(operand& dst, operand& src, const stream_choice& choice, cancel_token& stop) {
  if (!try_direct_copy(dst, src, choice)) perform_slowly(dst, &src, nullptr, choice, stop);
}

void perform_cast(const operand& dst, const operand& src, conversion cast,
                  const stream_choice& choice, cancel_token& stop) {
  request work("copy", request::form::pairs);
  dst.add_to(work, role::destination);
  src.add_to(work, role::source);
  work.casts.push_back(cast);
  perform(work, choice, stop);
}

void perform(request& work, const stream_choice& choice, cancel_token& stop) {
  const resident_scope resident(work);
  const int ordinal = locate(work, choice);
  if (choice.known) return choice.known->submit(work, stop);
  if (choice.handle) return choice.resolve(ordinal)->submit(work, stop);
  order_without_stream(work, ordinal, stop);
  device_at(ordinal).default_stream().complete(work, stop);
}

started_transfer start_transfer(request& work, std::size_t bytes, const stream_choice& choice,
                                private_stream* own, intrusive_ptr<completion_handler> handler) {
  const resident_scope resident(work);
  const int ordinal = locate(work, choice);
  const intrusive_ptr<stream> on =
      own && !choice.given() ? own->on(ordinal) : choice.resolve(ordinal);
  return {on,
          bytes == 0 ? stream::receipt{.over = true} : on->submit_async(work, std::move(handler))};
}

}  // namespace devbuf
