// Made-up addresses for the bytes of files.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/address.hpp"
#include "core/base/ref_counted.hpp"

namespace devbuf {

// Each open inode gets a range of addresses that no memory can have, with one for each offset. So
// views, overlap and the order of pending work need not tell files from memory, and they go by
// inode whichever Buffer or path is used. Nothing may dereference such an address.
//
// An instance is one Buffer's claim on a range. Any thread may call; the table has a lock.
class file_address_range : immovable {
 public:
  static constexpr std::size_t size = std::size_t{1} << 48;
  static constexpr std::size_t most_open = std::size_t{1} << 14;

  // Throws a ValueError if too many files are open.
  file_address_range(std::uint64_t device, std::uint64_t inode);
  ~file_address_range();

  extent addresses() const noexcept {
    return {first + number_ * size, first + (number_ + 1) * size};
  }
  static std::size_t offset_of(address byte) noexcept { return byte % size; }

  // Whether the inode had another claim when this one was made.
  bool was_open() const noexcept { return was_open_; }

  // Ends the claim early, and returns whether it was the last. No other inode gets the address
  // range until this is destroyed.
  bool give_up() noexcept;

 private:
  // File addresses start above every user address, and stay below the sign bit.
  static constexpr address first = address{1} << 62;

  std::size_t number_ = 0;
  bool was_open_ = false;
  bool claimed_ = true;
};

}  // namespace devbuf
