// Linux's side of the NUMA advice in core/base/pages.hpp.
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cctype>
#include <charconv>

#include "core/base/error.hpp"
#include "core/base/pages.hpp"
#include "host/system_files.hpp"

namespace devbuf::numa {
namespace {

// MPOL_DEFAULT and MPOL_PREFERRED. The C library has neither these nor the calls that take them.
constexpr long default_policy = 0;
constexpr long preferred_policy = 1;

constexpr int most_nodes = 1024;
using node_mask = std::array<unsigned long, most_nodes / 64>;
constexpr unsigned long mask_length = most_nodes + 1;  // Linux reads one bit fewer than it is told

node_mask only(int node) noexcept {
  node_mask mask{};
  mask[static_cast<std::size_t>(node / 64)] = 1UL << node % 64;
  return mask;
}

bool may_prefer(int node) noexcept {
  int policy = -1;
  return node != no_node && syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) == 0 &&
         policy == default_policy;
}

}  // namespace

int node_of_device(const char* bus_id) {
  std::string name = bus_id;
  for (char& each : name) each = static_cast<char>(std::tolower(each));
  int node = no_node;
  for (const std::string& line :
       host::lines_in(concat("/sys/bus/pci/devices/", name, "/numa_node"))) {
    std::from_chars(line.data(), line.data() + line.size(), node);
  }
  return node >= 0 && node < most_nodes ? node : no_node;
}

void prefer_for(extent bytes, int node) noexcept {
  if (!may_prefer(node)) return;
  syscall(SYS_mbind, bytes.low, bytes.size(), preferred_policy, only(node).data(), mask_length, 0L);
}

bool start_preferring(int node) noexcept {
  return may_prefer(node) &&
         syscall(SYS_set_mempolicy, preferred_policy, only(node).data(), mask_length) == 0;
}

void stop_preferring() noexcept { syscall(SYS_set_mempolicy, default_policy, nullptr, 0L); }

}  // namespace devbuf::numa
