// What the core needs from a file. src/host implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "core/backend/file_address_range.hpp"
#include "core/base/memory_owner.hpp"
#include "core/base/waiting.hpp"

namespace devbuf {

enum class file_mode : std::uint8_t { read, update, replace, create };  // "r", "r+", "w" and "x"
enum class caching : std::uint8_t { by_what_is_cached, direct, through_cache };

// Buffer.open's arguments.
struct file_options {
  std::string path;               // with a descriptor, it only names the file in errors
  std::optional<int> descriptor;  // the caller's, which stays open and unchanged
  file_mode mode = file_mode::read;
  std::optional<std::size_t> size;
  caching policy = caching::by_what_is_cached;
  cancel_token* stop = &never_cancel;  // ends the wait for another process's lease
};

// One contiguous read or write.
struct file_segment {
  std::size_t offset;
  address memory;
  std::size_t size;
  bool direct;  // the whole blocks in it go round the page cache, where the system allows that
  bool padded;  // the memory has room for the rest of its first and last blocks
};

// What a file Buffer and its views keep alive. Any thread may call, without the GIL. Failures are
// OSErrors that name the file.
class open_file : public typed_owner<owner_type::file> {
 public:
  const caching policy;
  const std::size_t block;  // the alignment that direct I/O needs, in the file and in memory

  virtual std::size_t size() const noexcept = 0;  // the Buffer's
  virtual const std::string& path() const noexcept = 0;
  extent addresses() const noexcept { return range_.addresses(); }

  // read() and write() return whether they bypassed the page cache, which the system may refuse.
  virtual bool read(const file_segment& part) = 0;
  virtual bool write(const file_segment& part) = 0;

  // Whether the page cache has that byte. If in doubt, the answer is yes.
  virtual bool is_cached(std::size_t offset) noexcept = 0;

  // Throws if the file now ends before `end`. A write there would leave a hole in silence.
  virtual void check_reaches(std::size_t end) = 0;

  // Makes what has been written durable.
  virtual void sync() = 0;

  // Throws what closing the file would, since network file systems report failed writes only then.
  virtual void check_written() = 0;

 protected:
  open_file(std::uint64_t device, std::uint64_t inode, caching chosen, std::size_t alignment)
      : policy(chosen), block(alignment), range_(device, inode) {}

  file_address_range range_;
};

}  // namespace devbuf
