#include "core/backend/file_address_range.hpp"

#include <algorithm>
#include <array>
#include <mutex>
#include <span>

#include "core/base/error.hpp"
#include "core/base/process.hpp"

namespace devbuf {
namespace {

// A forked child keeps this table, along with the Buffers. It is a plain array so that a fork at
// any moment leaves it usable. The last range is left out, since its end would reach the sign bit.
struct range_table {
  struct entry {
    std::uint64_t device;
    std::uint64_t inode;
    std::uint32_t claims;
    std::uint32_t objects;  // live file_address_range objects, with or without a claim
  };

  spin_lock lock;
  std::size_t ever_used = 0;
  std::array<entry, file_address_range::most_open - 1> entries{};
};
constinit range_table ranges;

}  // namespace

file_address_range::file_address_range(std::uint64_t device, std::uint64_t inode) {
  using entry = range_table::entry;
  const std::scoped_lock guard(ranges.lock);
  const std::span used(ranges.entries.data(), ranges.ever_used);
  auto found = std::ranges::find_if(used, [&](const entry& each) {
    return each.inode == inode && each.device == device && each.claims != 0;
  });
  was_open_ = found != used.end();
  if (!was_open_) found = std::ranges::find(used, 0U, &entry::objects);
  number_ = static_cast<std::size_t>(found - used.begin());
  if (number_ == ranges.entries.size()) {
    fail(failure::value, "at most ", number_, " files can be open at once; close some");
  }
  ranges.ever_used = std::max(ranges.ever_used, number_ + 1);
  entry& taken = ranges.entries[number_];
  taken = {device, inode, taken.claims + 1, taken.objects + 1};
}

file_address_range::~file_address_range() {
  give_up();
  const std::scoped_lock guard(ranges.lock);
  --ranges.entries[number_].objects;
}

bool file_address_range::give_up() noexcept {
  const std::scoped_lock guard(ranges.lock);
  return std::exchange(claimed_, false) && --ranges.entries[number_].claims == 0;
}

}  // namespace devbuf
