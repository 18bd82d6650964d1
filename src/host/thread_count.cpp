// Linux's side of core/base/workers.hpp: how many CPUs the workers may use, and how they run.
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <thread>

#include "core/base/error.hpp"
#include "core/base/workers.hpp"
#include "host/cgroups.hpp"

namespace devbuf::workers {
namespace {

std::size_t affinity_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    return std::max(std::thread::hardware_concurrency(), 1U);
  }
  return static_cast<std::size_t>(CPU_COUNT(&allowed));
}

}  // namespace

void prepare_thread(const char* name) {
  pthread_setname_np(pthread_self(), name);
  const sched_param no_priority{};
  pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
}

std::size_t count_threads() {
  constexpr std::size_t most_by_default = 16;
  constexpr std::size_t most = 256;
  const char* const setting = std::getenv("DEVBUF_THREADS");
  if (!setting || *setting == '\0') {
    return std::min({affinity_cpus(), host::cgroup_cpus(), most_by_default});
  }
  const std::string_view text = setting;
  std::size_t count = 0;
  if (std::from_chars(text.begin(), text.end(), count).ptr != text.end() || count < 1 ||
      count > most) {
    fail(failure::value, "DEVBUF_THREADS is '", text, "', but must be a number from 1 to ", most);
  }
  return count;
}

}  // namespace devbuf::workers
