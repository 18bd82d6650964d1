#include "host/cgroups.hpp"

#include <sys/sysinfo.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <vector>

#include "core/base/error.hpp"
#include "host/system_files.hpp"

namespace devbuf::host {
namespace {

// The files of one controller in one cgroup.
struct cgroup {
  std::string prefix;  // such as "/sys/fs/cgroup/a/memory."
  bool unified;        // cgroup version 2

  std::string text(const char* file) const {
    const auto lines = lines_in(prefix + file);
    return lines.empty() ? "" : lines[0];
  }

  // SIZE_MAX for no limit: the file is missing, says "max", or in version 1 has nearly 2^63.
  std::size_t limit(const char* file) const {
    const std::string found = text(file);
    char* end = nullptr;
    const std::size_t bytes = std::strtoull(found.c_str(), &end, 10);
    return end == found.c_str() || bytes >> 62 != 0 ? SIZE_MAX : bytes;
  }

  std::size_t memory_limit() const { return limit(unified ? "max" : "limit_in_bytes"); }
};

std::size_t number_in(const std::string& text) { return std::strtoull(text.c_str(), nullptr, 10); }

// The process's cgroups that have this controller, and all their parents.
std::vector<cgroup> cgroups_with(const char* controller, const std::string& membership,
                                 const std::string& root) {
  std::vector<cgroup> found;
  for (const std::string& line : lines_in(membership)) {  // "id:controllers:path"
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string listed = concat(",", line.substr(first + 1, second - first - 1), ",");
    const bool unified = listed == ",,";
    if (!unified && listed.find(concat(",", controller, ",")) == std::string::npos) continue;
    const std::string top = unified ? root : concat(root, "/", controller);
    for (std::string path = line.substr(second + 1) + "/"; path.find('/') != std::string::npos;) {
      path.erase(path.rfind('/'));
      found.push_back({concat(top, path, "/", controller, "."), unified});
    }
  }
  return found;
}

// Turns a cgroup's "quota period" into a number of CPUs. A quota of "max" or -1 means no limit.
std::size_t whole_cpus(const std::string& text) {
  char* rest = nullptr;
  const long long quota = std::strtoll(text.c_str(), &rest, 10);
  const long long period = std::strtoll(rest, nullptr, 10);
  // Rounded down: a pool that overdraws its quota is frozen for the rest of each period.
  return quota > 0 && period > 0 ? static_cast<std::size_t>(std::max(quota / period, 1LL))
                                 : SIZE_MAX;
}

// The cgroups that limit memory are found once, so that allocations without a limit read no file.
const std::vector<cgroup>& limiting_memory() {
  struct known {
    spin_lock lock;
    const std::vector<cgroup>* list = nullptr;
  };
  known& state = per_process<known>();
  const std::scoped_lock guard(state.lock);
  if (!state.list) {
    std::vector<cgroup> all = cgroups_with("memory", "/proc/self/cgroup", "/sys/fs/cgroup");
    std::erase_if(all, [](const cgroup& each) { return each.memory_limit() == SIZE_MAX; });
    state.list = new std::vector<cgroup>(std::move(all));
  }
  return *state.list;
}

std::size_t left_of(std::size_t limit, std::size_t used) { return limit - std::min(used, limit); }

std::size_t unused_bytes(const cgroup& group) {
  return left_of(group.memory_limit(),
                 number_in(group.text(group.unified ? "current" : "usage_in_bytes")));
}

// Cached pages, dentries and inodes count as used, but Linux drops them before it kills anything.
std::size_t droppable_bytes(const cgroup& group) {
  std::size_t bytes = 0;
  for (const char* name : {"active_file ", "inactive_file ", "slab_reclaimable "}) {
    const std::string field = concat(group.unified ? "" : "total_", name);
    bytes += number_in(field_in(group.prefix + "stat", field).value_or(""));
  }
  return bytes;
}

std::size_t free_swap(const cgroup& group) {
  struct sysinfo host{};
  if (sysinfo(&host) != 0) return 0;
  const std::size_t allowed =
      group.unified ? left_of(group.limit("swap.max"), number_in(group.text("swap.current")))
                    : left_of(group.limit("memsw.limit_in_bytes"), group.memory_limit());
  return std::min<std::size_t>(allowed, host.freeswap * host.mem_unit);
}

}  // namespace

std::size_t cgroup_cpus(const std::string& membership, const std::string& root) {
  std::size_t cpus = SIZE_MAX;
  for (const cgroup& each : cgroups_with("cpu", membership, root)) {
    const std::string quota =
        each.unified ? each.text("max")
                     : concat(each.text("cfs_quota_us"), " ", each.text("cfs_period_us"));
    cpus = std::min(cpus, whole_cpus(quota));
  }
  return cpus;
}

memory_totals cgroup_memory() {
  memory_totals least{SIZE_MAX, SIZE_MAX};
  for (const cgroup& each : limiting_memory()) {
    const std::size_t limit = each.memory_limit();
    if (limit == SIZE_MAX) continue;  // the limit has been lifted
    least.total = std::min(least.total, limit);
    least.free = std::min({least.free, unused_bytes(each) + droppable_bytes(each), limit});
  }
  return least;
}

bool fits_cgroup(std::size_t size) {
  return std::ranges::all_of(limiting_memory(), [&](const cgroup& each) {
    const std::size_t unused = unused_bytes(each);
    return size <= unused || size - unused <= droppable_bytes(each) + free_swap(each);
  });
}

}  // namespace devbuf::host
