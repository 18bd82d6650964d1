// How many CPUs this process may really use, and how workers share them.
#pragma once

#include <cstddef>

namespace devbuf::host {

// Threads for one large copy: DEVBUF_THREADS, else what affinity and the cgroup's quota allow,
// up to 16.
std::size_t count_threads();

// Names the calling thread, and gives it the batch scheduling policy, so that on waking it does not
// preempt the thread that woke it.
void prepare_worker(const char* name);

}  // namespace devbuf::host
