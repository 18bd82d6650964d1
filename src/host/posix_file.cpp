#include "host/posix_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <system_error>

#include "core/base/error.hpp"
#include "core/stream/failed_work.hpp"

namespace devbuf::host {
namespace {

constexpr std::string_view no_direct_io =
    "this file system refuses direct I/O; leave out direct=True";

// Whether the errno is one by which file systems say that they do not have a call.
bool is_unsupported(int number) noexcept {
  return number == EOPNOTSUPP || number == ENOSYS || number == EINVAL || number == EPERM;
}

}  // namespace

void refuse_file(int number, const std::string& path, std::string_view reason) {
  throw error(reason.empty() ? std::generic_category().message(number) : std::string(reason),
              {number, path});
}

descriptor reopen(int number, int flags) noexcept {
  std::array<char, 32> path{};
  std::snprintf(path.data(), path.size(), "/proc/self/fd/%d", number);
  return descriptor(uninterrupted([&] { return open(path.data(), flags | O_CLOEXEC); }));
}

// Direct I/O is aligned to pages. The rare disk whose blocks are larger goes through the cache.
posix_file::posix_file(descriptor opened, bool shared, const struct stat& facts,
                       const file_options& how)
    : open_file(facts.st_dev, facts.st_ino, how.policy, static_cast<std::size_t>(getpagesize())),
      cached_(std::move(opened)),
      shared_(shared),
      path_(how.path) {}

posix_file::~posix_file() { const descriptor closing(direct_); }

// Closing can wait for a server, or for a deleted file's blocks to be freed.
void posix_file::dispose() noexcept {
  if (range_.give_up()) failed_work::forget(addresses());
  deferred::blocking.add(*this);
}

bool posix_file::truncate(std::size_t size) noexcept {
  if (uninterrupted([&] { return ftruncate(cached_.get(), static_cast<off_t>(size)); }) == 0)
    return true;
  return size == 0 && is_unsupported(errno) && reopen(cached_.get(), O_WRONLY | O_TRUNC);
}

// Lengthens a file that ends at `from`, by the best means that its file system has.
bool posix_file::extend(std::size_t from, std::size_t to) noexcept {
  const int number = cached_.get();
  const auto start = static_cast<off_t>(from);
  const auto end = static_cast<off_t>(to);
  return uninterrupted([&] { return fallocate(number, 0, start, end - start); }) == 0 ||
         (is_unsupported(errno) && truncate(to)) ||
         (is_unsupported(errno) &&
          uninterrupted([&] { return pwrite(number, "", 1, end - 1); }) == 1);
}

// Finds out whether the new size would be refused, while the old bytes are still there. Emptying
// the file frees its own blocks, so only the rest is tried, past its end.
void posix_file::check_room(const struct stat& old, std::size_t size) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur) refuse_file(EFBIG, path_);
  constexpr std::size_t sector = 512;  // the unit of st_blocks
  const auto present = static_cast<std::size_t>(old.st_size);
  const std::size_t freed = std::min(static_cast<std::size_t>(old.st_blocks) * sector, present);
  if (size <= freed || extend(present, present + size - freed)) return;
  const int cause = errno;
  truncate(present);  // a reservation that fails can keep all the space that it found
  futimens(cached_.get(), std::array{old.st_atim, old.st_mtim}.data());
  refuse_file(cause, path_);
}

void posix_file::empty_and_reserve(const struct stat& old, std::size_t size) {
  // Emptying a file, even an empty one, makes ext4 write all its pages out when it is closed.
  if (old.st_size != 0) {
    check_room(old, size);
    if (!truncate(0)) refuse_file(errno, path_);
  }
  size_ = size;
  if (size == 0 || extend(0, size)) return;
  const int cause = errno;
  truncate(0);
  refuse_file(cause, path_);
}

int posix_file::direct_descriptor() noexcept {
  int known = direct_;
  if (known != not_tried) return known;
  descriptor opened = reopen(cached_.get(), (fcntl(cached_.get(), F_GETFL) & O_ACCMODE) | O_DIRECT);
  if (direct_.compare_exchange_strong(known, opened ? opened.get() : unavailable)) opened.release();
  return direct_;
}

