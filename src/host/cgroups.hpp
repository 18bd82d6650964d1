// The limits that control groups, and so containers, put on this process.
#pragma once

#include <cstddef>
#include <string>

#include "core/backend/device.hpp"

namespace devbuf::host {

// The tightest quota on the cgroups that `membership` lists under `root`, and on their parents, in
// whole CPUs. SIZE_MAX if there is none.
std::size_t cgroup_cpus(const std::string& membership = "/proc/self/cgroup",
                        const std::string& root = "/sys/fs/cgroup");

// The tightest memory limit on this process, and what is left under its limits once cached files
// have been dropped. Both are SIZE_MAX if there is none.
memory_totals cgroup_memory();

// Whether the process could touch so many more bytes without being killed for passing a limit.
bool fits_cgroup(std::size_t size);

}  // namespace devbuf::host
