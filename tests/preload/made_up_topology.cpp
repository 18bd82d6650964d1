// Poses as a machine with NUMA nodes. The PCI devices are those in the folder TEST_PCI, and the
// thread's memory policy is TEST_POLICY. Each change of a policy is printed instead of being made.
// It also poses as a container, whose cgroups are in the folder TEST_CGROUPS and listed in its
// `self`.
#include <dlfcn.h>
#include <sys/syscall.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace {

long print_policy(const char* of, long policy, long mask_address, long length) {
  constexpr long preferred = 1;
  const auto* const mask = reinterpret_cast<const unsigned long*>(mask_address);
  std::printf("%s", of);
  if (policy != preferred) std::printf(" none");
  for (long node = 0; policy == preferred && node < length - 1; ++node) {
    if ((mask[node / 64] >> node % 64 & 1) != 0) std::printf(" %ld", node);
  }
  std::printf("\n");
  return 0;
}

FILE* open_instead(const char* function, std::string path, const char* mode) {
  constexpr std::string_view devices = "/sys/bus/pci/devices";
  const char* const folder = std::getenv("TEST_PCI");
  if (folder && path.starts_with(devices)) path.replace(0, devices.size(), folder);
  constexpr std::string_view cgroups = "/sys/fs/cgroup";
  if (const char* const made_up = std::getenv("TEST_CGROUPS")) {
    if (path == "/proc/self/cgroup") path = std::string(made_up) + "/self";
    if (path.starts_with(cgroups)) path.replace(0, cgroups.size(), made_up);
  }
  return reinterpret_cast<decltype(&std::fopen)>(dlsym(RTLD_NEXT, function))(path.c_str(), mode);
}

}  // namespace

// The labels keep the C library's headers from giving both functions one name.
FILE* plain_fopen(const char* path, const char* mode) __asm__("fopen");
FILE* large_fopen(const char* path, const char* mode) __asm__("fopen64");
FILE* plain_fopen(const char* path, const char* mode) { return open_instead("fopen", path, mode); }
FILE* large_fopen(const char* path, const char* mode) {
  return open_instead("fopen64", path, mode);
}

extern "C" long syscall(long number, ...) {
  std::array<long, 6> given{};
  va_list arguments;
  va_start(arguments, number);
  for (long& each : given) each = va_arg(arguments, long);
  va_end(arguments);
  const auto [a, b, c, d, e, f] = given;
  const char* const policy = std::getenv("TEST_POLICY");
  if (number == SYS_get_mempolicy && policy) {
    *reinterpret_cast<int*>(a) = static_cast<int>(std::strtol(policy, nullptr, 10));
    return 0;
  }
  if (number == SYS_set_mempolicy) return print_policy("thread", a, b, c);
  if (number == SYS_mbind) return print_policy("range", c, d, e);
  return reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e,
                                                                            f);
}
