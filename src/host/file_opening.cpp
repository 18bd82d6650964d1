// Opens a path or a caller's descriptor, by the rules of Buffer.open.
#include <fcntl.h>

#include "core/base/error.hpp"
#include "host/posix_file.hpp"
#include "host/system.hpp"

namespace devbuf::host {
namespace {

bool sets_size(file_mode mode) noexcept {
  return mode == file_mode::replace || mode == file_mode::create;
}

int access_for(file_mode mode) noexcept { return mode == file_mode::read ? O_RDONLY : O_RDWR; }

template <class... Parts>
[[noreturn]] void refuse_opening(const file_options& how, const Parts&... parts) {
  fail(failure::value, "'", how.path, "' ", parts...);
}

void check_size(const file_options& how, std::size_t size) {
  if (size >= file_address_range::size)
    refuse_opening(how, "would have ", size, " bytes, and the most is ",
                   file_address_range::size - 1);
}

struct stat check_regular(int number, const file_options& how) {
  struct stat facts{};
  if (fstat(number, &facts) != 0) refuse_file(errno, how.path);
  if (S_ISDIR(facts.st_mode)) refuse_file(EISDIR, how.path);
  if (!S_ISREG(facts.st_mode))
    refuse_opening(how, "is a pipe, a socket or a device; read it into a Buffer with readinto()");
  return facts;
}

descriptor open_path(const file_options& how, bool& created) {
  const auto attempt = [&](int flags) {
    // Without O_NONBLOCK, opening a pipe would wait for its other end.
    flags |= access_for(how.mode) | O_CLOEXEC | O_NOCTTY | O_NONBLOCK;
    // O_NONBLOCK also makes open fail while another process has a lease, so wait for that here.
    int number = -1;
    wait_until(*how.stop, [&] {
      number = uninterrupted([&] { return open(how.path.c_str(), flags, 0666); });
      return number >= 0 || errno != EWOULDBLOCK;
    });
    return descriptor(number);
  };
  descriptor opened = attempt(sets_size(how.mode) ? O_CREAT | O_EXCL : 0);
  created = opened && sets_size(how.mode);
  if (!opened && errno == EEXIST && how.mode == file_mode::replace) opened = attempt(O_CREAT);
  if (!opened) refuse_file(errno, how.path);
  fcntl(opened.get(), F_SETFL, 0);
  return opened;
}

descriptor open_descriptor(int theirs, const file_options& how, bool& shared) {
  check_regular(theirs, how);
  const int flags = fcntl(theirs, F_GETFL);
  const bool reading = how.mode == file_mode::read;
  if (how.mode == file_mode::create)
    refuse_opening(how, "is open already, so mode 'x' cannot create it");
  if ((flags & O_APPEND) != 0)
    refuse_opening(how,
                   "is open for appending, where writes ignore their offset; open it as 'r+b'");
  if ((flags & O_ACCMODE) == (reading ? O_WRONLY : O_RDONLY))
    refuse_opening(how, "is not open for ", reading ? "reading" : "writing");
  if (descriptor own = reopen(theirs, access_for(how.mode))) return own;
  // The process may not have the right to open what it was handed. A copy shares the flags, which
  // we then never change.
  if ((flags & O_DIRECT) != 0) refuse_file(errno, how.path);
  descriptor copy(fcntl(theirs, F_DUPFD_CLOEXEC, 0));
  if (!copy) refuse_file(errno, how.path);
  shared = true;
  return copy;
}

intrusive_ptr<open_file> prepare(descriptor opened, bool shared, const file_options& how) {
  const struct stat facts = check_regular(opened.get(), how);
  auto file = intrusive_ptr<posix_file>::make(std::move(opened), shared, facts, how);
  if (how.policy == caching::direct) file->require_direct();
  const auto present = static_cast<std::size_t>(facts.st_size);
  const std::size_t size = how.size.value_or(present);
  check_size(how, size);
  if (!sets_size(how.mode)) {
    if (size > present) refuse_opening(how, "has ", present, " bytes, but nbytes is ", size);
    file->use_first(size);
    return file;
  }
  if (file->was_open()) {
    refuse_opening(how,
                   "is open in another Buffer, whose bytes mode 'w' would destroy; close that "
                   "one and its views, or write a new file and rename it");
  }
  file->empty_and_reserve(facts, size);
  return file;
}

}  // namespace

intrusive_ptr<open_file> open_for_buffer(const file_options& how) {
  if (sets_size(how.mode) && !how.size)
    fail(failure::value, "modes 'w' and 'x' need nbytes, since a Buffer cannot grow");
  if (how.descriptor) {
    bool shared = false;
    descriptor opened = open_descriptor(*how.descriptor, how, shared);
    return prepare(std::move(opened), shared, how);
  }
  bool created = false;
  descriptor opened = open_path(how, created);
  try {
    return prepare(std::move(opened), false, how);
  } catch (...) {
    if (created) unlink(how.path.c_str());
    throw;
  }
}

}  // namespace devbuf::host
