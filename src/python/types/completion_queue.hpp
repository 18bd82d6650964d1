// How finished work reaches an event loop: a file descriptor that becomes readable.
#pragma once

#include <unordered_map>
#include <vector>

#include "core/stream/stream.hpp"
#include "python/binding/binding.hpp"

namespace devbuf::python {

// One event loop's pending waits, each under a key that the caller chose. Only that loop's thread
// is meant to use it.
struct completion_queue_object : instance {
  static constexpr cls type_id = cls::completion_queue;

  struct wait {
    const char* operation = "await";
    bool is_transfer = false;
    intrusive_ptr<stream> on;
    stream::receipt receipt;
  };

  // Begins a wait by calling `start(wait, handler)` without the GIL. Returns whether the work is
  // over already; if not, peek() will report the key.
  template <class Start>
  bool begin(PyObject* key_object, Start start) {
    const std::size_t key = to_size(key_object, "key");
    const object_guard guard(object());
    intrusive_ptr<completion_handler> handler = handler_for(key);
    wait& pending = waits[key];
    try {
      without_gil([&](cancel_token&) { start(pending, std::move(handler)); });
    } catch (...) {
      waits.erase(key);
      failed_work::note_raised(std::current_exception());
      throw;
    }
    return pending.receipt.over && waits.erase(key) != 0;
  }

  // On return, that wait's transfer leaves its pageable memory alone.
  void cancel(std::size_t key);

  intrusive_ptr<completion_handler> handler_for(std::size_t key) const;

  // A completion_buffer, with its own count since the driver may signal it after the loop has gone.
  intrusive_ptr<ref_counted> buffer;
  std::unordered_map<std::size_t, wait> waits;
  std::vector<std::size_t> peeked;  // the keys of the messages that drop() will take
};

}  // namespace devbuf::python
