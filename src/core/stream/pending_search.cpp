#include "core/stream/pending_search.hpp"

#include <exception>
#include <unordered_map>

namespace devbuf {

dependencies work_touching(std::span<extent> bytes, cancel_token& stop) {
  dependencies found;
  if (busy_streams::empty()) return found;
  const auto queues = busy_streams::snapshot();
  if (queues.empty()) return found;
  const extent_set wanted(bytes);
  for (const auto& each : queues) each->last_touching(wanted, found, stop);
  return found;
}

void wait_to_use(std::span<extent> bytes, const dependency& earlier, cancel_token& stop) {
  wait_until(stop, [&] {
    try {
      return earlier.poll();
    } catch (const std::exception&) {
      if (!earlier.point->on_device() && !is_fatal(std::current_exception())) return true;
      raise_if_unwritten(bytes);
      throw;
    }
  });
}

void raise_if_unwritten(std::span<extent> bytes) {
  if (failed_work::any()) failed_work::raise_for_use(extent_set(bytes));
}

void wait_for_work_touching(std::span<extent> bytes, cancel_token& stop) {
  for (const dependency& earlier : work_touching(bytes, stop)) wait_to_use(bytes, earlier, stop);
  raise_if_unwritten(bytes);
}

bool wait_for_orphan(int ordinal, cancel_token& stop) {
  const auto queues = busy_streams::snapshot();
  // An allocation is an orphan if the holds account for all its references.
  std::unordered_map<const memory_owner*, std::size_t> times_held;
  const memory_owner* orphan = nullptr;
  for (const auto& each : queues) {
    each->last_hold([&](const memory_owner* held, extent) {
      if (held && held->allocated_on(ordinal) && ++times_held[held] == held->use_count()) {
        orphan = held;
      }
      return orphan != nullptr;
    });
  }
  if (!orphan) return false;
  for (const auto& each : queues) {
    const position upto =
        each->last_hold([&](const memory_owner* held, extent) { return held == orphan; });
    if (const auto point = each->fence_for(upto, stop)) each->wait_for(*point, upto, stop);
  }
  return true;
}

}  // namespace devbuf