void posix_file::require_direct() {
  if (direct_descriptor() < 0) refuse_file(errno, path_, errno == EINVAL ? no_direct_io : "");
}

// Moves the first `needed` bytes of the segment, and may move the rest. Whole blocks go direct if
// the segment asks for that, and ragged ends through the cache, which touches no neighbour.
template <class Call>
bool posix_file::transfer(file_segment rest, std::size_t needed, Call call) {
  const std::size_t end = rest.offset + needed;
  rest.direct = rest.direct && (rest.memory - rest.offset) % block == 0;
  while (rest.offset < end) {
    rest.direct = rest.direct && !direct_refused_ && direct_descriptor() >= 0;
    const std::size_t head = -rest.offset % block;
    const bool direct = rest.direct && head == 0 && rest.size >= block;
    const std::size_t size = direct                     ? rest.size - rest.size % block
                             : rest.direct && head != 0 ? std::min(head, rest.size)
                                                        : rest.size;
    const ssize_t moved = uninterrupted([&] {
      return call(direct ? direct_.load() : cached_.get(), host_pointer(rest.memory), size,
                  static_cast<off_t>(rest.offset));
    });
    if (moved > 0) {
      rest.offset += static_cast<std::size_t>(moved);
      rest.memory += static_cast<std::size_t>(moved);
      rest.size -= static_cast<std::size_t>(moved);
    } else if (moved == 0) {
      refuse_shrunk();
    } else if (direct && errno == EFAULT) {
      rest.direct = false;  // the kernel cannot pin every kind of memory
    } else if (direct && errno == EINVAL) {
      if (policy == caching::direct) refuse_file(EINVAL, path_, no_direct_io);
      direct_refused_ = true;
    } else {
      refuse_file(errno, path_);
    }
  }
  return rest.direct;
}

bool posix_file::read(const file_segment& part) {
  if (!part.padded) return transfer(part, part.size, pread);
  const std::size_t head = part.offset % block;
  const std::size_t whole = divide_up(head + part.size, block) * block;
  return transfer({part.offset - head, part.memory - head, whole, part.direct, true},
                  head + part.size, pread);
}

bool posix_file::write(const file_segment& part) { return transfer(part, part.size, pwrite); }

// Of the ways to ask, only mincore starts no read and sees through overlayfs. The mapping that it
// needs allows no access. For another user's read-only file, Linux always says yes.
bool posix_file::is_cached(std::size_t offset) noexcept {
  void* const page = mmap(nullptr, block, PROT_NONE, MAP_SHARED, cached_.get(),
                          static_cast<off_t>(offset - offset % block));
  if (page == MAP_FAILED) return true;
  unsigned char state = 1;
  mincore(page, block, &state);
  munmap(page, block);
  return (state & 1) != 0;
}

// Seeking asks for the size alone. fstat asks for the times too, for which NFS first writes out all
// the file's dirty pages.
void posix_file::check_reaches(std::size_t end) {
  struct stat facts{};
  if (!shared_) facts.st_size = lseek(cached_.get(), 0, SEEK_END);
  if ((shared_ || facts.st_size < 0) && fstat(cached_.get(), &facts) != 0)
    refuse_file(errno, path_);
  if (std::cmp_less(facts.st_size, end)) refuse_shrunk();
}

void posix_file::refuse_shrunk() const {
  refuse_file(EIO, path_, concat("the file has shrunk since it was opened with ", size_, " bytes"));
}

void posix_file::sync() {
  if (uninterrupted([&] { return fsync(cached_.get()); }) != 0) refuse_file(errno, path_);
}

void posix_file::check_written() {
  const int copy = fcntl(cached_.get(), F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return sync();  // slower, but it needs no descriptor
  if (close(copy) != 0 && errno != EINTR) refuse_file(errno, path_);
}

}  // namespace devbuf::host
