// One fill or one copy. Where that is a single driver call, it is made without a request or a plan.
#pragma once

#include <optional>

#include "core/dispatch.hpp"

namespace devbuf {

struct operand {
  const view* array = nullptr;
  shared<owner> keep;  // as for request::add
  std::optional<stream_handle> producer;

  // A hold that nothing else shares moves into the request, which saves two atomic operations.
  void add_to(request& work, role side) {
    const bool alone = keep && keep->use_count() == 1 && array->nbytes != 0;
    work.add(side, *array, alone ? nullptr : keep.get());
    if (alone) work.regions(side).back().keep = std::move(keep);
    if (producer) work.add_producer(side, *producer);
  }
};

// The operands have been checked. As with perform(), no stream means finished on return.
void perform_fill(operand& dst, const pattern& value, const stream_choice& choice,
                  interrupter& stop);
void perform_copy(operand& dst, operand& src, const stream_choice& choice, interrupter& stop);

}  // namespace devbuf
