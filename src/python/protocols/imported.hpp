// What the protocols fill in when they describe another library's array.
#pragma once

#include <optional>

#include "core/ops/stream_choice.hpp"
#include "python/binding/state.hpp"
#include "python/protocols/held_export.hpp"
#include "python/protocols/type_hints.hpp"

namespace devbuf::python {

// The last answer of current_stream_of(). A batch asks only once, since the
// question is a sixth of the cost of reading a tensor.
struct current_stream {
  const dlpack::exchange_api* api = nullptr;
  int ordinal = cpu_ordinal;
  stream_handle handle = 0;
};

// The stream that will use an array. It must be known while the array is imported, because
// __dlpack__ takes it as an argument.
struct consumer {
  const stream_choice* on = nullptr;  // null if there is no use yet, and so nothing to order
  current_stream* cached = nullptr;   // where to remember the answer; null to ask each time
};

// How to ask which stream an array's producer is using. An Array keeps this and asks at each use,
// since the answer can change.
struct producer_query {
  enum class way : std::uint8_t { none, current_stream, cuda_interface, dlpack };
  way by = way::none;
  const dlpack::exchange_api* exchange = nullptr;  // for current_stream_of()
};

// One import. The caller gives `user` and an empty `array`; the protocol fills in all but `user`.
struct imported {
  view& array;
  const consumer user;
  intrusive_ptr<held_export> owner;
  producer_query query;
  std::optional<stream_handle> producer;  // set only if `user` names a use
  bool ran_its_code = false;              // false for bytes, an ndarray or a plain tensor

  // Forgets what a protocol that declined had filled in.
  void clear() noexcept {
    array.reset();
    owner = {};
    query = {};
    producer.reset();
  }
};

}  // namespace devbuf::python
