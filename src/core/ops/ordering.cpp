#include "core/ops/ordering.hpp"

#include "core/stream/pending_search.hpp"

namespace devbuf {

void order_without_stream(request& work, int ordinal, cancel_token& stop) {
  small_vector<extent, 16> bytes;
  const bool busy = busy_streams::any();
  for (const role side : {role::destination, role::source}) {
    std::uint32_t index = 0;
    int last = ordinal;
    for (const region& part : work.regions(side)) {
      if (busy) bytes.push_back(part.span);
      if (gpu_can_reach(part.at.kind) && part.at.ordinal != last) {
        last = part.at.ordinal;
        work.producers.push_back({legacy_handle, side, index});
      }
      ++index;
    }
  }
  if (busy) wait_for_work_touching(bytes, stop);
}

bool order_export(const view& array, std::optional<stream_handle> producer, stream* consumer,
                  cancel_token& stop) {
  if (array.nbytes == 0) return false;
  extent bytes = array.span();
  dependencies earlier = work_touching({&bytes, 1}, stop);
  // A consumer in another context means that context's default stream, which we cannot make wait.
  if (consumer && consumer->means_other_context()) consumer = nullptr;
  if (producer) {
    const intrusive_ptr<stream> source = stream_choice{nullptr, producer}.resolve(array.ordinal);
    if (source->means_other_context()) {
      earlier.push_back({source, source->home.record_in_other_context(*producer), 0});
    }
    if (!source->backend().capturing())
      earlier.push_back({source, source->backend().record_event(false), 0});
  }
  bool waits = false;
  for (const dependency& each : earlier) {
    // A private stream keeps everything in order, so it can wait for a job too.
    if (consumer && !consumer->is_external()) {
      if (each.on.get() != consumer) consumer->wait(*each.point, stop);
      waits = true;
    } else if (!consumer || !each.point->on_device() || each.point->done() ||
               consumer->backend().capturing()) {
      wait_to_use({&bytes, 1}, each, stop);
    } else {
      if (each.on.get() != consumer) consumer->backend().wait_event(*each.point);
      waits = true;
    }
  }
  raise_if_unwritten({&bytes, 1});
  return waits;
}

void order_use(const view& array, std::optional<stream_handle> producer, bool tracked,
               const stream_choice& user, cancel_token& stop) {
  const intrusive_ptr<stream> waiter =
      user.given() ? user.resolve(array.ordinal) : intrusive_ptr<stream>();
  if (waiter && waiter->captured_now()) return;
  if (waiter && producer) {
    const intrusive_ptr<stream> source = stream_choice{nullptr, producer}.resolve(array.ordinal);
    put_behind(*waiter, *source, stop);
    if (!source->means_other_context()) producer.reset();
  }
  if (producer || tracked) order_export(array, producer, waiter.get(), stop);
}

}  // namespace devbuf
