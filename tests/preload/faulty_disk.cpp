// Preloaded to make the files under one folder behave like those of a slow, failing or limited file
// system, and to count what is done to them. support/disk.py has the controls.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstring>

// Python reads and writes these by ctypes, in this order.
struct disk_state {
  using number = std::atomic<long>;
  number short_calls, interruptions, no_reserving, no_mapping, no_direct_open, no_direct_calls;
  number no_resizing;
  number stalled;
  number one_inode;           // all files report the same inode number
  number fail_at, fail_with;  // a call's number, and its errno; or 0, to kill the process
  number calls, reads, writes, bytes_read, bytes_written, direct_bytes, status_calls, in_flight;
  char folder[512];
  char log[4096];  // a letter for each call but reads and writes
};
constinit disk_state disk{};

namespace {

#define NEXT(name) reinterpret_cast<decltype(&::name)>(dlsym(RTLD_NEXT, #name))

bool watched(const char* path) {
  return disk.folder[0] != 0 && std::strncmp(path, disk.folder, std::strlen(disk.folder)) == 0;
}

bool watched(int descriptor) {
  if (disk.folder[0] == 0 || descriptor < 0) return false;
  std::array<char, 32> link{};
  std::array<char, 1024> path{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", descriptor);
  return readlink(link.data(), path.data(), path.size() - 1) > 0 && watched(path.data());
}

int refuse(long number) {
  errno = static_cast<int>(number);
  return -1;
}

// Counts a call, and returns whether it is the one to fail.
bool fails() {
  if (++disk.calls != disk.fail_at) return false;
  if (disk.fail_with == 0) kill(getpid(), SIGKILL);
  return true;
}

bool fails(char letter) {
  const std::size_t length = std::strlen(disk.log);
  if (length + 1 < sizeof disk.log) disk.log[length] = letter;
  return fails();
}

template <class Call>
ssize_t transfer(int descriptor, std::size_t size, bool writing, Call call) {
  if (!watched(descriptor)) return call(size);
  const long number = ++(writing ? disk.writes : disk.reads);
  const bool direct = (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0;
  if (direct && disk.no_direct_calls != 0) return refuse(EINVAL);
  if (disk.interruptions != 0 && number % 3 == 1) return refuse(EINTR);
  ++disk.in_flight;
  while (disk.stalled != 0) usleep(500);
  --disk.in_flight;
  if (fails()) return refuse(disk.fail_with);
  const auto unit = static_cast<std::size_t>(direct ? getpagesize() : 1);
  const ssize_t moved =
      call(disk.short_calls != 0 ? std::min(size, (size / unit / 2 + 1) * unit) : size);
  if (moved > 0) (writing ? disk.bytes_written : disk.bytes_read) += moved;
  if (moved > 0 && direct) disk.direct_bytes += moved;
  return moved;
}

int report_status(int descriptor, struct stat64& facts, int result) {
  if (result != 0 || !watched(descriptor)) return result;
  ++disk.status_calls;
  if (disk.one_inode != 0) facts.st_ino = 1;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

disk_state* faulty_disk() { return &disk; }

ssize_t pread64(int descriptor, void* bytes, std::size_t size, off64_t offset) {
  static auto* const next = NEXT(pread64);
  return transfer(descriptor, size, false,
                  [&](std::size_t most) { return next(descriptor, bytes, most, offset); });
}

ssize_t pwrite64(int descriptor, const void* bytes, std::size_t size, off64_t offset) {
  static auto* const next = NEXT(pwrite64);
  return transfer(descriptor, size, true,
                  [&](std::size_t most) { return next(descriptor, bytes, most, offset); });
}

int open64(const char* path, int flags, ...) {  // NOLINT(modernize-avoid-variadic-functions)
  va_list rest;
  va_start(rest, flags);
  const bool creates = (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  if ((flags & O_DIRECT) != 0 && disk.no_direct_open != 0) return refuse(EINVAL);
  if (creates && watched(path) && fails('c')) return refuse(disk.fail_with);
  return NEXT(open64)(path, flags, mode);
}

int fallocate64(int descriptor, int mode, off64_t offset, off64_t size) {
  if (watched(descriptor) && disk.no_reserving != 0) return refuse(EOPNOTSUPP);
  if (watched(descriptor) && fails('a')) return refuse(disk.fail_with);
  return NEXT(fallocate64)(descriptor, mode, offset, size);
}

int ftruncate64(int descriptor, off64_t size) noexcept {
  if (watched(descriptor) && disk.no_resizing != 0) return refuse(EOPNOTSUPP);
  return NEXT(ftruncate64)(descriptor, size);
}

int fstat64(int descriptor, struct stat64* facts) noexcept {
  const auto result = static_cast<int>(syscall(SYS_fstat, descriptor, facts));
  return report_status(descriptor, *facts, result);
}

// This is fstat in what was built with a glibc before 2.33, as the wheel is.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
int __fxstat64(int /*version*/, int descriptor, struct stat64* facts) noexcept {
  return fstat64(descriptor, facts);
}

void* mmap64(void* start, std::size_t size, int access, int flags, int descriptor,
             off64_t offset) noexcept {
  if (disk.no_mapping == 0 || !watched(descriptor))
    return mmap(start, size, access, flags, descriptor, offset);
  errno = ENODEV;
  return MAP_FAILED;
}

int fsync(int descriptor) {
  if (watched(descriptor) && fails('s')) return refuse(disk.fail_with);
  return NEXT(fsync)(descriptor);
}

int rename(const char* from, const char* to) noexcept {
  if (watched(to) && fails('r')) return refuse(disk.fail_with);
  return NEXT(rename)(from, to);
}

int unlink(const char* path) noexcept {
  if (watched(path) && fails('u')) return refuse(disk.fail_with);
  return NEXT(unlink)(path);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
