// Linux's side of page_advice, in core/base/pages.hpp.
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "host/system.hpp"

namespace devbuf::host {
namespace {

// MADV_COLLAPSE, which the wheel's C library predates. Linux before 6.1 refuses it.
constexpr int collapse = 25;

address page_of(address byte) noexcept { return byte - byte % static_cast<address>(getpagesize()); }

void advise(extent bytes, int advice) noexcept {
  if (bytes.low < bytes.high) madvise(host_pointer(bytes.low), bytes.size(), advice);
}

void prefer_huge(extent bytes) noexcept {
  advise({bytes.low + -bytes.low % huge_page, bytes.high}, MADV_HUGEPAGE);
}

bool is_absent(address byte) noexcept {
  unsigned char state = 0;
  return mincore(host_pointer(page_of(byte)), 1, &state) == 0 && (state & 1) == 0;
}

// Asking Linux to populate a range holds the lock of the whole address space, so that one thread
// which allocates meanwhile stalls every worker. That more than doubles the time of a download. A
// fault locks only its own mapping.
void populate(extent bytes) noexcept {
#ifdef __x86_64__
  const auto page = static_cast<std::size_t>(getpagesize());
  for (address at = bytes.low; at < bytes.high; at += page - at % page) {
    __atomic_fetch_or(reinterpret_cast<volatile char*>(at), 0, __ATOMIC_RELAXED);
  }
#else
  // On Arm an atomic write first faults as a read, which loses the huge page.
  // This is MADV_POPULATE_WRITE, which the wheel's C library predates and Linux 5.14 added.
  constexpr int populate_write = 23;
  advise({page_of(bytes.low), bytes.high}, populate_write);
#endif
}

bool are_new(extent bytes) noexcept {
  const address edge = bytes.low - bytes.low % huge_page + huge_page;
  if (edge >= bytes.high || !is_absent(edge)) return false;
  populate({edge, edge + 1});
  // If the fault also brought in the page before, the system is reading ahead in a mapped file.
  // That relies on faults that come in order, and is four times slower without.
  return !is_absent(edge) && is_absent(edge - 1);
}

void touch_every(std::size_t step, extent bytes) noexcept {
  for (address at = bytes.low; at < bytes.high; at += step) {
    *reinterpret_cast<volatile char*>(at) = 0;
  }
}

// Most systems never give shared memory huge pages at a fault. They do collapse a range into one on
// request, if it has a page already. Nothing is stored there yet, so a plain write will do.
void populate_shared(extent bytes) noexcept {
  const auto page = static_cast<std::size_t>(getpagesize());
  // A collapse makes pages as large as one page table maps: 512 MiB, if pages are 64 KiB. It would
  // find none in our range, and report success.
  if (page / sizeof(std::uint64_t) * page == huge_page) {
    touch_every(huge_page, bytes);
    if (madvise(host_pointer(bytes.low), bytes.size(), collapse) == 0) return;
  }
  touch_every(page, bytes);
}

void trim_heap() noexcept {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace

page_advice system_pages() noexcept {
  return {prefer_huge, are_new, populate, populate_shared, trim_heap};
}

}  // namespace devbuf::host
