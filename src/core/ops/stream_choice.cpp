#include "core/ops/stream_choice.hpp"

#include "core/base/error.hpp"

namespace devbuf {

intrusive_ptr<stream> stream_choice::resolve(int fallback) const {
  if (known) return intrusive_ptr<stream>::retain(known);
  gpu_platform& gpus = back_ends.gpus();
  const int home = ordinal != cpu_ordinal ? ordinal : fallback;
  return gpus.stream_for(handle.value_or(legacy_handle),
                         home != cpu_ordinal ? &gpus.at(home) : nullptr);
}

intrusive_ptr<stream> stream_choice::resolve_all(cancel_token& stop, int fallback) const {
  intrusive_ptr<stream> found = resolve(fallback);
  const stream_handle number = found->backend().handle();
  if (known || ordinal != cpu_ordinal || !is_default(number)) return found;
  for (const auto& busy : busy_streams::snapshot()) {
    if (busy->backend().handle() != number || &busy->home == &found->home) continue;
    busy->collect();
    if (!busy->idle()) put_behind(*found, *resolve(busy->home.ordinal), stop);
  }
  return found;
}

void stream_choice::wait_for(const stream_choice& earlier, cancel_token& stop) const {
  const intrusive_ptr<stream> waiter = resolve_all(stop);
  put_behind(*waiter, *earlier.resolve_all(stop, waiter->home.ordinal), stop);
}

int stream_choice::home_ordinal() const {
  if (known) return known->home.ordinal;
  return ordinal != cpu_ordinal ? ordinal : back_ends.gpus().current().ordinal;
}

void stream_choice::check_belongs_to(const device& asked) const {
  if (const int home = resolve()->home.ordinal; home != asked.ordinal) {
    fail(failure::value, "the stream belongs to ", device_label(home), ", not ",
         device_label(asked.ordinal));
  }
}

stream_handle stream_choice::give_out(cancel_token& stop) const {
  const stream_handle own = known ? known->give_out(&stop) : 0;
  return handle.value_or(own);
}

bound_stream bound_stream::create(device& where, int priority) {
  intrusive_ptr<stream> made = stream::create(where, priority);
  return {{made.get()}, std::move(made)};
}

bound_stream bound_stream::wrap(stream_choice given, const device* asked) {
  if (asked && asked->ordinal == cpu_ordinal)
    fail(failure::value, "a CUDA stream cannot be on cpu");
  if (asked) given.ordinal = asked->ordinal;
  back_ends.gpus();  // throws now, rather than at first use, if there is no driver
  if (given.ordinal == cpu_ordinal && is_default(given.handle.value_or(0))) return {given};
  intrusive_ptr<stream> found = given.resolve();
  given.ordinal = found->home.ordinal;
  if (asked) given.check_belongs_to(*asked);
  // The per-thread handle means another stream on each thread. And for a capturing stream, the
  // lookup gives a stand-in that the stream's other users would not find.
  device_queue& bare = found->backend();
  if (given.handle == per_thread_handle || (!is_default(bare.handle()) && bare.capturing())) {
    return {given};
  }
  given.known = found.get();
  return {given, std::move(found)};
}

void put_behind(stream& waiter, stream& earlier, cancel_token& stop) {
  if (&earlier != &waiter) waiter.wait(*earlier.record(false, stop).point, stop);
}

stream_handle check_handle(stream_handle handle) {
  constexpr stream_handle first_page = 4096;
  if (!is_default(handle) && handle < first_page) {
    fail(failure::value, handle, " is not a stream handle: only 0, 1 and 2 are that small");
  }
  return handle;
}

void check_stream_reaches(const stream_choice& choice, int ordinal) {
  if (ordinal != cpu_ordinal && choice.known && choice.known->home.ordinal == cpu_ordinal) {
    fail(failure::value, "a cpu stream cannot move memory of ", device_label(ordinal),
         "; use a Stream of that device");
  }
}

}  // namespace devbuf
