// Stream and Event, and every `stream=` argument.
#pragma once

#include "core/ops/stream_choice.hpp"
#include "python/binding/binding.hpp"

namespace devbuf::python {

// A Stream never changes once it is made.
struct stream_object : instance, bound_stream {
  static constexpr cls type_id = cls::stream;
  ref foreign;  // the object that owns a wrapped handle

  void bind(bound_stream bound) noexcept { static_cast<bound_stream&>(*this) = std::move(bound); }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(foreign.get());
    return 0;
  }
};

// An Event never changes once it is made.
struct event_object : instance {
  static constexpr cls type_id = cls::event;
  dependency recorded;
  bool timing = false;
};

stream_choice read_foreign_stream(state& module, PyObject* object);

// Reads a `stream=` argument. The result borrows from the object.
[[gnu::always_inline]] inline stream_choice read_stream(state& module, PyObject* object) {
  if (object == Py_None) return {};
  const auto* const ours = as_if<stream_object>(module, object);
  return ours ? ours->choice : read_foreign_stream(module, object);
}

}  // namespace devbuf::python
