// Carries out the parts of a plan that fall to the CPU, on either back end.
#pragma once

#include "core/plan/execution.hpp"
#include "core/plan/plan.hpp"

namespace devbuf {

inline bool has_host_work(const plan& work) noexcept {
  return !work.host.empty() || !work.host_moves.empty() || !work.host_checksums.empty() ||
         (work.fill.value &&
          (work.ordinal == cpu_ordinal || work.fill.kind == memory_kind::pageable));
}

// The CPU's work is over on return. The caller must have run the plan's `first`.
void execute_on_host(const plan& work, const execution& how);

}  // namespace devbuf
