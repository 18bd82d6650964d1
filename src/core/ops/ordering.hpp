// Puts the use of some memory behind the work that is pending on it. The GIL must be released.
#pragma once

#include <optional>

#include "core/ops/stream_choice.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// Orders a located request that has no stream, and will run on the device `ordinal`. Waits for
// devbuf's queued work on its bytes, and lists the legacy default stream of every other GPU that is
// involved as a producer.
void order_without_stream(request& work, int ordinal, cancel_token& stop);

// Before a located array is exported: makes `consumer` wait for devbuf's queued work on its bytes,
// and for its producer's stream. With no consumer, the calling thread waits. Returns whether the
// consumer now has such work ahead of it.
bool order_export(const view& array, std::optional<stream_handle> producer, stream* consumer,
                  cancel_token& stop);

// Like order_export(), for an operand that an extension will use on the stream `user`. `tracked`
// says that it is a Buffer or an Array, so that devbuf's own queued work counts. If `user` is
// capturing, nothing is ordered. A producer that is capturing cannot be waited for: it is refused
// if there is a `user`, and otherwise skipped.
void order_use(const view& array, std::optional<stream_handle> producer, bool tracked,
               const stream_choice& user, cancel_token& stop);

}  // namespace devbuf
