#include "core/files/file_window.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <span>

#include "core/base/error.hpp"
#include "core/base/process.hpp"

namespace devbuf {
namespace {

// A forked child keeps it, along with the Buffers. It is a plain array so that a fork at any moment
// leaves it usable. The last window is left out, since its end would reach the sign bit.
struct window_table {
  struct entry {
    std::uint64_t device;
    std::uint64_t inode;
    std::uint32_t claims;
    std::uint32_t holders;  // the claims, and those that were given up and are not yet destroyed
  };

  spin_lock lock;
  std::size_t ever_used = 0;
  std::array<entry, file_window::most_open - 1> entries{};
};
constinit window_table windows;

}  // namespace

file_window::file_window(std::uint64_t device, std::uint64_t inode) {
  using entry = window_table::entry;
  const std::scoped_lock guard(windows.lock);
  const std::span used(windows.entries.data(), windows.ever_used);
  auto found = std::ranges::find_if(used, [&](const entry& each) {
    return each.inode == inode && each.device == device && each.claims != 0;
  });
  was_open_ = found != used.end();
  if (!was_open_) found = std::ranges::find(used, 0U, &entry::holders);
  number_ = static_cast<std::size_t>(found - used.begin());
  if (number_ == windows.entries.size()) {
    fail(failure::value, "at most ", number_, " files can be open at once; close some");
  }
  windows.ever_used = std::max(windows.ever_used, number_ + 1);
  entry& taken = windows.entries[number_];
  taken = {device, inode, taken.claims + 1, taken.holders + 1};
}

file_window::~file_window() {
  give_up();
  const std::scoped_lock guard(windows.lock);
  --windows.entries[number_].holders;
}

bool file_window::give_up() noexcept {
  const std::scoped_lock guard(windows.lock);
  return std::exchange(claimed_, false) && --windows.entries[number_].claims == 0;
}

}  // namespace devbuf
