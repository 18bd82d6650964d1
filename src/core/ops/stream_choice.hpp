// Finds the stream that a caller means.
#pragma once

#include <optional>

#include "core/backend/platform.hpp"
#include "core/stream/stream.hpp"

namespace devbuf {

// A `stream=` argument: a stream object, a bare CUstream, or neither. A handle is looked up only
// when it is used, since that calls the driver and so needs the GIL released. It owns nothing.
struct stream_choice {
  stream* known = nullptr;
  std::optional<stream_handle> handle;
  // The device of a default handle, if the caller or the stream object named one.
  int ordinal = cpu_ordinal;

  bool given() const noexcept { return known || handle; }

  // With nothing given, this is the legacy default stream. A default handle that names no device
  // takes `fallback`, or else the thread's current GPU.
  intrusive_ptr<stream> resolve(int fallback = cpu_ordinal) const;

  // Like resolve(), for waits. Calls on a default handle that names no device ran on their
  // operands' GPUs, so the result is first put behind that handle's work on every other GPU.
  intrusive_ptr<stream> resolve_all(cancel_token& stop, int fallback = cpu_ordinal) const;

  // Puts later work on this stream behind the work that is now on `earlier`.
  void wait_for(const stream_choice& earlier, cancel_token& stop) const;

  // The ordinal of the stream's device. The choice must come from a bound_stream. A default handle
  // with no device gives the thread's current GPU.
  int home_ordinal() const;

  // Throws a ValueError if the stream is on another device.
  void check_belongs_to(const device& asked) const;

  // Returns the handle for another library's use, having made the stream external.
  stream_handle give_out(cancel_token& stop) const;
};

// A stream_choice that owns its stream, as Python's Stream and C's devbuf_stream do. It never
// changes, so threads may share it.
struct bound_stream {
  stream_choice choice;
  intrusive_ptr<stream> owner;  // what choice.known points to

  static bound_stream create(device& where, int priority = 0);

  // Looks a handle up once, if it will always mean the same stream. `asked` is the device that the
  // caller named, or null.
  static bound_stream wrap(stream_choice given, const device* asked);
};

// Refuses the numbers that cannot be handles. The driver would crash on them.
stream_handle check_handle(stream_handle handle);

// Refuses a cpu stream for memory of the GPU `ordinal`. It does not call the driver.
void check_stream_reaches(const stream_choice& choice, int ordinal);

// Puts later work on `waiter` behind the work that is now on `earlier`.
void put_behind(stream& waiter, stream& earlier, cancel_token& stop);

}  // namespace devbuf
