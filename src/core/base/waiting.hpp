// How a thread waits: it spins briefly, then sleeps, and gives up if its caller is cancelled.
#pragma once

#include <chrono>
#include <cstddef>

namespace devbuf {

// Every wait and long copy polls a cancel_token on the calling thread. An override ends the call by
// throwing, as Python's does after Ctrl-C. A token is also the way into the user's code during a
// call: poll() can run signal handlers, and report_progress() a callback.
class cancel_token {
 public:
  virtual void poll() {}

  // A staged transfer also calls this just before it gives each chunk to the GPU.
  virtual void before_chunk() {}

  // A file transfer calls this when it has read or written that many more bytes. An override may
  // run the user's progress callback here, in the middle of the transfer, and may throw.
  virtual void report_progress(std::size_t /*bytes*/) {}

  // A file transfer that has failed or been cancelled calls this before it waits for the disk. It
  // has then finished with the caller's pageable memory.
  virtual void before_draining() noexcept {}
};

// The token for waits that nothing may end early.
inline constinit cancel_token never_cancel;

// The pauses of one thread's polling loop. devbuf's waits poll, because nothing can interrupt a
// thread that blocks inside the driver.
class backoff {
 public:
  explicit backoff(cancel_token& stop) noexcept : stop_(stop) {}

  void pause();
  void reset() noexcept { since_ = {}; }

 private:
  cancel_token& stop_;
  std::chrono::steady_clock::time_point since_;
};

template <class Condition>
void wait_until(cancel_token& stop, Condition met) {
  for (backoff waiting(stop); !met();) waiting.pause();
}

}  // namespace devbuf
