// Memory that other libraries may have queued work on.
#pragma once

#include <atomic>

#include "core/backend/device.hpp"
#include "core/base/deferred_release.hpp"
#include "core/base/process.hpp"

namespace devbuf {

// devbuf has no hold for another library's work. So memory that was exported outlives its last
// reference, until the legacy default stream has finished the work that it had at that moment. Any
// thread may call; the only state is one atomic flag.
class exportable : public memory_owner {
 public:
  void note_export() noexcept final { exported_.store(true, std::memory_order_relaxed); }

 protected:
  explicit exportable(device& home) noexcept : home_(home) {}

  // Called once nothing uses the memory. Like dispose(), it must not call the driver or Python.
  virtual void unused() noexcept = 0;

 private:
  // Asks the legacy stream, which dispose() may not do, and gives it a hold if it is busy.
  struct legacy_wait final : deferred_release {
    explicit legacy_wait(exportable& subject) noexcept : memory(subject) {}
    void clean_up() noexcept override;
    exportable& memory;
  };

  void dispose() noexcept final;

  device& home_;
  const unsigned generation_ = this_generation();
  std::atomic<bool> exported_{false};
  legacy_wait wait_{*this};
};

}  // namespace devbuf
