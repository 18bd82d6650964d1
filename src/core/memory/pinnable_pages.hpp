// Prepares new host memory, so that the driver can pin it quickly.
#pragma once

#include "core/backend/platform.hpp"
#include "core/base/tuning.hpp"
#include "core/base/workers.hpp"
#include "core/memory/mapping.hpp"

namespace devbuf {

// A shared mapping whose pages are all there, on that NUMA node if it has room. The driver would
// fault in small pages on one thread, which is most of the cost of pinning.
inline intrusive_ptr<mapping> pinnable_pages(std::size_t size, mapped_for users, int node,
                                             cancel_token& stop) {
  intrusive_ptr<mapping> fresh = back_ends.cpu().reserve(size, users);
  const extent bytes = fresh->bytes();
  numa::prefer_for(bytes, node);
  parallel_for(bytes.size(), round_up(tuning.registered_grain, huge_page), stop,
               [&](std::size_t begin, std::size_t end) {
                 pages.populate_shared({bytes.low + begin, bytes.low + end});
               });
  return fresh;
}

}  // namespace devbuf
