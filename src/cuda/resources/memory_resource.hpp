// The ways to get a GPU's memory from the driver. Allocators and arenas sit on top of these.
#pragma once

#include <mutex>

#include "core/backend/device.hpp"
#include "cuda/driver/context.hpp"

namespace devbuf::cuda {

// Any thread may call, inside a relaxed_capture_scope.
class memory_resource : immovable {
 public:
  // The result starts at 0 if there is not enough memory. Only deallocate() uses its `owner`.
  virtual allocation allocate(std::size_t size) = 0;
  virtual void deallocate(const allocation& memory) = 0;

  // Whether deallocate() is sure not to wait for the device.
  virtual bool frees_at_once() const noexcept { return false; }

  // The alignment that an allocation of this size needs and the resource does not give, or else 0.
  virtual std::size_t missing_alignment(std::size_t /*size*/) const noexcept { return 0; }

 protected:
  explicit memory_resource(const context& owner_context) noexcept : context_(owner_context) {}
  ~memory_resource() = default;

  const context& context_;
};

// Device memory, on a GPU without pools.
class plain_resource final : public memory_resource {
 public:
  explicit plain_resource(const context& owner_context) noexcept : memory_resource(owner_context) {}
  allocation allocate(std::size_t size) override;
  void deallocate(const allocation& memory) override { driver.free(memory.start); }
};

// Device memory from a pool of the driver's. `opening_` guards the pool's creation and access.
class pool_resource final : public memory_resource {
 public:
  pool_resource(const context& owner_context, device& home) noexcept
      : memory_resource(owner_context), home_(home) {}
  allocation allocate(std::size_t size) override;
  void deallocate(const allocation& memory) override;
  bool frees_at_once() const noexcept override { return true; }

  // See device::open_to_peers. Unlike the rest, this needs no relaxed_capture_scope.
  void open_to_peers();

 private:
  void open();

  device& home_;
  std::mutex opening_;
  CUmemoryPool pool_ = nullptr;
  CUstream stream_ = nullptr;  // only allocates and frees, so waiting for it takes no time
};

class managed_resource final : public memory_resource {
 public:
  explicit managed_resource(const context& owner_context) noexcept
      : memory_resource(owner_context) {}
  allocation allocate(std::size_t size) override;
  void deallocate(const allocation& memory) override { driver.free(memory.start); }
};

// Pinned memory, on the GPU's NUMA node if that has room.
class pinned_resource final : public memory_resource {
 public:
  explicit pinned_resource(const context& owner_context) noexcept
      : memory_resource(owner_context) {}
  allocation allocate(std::size_t size) override;
  void deallocate(const allocation& memory) override;
  std::size_t missing_alignment(std::size_t size) const noexcept override;

 private:
  allocation try_registering(std::size_t size) const;
};

}  // namespace devbuf::cuda
