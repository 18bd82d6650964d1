// Reads and writes an open file, by system calls alone.
#pragma once

#include <sys/stat.h>

#include <atomic>
#include <string_view>

#include "core/backend/open_file.hpp"
#include "core/base/deferred_release.hpp"
#include "core/base/descriptor.hpp"

namespace devbuf::host {

// Throws the OSError for an errno. Its text is the system's, unless `reason` is given.
[[noreturn]] void refuse_file(int number, const std::string& path, std::string_view reason = {});

// Opens the same file again, so that the result has flags and a position of its own.
descriptor reopen(int number, int flags) noexcept;

// A mapping would turn a shrunk file or a failing disk into a signal, so no byte goes through one.
// Any thread may call; what changes after opening is atomic.
class posix_file final : public open_file, private deferred_release {
 public:
  // `shared` says that the descriptor is a copy of the caller's, whose position must not change.
  posix_file(descriptor opened, bool shared, const struct stat& facts, const file_options& how);
  ~posix_file() override;

  // Only for opening: whether another Buffer has the inode open, and the two ways to set the size.
  bool was_open() const noexcept { return range_.was_open(); }
  void use_first(std::size_t size) noexcept { size_ = size; }
  void empty_and_reserve(const struct stat& old, std::size_t size);
  // Throws unless the file system takes direct I/O.
  void require_direct();

  std::size_t size() const noexcept override { return size_; }
  const std::string& path() const noexcept override { return path_; }
  bool read(const file_segment& part) override;
  bool write(const file_segment& part) override;
  bool is_cached(std::size_t offset) noexcept override;
  void check_reaches(std::size_t end) override;
  void sync() override;
  void check_written() override;

 private:
  // The values of `direct_` that are not descriptors.
  static constexpr int not_tried = -1;
  static constexpr int unavailable = -2;

  void dispose() noexcept override;
  void clean_up() noexcept override { delete this; }
  bool truncate(std::size_t size) noexcept;
  bool extend(std::size_t from, std::size_t to) noexcept;
  void check_room(const struct stat& old, std::size_t size);
  int direct_descriptor() noexcept;
  template <class Call>
  bool transfer(file_segment rest, std::size_t needed, Call call);
  [[noreturn]] void refuse_shrunk() const;

  const descriptor cached_;
  const bool shared_;
  const std::string path_;
  std::size_t size_ = 0;
  std::atomic<int> direct_{not_tried};  // opened on first need
  std::atomic<bool> direct_refused_{false};
};

}  // namespace devbuf::host
