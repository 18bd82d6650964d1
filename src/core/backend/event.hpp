// A point in a stream's work, and the way to be told when it has been reached.
#pragma once

#include <exception>

#include "core/base/ref_counted.hpp"
#include "core/base/waiting.hpp"

namespace devbuf {

// A handler is signalled once, when some work is over. That can happen on any thread, even inside a
// driver callback, so signal() must not call CUDA or Python, and must not wait.
class completion_handler : public ref_counted {
 public:
  // `problem` is null if the work succeeded.
  virtual void signal(const std::exception_ptr& problem) noexcept = 0;
};

// A CUDA event, its counterpart on cpu, or a job. Any thread may call, without the GIL.
class event : public ref_counted {
 public:
  // Throws if the work before the event failed.
  virtual bool done() = 0;
  virtual void notify(intrusive_ptr<completion_handler> handler) = 0;

  // Whether this is a CUDA event, which a GPU stream can wait for without the host's help.
  virtual bool on_device() const noexcept { return false; }

  // Both events must have been recorded with timing on one device, and be done.
  virtual double seconds_until(event& /*later*/) { return 0; }

  void synchronize(cancel_token& stop) {
    wait_until(stop, [this] { return done(); });
  }
};

}  // namespace devbuf
