// Launches a kernel, with the pinned memory from which it reads its tiles or indices.
#pragma once

#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

// One launch's table, which may be empty. It is leased from the table arena, and the stream holds
// it afterwards. A launch that is captured or recorded gets an allocation instead, since it could
// keep a lease for ever.
class table : immovable {
 public:
  table(const target& on, std::size_t size) : on_(on) {
    if (size == 0) return;
    memory_ = on.how.captured || on.into
                  ? on.gpu.home.allocate(memory_kind::pinned, size, on.how.stop)
                  : arena_client(on.gpu.tables, on.queue).lease(size, on.how.stop);
    if (on.how.captured) on.queue.hold(memory_.owner, true);
    if (on.into) on.into->hold(memory_.owner);
  }

  address start() const noexcept { return memory_.start; }

  template <class Args>
  void launch(kernels::grid size, const Args& args, std::size_t bytes,
              route taken = route::kernel) {
    if (on_.into) [[unlikely]] {
      return on_.into->add(taken, bytes, [&set = on_.gpu.kernels, size, args](CUstream raw) {
        set.launch(raw, size, args);
      });
    }
    on_.gpu.kernels.launch(on_.raw, size, args);
    on_.how.count(taken, bytes);
    if (memory_.owner && !on_.how.captured) on_.hold(std::move(memory_.owner));
  }

 private:
  const target& on_;
  allocation memory_;
};

}  // namespace devbuf::cuda
