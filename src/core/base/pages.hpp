// What the system can do about the pages of host memory. These calls are advice: no byte changes,
// and a refusal costs only time.
#pragma once

#include <cstddef>

#include "core/base/address.hpp"

namespace devbuf {

// The unit in which large host memory is aligned and faulted in. It is a huge page where pages are
// 4 KiB. Where they are 64 KiB, it is a run of pages that can share one TLB entry.
inline constexpr std::size_t huge_page = std::size_t{2} << 20;

// This table is filled in once, when the module is imported. Any thread may call.
struct page_advice {
  // Asks for huge pages, which make the first touch several times cheaper.
  void (*prefer_huge)(extent bytes) noexcept = [](extent) noexcept {};
  // Whether the bytes have no pages behind them yet, and several threads may usefully fault them in
  // at once. It judges by one page, which it may fault in.
  bool (*are_new)(extent bytes) noexcept = [](extent) noexcept { return false; };
  // Faults in the pages for writing.
  void (*populate)(extent bytes) noexcept = [](extent) noexcept {};
  // Faults in whole huge pages of a new shared mapping, as huge pages if the system can. Several
  // threads may do parts of one mapping at once.
  void (*populate_shared)(extent bytes) noexcept = [](extent) noexcept {};
  // Gives the C heap's free pages back to the system.
  void (*trim_heap)() noexcept = []() noexcept {};
};
inline constinit page_advice pages;

inline constexpr int no_node = -1;

// Advice about the NUMA node on which pages lie, which host/linux_numa.cpp defines. Nothing here
// overrides a policy that the user has set, as with numactl.
namespace numa {
// The node of a PCI device such as "0000:3B:00.0", or no_node.
int node_of_device(const char* bus_id);
// Prefers the node for the pages that those addresses have yet to get.
void prefer_for(extent bytes, int node) noexcept;
// Prefers the node for all of this thread's new pages. After a true result, call stop_preferring().
bool start_preferring(int node) noexcept;
void stop_preferring() noexcept;
}  // namespace numa

}  // namespace devbuf
