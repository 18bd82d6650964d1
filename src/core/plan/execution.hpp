// The circumstances of one call, which every step that carries out its plan needs to know.
#pragma once

#include <cstddef>

#include "core/base/waiting.hpp"
#include "core/plan/observer.hpp"

namespace devbuf {

struct execution {
  cancel_token& stop;
  observation* seen = nullptr;  // null unless calls are being watched
  bool captured = false;        // the work goes into a CUDA graph
  bool warm = false;            // see request::warm

  void count(route taken, std::size_t bytes) const noexcept {
    if (seen) [[unlikely]]
      seen->count(taken, bytes);
  }
};

}  // namespace devbuf
