// The failures of plain calls that had already returned when their work ran.
// docs/reference/promises.md says who reports them. A stream keeps them here; files and memory keep
// them in failed_work.hpp.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>

#include "core/base/process.hpp"

namespace devbuf {

// A stream's failures are counted, and a wait on the stream acknowledges those that it has raised.
// Every wait notes how many were acknowledged when it began, and fails if there are more by its
// end. So waits that overlap all fail, and looking at a failure never takes it from anyone else.
//
// Workers add and any thread asks. `lock_` guards every field, but reading a count needs no lock.
class deferred_error : immovable {
 public:
  using count = std::uint64_t;

  struct report {
    std::exception_ptr problem;  // the latest failure; null if there is none to report
    count upto = 0;              // what to acknowledge once it has been raised
  };

  // Prints a failure that nobody has been told of, unless a file can still raise it.
  ~deferred_error();

  // Only the job at the head of the stream's queue may call next_number() and add().
  count next_number() const noexcept { return failures_ + 1; }
  void add(std::exception_ptr problem) noexcept;

  count acknowledged() const noexcept { return acknowledged_; }
  bool pending() const noexcept { return failures_ != acknowledged_; }
  report since(count known) noexcept;
  void acknowledge(const report& raised) noexcept;

  // For a wait on the stream: acknowledges and throws, if there is a failure after the known ones.
  void raise_since(count known);

 private:
  spin_lock lock_;
  std::exception_ptr problem_;
  std::atomic<count> failures_{0};
  std::atomic<count> acknowledged_{0};
};

}  // namespace devbuf
