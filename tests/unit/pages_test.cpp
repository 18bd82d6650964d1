#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "core/base/tuning.hpp"
#include "core/base/workers.hpp"
#include "core/host_copy/packed_layout.hpp"
#include "host/system.hpp"
#include "unit_tests.hpp"

namespace {

using namespace devbuf;

constexpr address first_page = 0x70000000;

// Stands in for the system, and notes what one thread asks it to populate.
struct noted_pages : immovable {
  static inline std::vector<extent> populated;
  static inline bool fresh = false;

  explicit noted_pages(bool all_new) {
    fresh = all_new;
    populated.clear();
    populated.reserve(1024);
    setenv("DEVBUF_THREADS", "1", 1);
    pages.are_new = [](extent) noexcept { return fresh; };
    pages.populate = [](extent bytes) noexcept {
      if (populated.empty() || populated.back().high != bytes.low)
        return populated.push_back(bytes);
      populated.back().high = bytes.high;
    };
  }
  ~noted_pages() { pages = {}; }

  static bool is(std::size_t i, address low, std::size_t size) {
    return i < populated.size() && populated[i].low == low && populated[i].size() == size;
  }
};

std::size_t fault_in(const piece_list& pieces, std::size_t begin) {
  return packed_layout(pieces, direction::across).fault_in(begin, never_cancel);
}

TEST(only_long_runs_of_the_destination_are_populated) {
  const noted_pages system(true);
  piece_list pieces;
  pieces.flat.push_back({first_page, 0, 30 * mib});
  pieces.flat.push_back({first_page + 30 * mib, 0, 100});
  pieces.flat.push_back({first_page + 40 * mib, 0, 100});
  pieces.flat.push_back({first_page + 50 * mib, 0, 9 * mib});
  const strided_layout gaps{first_page + 60 * mib, 4096, {{1024, 8192}}};
  pieces.strided.push_back({gaps, {0, 4 * mib, {}}, 0, 4 * mib});
  EXPECT(fault_in(pieces, 0) == 43 * mib + 200);
  EXPECT(noted_pages::populated.size() == 2 && noted_pages::is(0, first_page, 30 * mib) &&
         noted_pages::is(1, first_page + 50 * mib, 9 * mib));
}

TEST(new_pages_are_made_a_window_at_a_time_and_others_never) {
  const std::size_t window = tuning.fault_in_window;
  piece_list pieces;
  pieces.flat.push_back({first_page, 0, 3 * window});
  for (const bool fresh : {true, false}) {
    const noted_pages system(fresh);
    EXPECT(fault_in(pieces, window) == (fresh ? 2 : 3) * window);
    EXPECT(fresh ? noted_pages::is(0, first_page + window, window)
                 : noted_pages::populated.empty());
  }
}

// Arm needs this advice. Old kernels refuse it, and qemu accepts it but does nothing.
bool can_populate() {
#ifdef __x86_64__
  return true;
#else
  constexpr int populate_write = 23;
  void* const page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  unsigned char state = 0;
  const bool asked = madvise(page, 1, populate_write) == 0 && mincore(page, 1, &state) == 0;
  munmap(page, 1);
  return asked && (state & 1) != 0;
#endif
}

TEST(the_system_tells_new_pages_from_used_ones) {
  const page_advice system = host::system_pages();
  const std::size_t size = 4 * huge_page;
  void* const start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const extent bytes{address_of(start), address_of(start) + size};
  EXPECT(!system.are_new({bytes.low, bytes.low + 1}));
  EXPECT(system.are_new(bytes) == can_populate());
  std::memset(start, 1, size);
  EXPECT(!system.are_new({bytes.low + huge_page, bytes.high}));
  munmap(start, size);
}

TEST(populating_changes_no_byte_and_reaches_only_its_own_pages) {
  const auto page = static_cast<std::size_t>(getpagesize());
  auto* const start = static_cast<char*>(
      mmap(nullptr, 6 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::memset(start + 2 * page, 7, page);
  host::system_pages().populate({address_of(start + 2 * page - 1), address_of(start + 5 * page)});
  std::array<unsigned char, 6> present{};
  EXPECT(mincore(start, 6 * page, present.data()) == 0);
  for (std::size_t i = 0; i < present.size(); ++i) {
    EXPECT(((present[i] & 1) != 0) == (i == 2 || (i >= 1 && i <= 4 && can_populate())));
  }
  for (std::size_t at = 0; at < 6 * page; ++at) EXPECT(start[at] == (at / page == 2 ? 7 : 0));
  munmap(start, 6 * page);
}

}  // namespace
