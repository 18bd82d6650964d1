// Private streams that devbuf borrows for its own work, since creating one can wait for the GPU.
#pragma once

#include "core/base/free_list.hpp"
#include "core/stream/tracked_queue.hpp"

namespace devbuf {

// The loan of a stream, which goes back to its device's pool with the last reference. It is never
// destroyed. It never has jobs, so it is only a tracked_queue. Only the borrower queues work on it,
// though the reaper may retire its holds.
class pooled_stream final : public recycled<pooled_stream> {
 public:
  static intrusive_ptr<pooled_stream> borrow(device& where) {
    return where.spare_streams.take(where);
  }

  pooled_stream(free_list<pooled_stream>& pool, device& where)
      : recycled(pool), queue_(intrusive_ptr<tracked_queue>::make(where.create_queue(0), false)) {}

  tracked_queue& queue() const noexcept { return *queue_; }

 private:
  intrusive_ptr<tracked_queue> queue_;
};

// A pooled stream that is borrowed on first need and then kept. Any thread may call.
class reserved_stream : immovable {
 public:
  ~reserved_stream() { intrusive_ptr<pooled_stream>::adopt(stream_); }

  intrusive_ptr<pooled_stream> get(device& where) {
    if (!stream_) {
      intrusive_ptr<pooled_stream> borrowed = pooled_stream::borrow(where);
      pooled_stream* none = nullptr;
      if (stream_.compare_exchange_strong(none, borrowed.get())) borrowed.detach();
    }
    return intrusive_ptr<pooled_stream>::retain(stream_);
  }

 private:
  std::atomic<pooled_stream*> stream_{nullptr};
};

}  // namespace devbuf
