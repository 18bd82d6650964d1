// How many CPUs this process may really use.
#pragma once

#include <cstddef>
#include <string>

namespace devbuf::host {

// Threads for one large copy: DEVBUF_THREADS, else what affinity and the cgroup's quota allow.
std::size_t count_threads();

// The tightest quota on the cgroups that `membership` lists under `root`, and on their parents, in
// whole CPUs. SIZE_MAX if there is none.
std::size_t cgroup_cpus(const std::string& membership, const std::string& root);

}  // namespace devbuf::host
