#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "host/cgroups.hpp"
#include "unit_tests.hpp"

namespace {

std::size_t cpus_with(const std::map<std::string, std::string>& files) {
  const auto root = std::filesystem::temp_directory_path() / ("cgroup" + std::to_string(getpid()));
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const std::size_t cpus = devbuf::host::cgroup_cpus(root / "self", root);
  std::filesystem::remove_all(root);
  return cpus;
}

TEST(no_quota_is_no_limit) {
  EXPECT(cpus_with({{"self", "0::/a"}, {"a/cpu.max", "max 100000"}}) == SIZE_MAX);
  EXPECT(cpus_with({{"other", ""}}) == SIZE_MAX);
}

TEST(the_tightest_parent_counts) {
  EXPECT(cpus_with({{"self", "0::/a/b"},
                    {"a/b/cpu.max", "800000 100000"},
                    {"a/cpu.max", "350000 100000"}}) == 3);
}

TEST(a_container_sees_its_quota_at_the_root) {
  EXPECT(cpus_with({{"self", "0::/"}, {"cpu.max", "50000 100000"}}) == 1);
}

TEST(version_one_quotas_are_read) {
  EXPECT(cpus_with({{"self", "5:cpuset:/x\n4:cpu,cpuacct:/a"},
                    {"cpu/a/cpu.cfs_quota_us", "400000"},
                    {"cpu/a/cpu.cfs_period_us", "100000"},
                    {"cpu/cpu.cfs_quota_us", "-1"}}) == 4);
}

}  // namespace
