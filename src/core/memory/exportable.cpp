#include "core/memory/exportable.hpp"

#include "core/stream/stream.hpp"

namespace devbuf {

void exportable::dispose() noexcept {
  if (home_.ordinal == cpu_ordinal) return unused();
  // What a GPU can reach must not be freed in a forked child.
  if (generation_ != this_generation()) return;
  if (exported_.load(std::memory_order_relaxed)) return deferred::driver.add(wait_);
  unused();
}

void exportable::legacy_wait::clean_up() noexcept {
  bool idle = false;
  try {
    device_queue& legacy = memory.home_.default_stream().backend();
    legacy.capturing();  // throws while a capture bars the legacy stream
    idle = legacy.query();
  } catch (const error& problem) {
    if (!problem.status().fatal) return deferred::driver.add(*this);
    idle = true;
  } catch (const std::bad_alloc&) {
    return deferred::driver.add(*this);
  }
  memory.exported_ = false;
  memory.revive();
  auto self = intrusive_ptr<memory_owner>::adopt(&memory);
  try {
    if (!idle) memory.home_.default_stream().hold(std::move(self));
  } catch (...) {
    report_unraisable("releasing exported memory");
  }
}

}  // namespace devbuf
