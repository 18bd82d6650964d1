#include "core/stream/deferred_error.hpp"

#include <algorithm>
#include <mutex>

#include "core/stream/failed_work.hpp"

namespace devbuf {

deferred_error::~deferred_error() {
  if (pending()) failed_work::disown(this, "dropping a stream");
}

void deferred_error::add(std::exception_ptr problem) noexcept {
  const std::scoped_lock guard(lock_);
  problem_ = std::move(problem);
  ++failures_;
}

deferred_error::report deferred_error::since(count known) noexcept {
  if (failures_ <= known) return {};
  const std::scoped_lock guard(lock_);
  return {problem_, failures_};
}

void deferred_error::acknowledge(const report& raised) noexcept {
  failed_work::note_raised(raised.problem);
  failed_work::acknowledge(this, raised.upto);
  const std::scoped_lock guard(lock_);
  acknowledged_ = std::max<count>(acknowledged_, raised.upto);
}

void deferred_error::raise_since(count known) {
  const report found = since(known);
  if (!found.problem) return;
  acknowledge(found);
  std::rethrow_exception(found.problem);
}

}  // namespace devbuf
