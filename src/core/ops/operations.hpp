// The operations, as the Python and C fronts call them once the operands are read and checked.
// Start reading here. A plain call takes the first of four paths that suits it:
//
//   inline   A small fill or copy of pageable memory is done at once, with the GIL held.
//   asked    Likewise without a stream, once the driver has said that the memory is pageable.
//   direct   A fill or copy on a given stream that is one driver call needs no request or plan.
//   planned  Anything else becomes a request, which is located, ordered, planned and executed.
//
// Two kinds of call have a path of their own:
//
//   asynchronous  An aio transfer is queued if that is sure to be quick, and is otherwise a job.
//   prepared      A Batch replays the plan that it made once. See prepared_batch.hpp.
//
// A checksum takes the planned path, by way of checksums.hpp.
#pragma once

#include <mutex>

#include "core/ops/stream_choice.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// The inline path, for calls that take less time than releasing the GIL would. Only the Python
// front tries it. These functions never wait or call the driver, and return false, having done
// nothing, if the call needs another path.
bool try_fill_inline(const view& dst, const pattern& value, const stream_choice& choice) noexcept;
bool try_copy_inline(const view& dst, const view& src, const stream_choice& choice) noexcept;

// The functions from here on need the GIL released. Without a stream, the work is over on return.

// Fills and copies take the direct or the asked path if they can, and otherwise the planned one.
void perform_fill(operand& dst, const pattern& value, const stream_choice& choice,
                  cancel_token& stop);
void perform_copy(operand& dst, operand& src, const stream_choice& choice, cancel_token& stop);

// The planned path.
void perform_cast(const operand& dst, const operand& src, conversion cast,
                  const stream_choice& choice, cancel_token& stop);
void perform(request& work, const stream_choice& choice, cancel_token& stop);

// The stream of a Reader or a Writer that was given none: a cpu stream until a transfer involves
// GPU memory, and from then on a stream of that GPU. It is used without the GIL, under `mutex_`.
class private_stream {
 public:
  intrusive_ptr<stream> on(int ordinal) {
    const std::scoped_lock guard(mutex_);
    if (stream_ && (ordinal == cpu_ordinal || stream_->home.ordinal != cpu_ordinal)) return stream_;
    intrusive_ptr<stream> next = stream::create(device_at(ordinal));
    if (stream_) put_behind(*next, *stream_, never_cancel);
    return stream_ = std::move(next);
  }

 private:
  std::mutex mutex_;
  intrusive_ptr<stream> stream_;
};

struct started_transfer {
  intrusive_ptr<stream> on;
  stream::receipt receipt;
};

// The asynchronous path. It never waits for the stream. `own` serves if the choice names none. A
// transfer of no bytes is over at once.
started_transfer start_transfer(request& work, std::size_t bytes, const stream_choice& choice,
                                private_stream* own, intrusive_ptr<completion_handler> handler);

}  // namespace devbuf
