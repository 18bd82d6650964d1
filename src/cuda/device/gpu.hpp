// One GPU, as the core's device.
#pragma once

#include <atomic>
#include <mutex>

#include "core/stream/stream.hpp"
#include "cuda/resources/gpu_resources.hpp"

namespace devbuf::cuda {

// Naming a GPU costs nothing: it gets a context, and all that needs one, on first use. Any thread
// may call. `opening_` lets only one of them open it.
class gpu final : public cuda_device {
 public:
  explicit gpu(int number) noexcept : cuda_device(number) {}

  gpu_resources& open() override { return opened(); }

  std::string name() override;
  memory_totals memory_info() override;
  device_report report() override;
  device_usage stats() override;
  void trim() override;
  void open_to_peers() override { open().pool.open_to_peers(); }
  gpu_uuid uuid() override;
  int numa_node() override { return open().ctx.numa_node; }
  allocation allocate(memory_kind kind, std::size_t size, cancel_token& stop) override;
  intrusive_ptr<mapping> reserve(std::size_t size, mapped_for users) override;
  intrusive_ptr<mapping> map_shared(int descriptor_number, std::size_t size) override;
  void advise(extent managed, const managed_advice& advice) override;
  void synchronize(cancel_token& stop) override;
  intrusive_ptr<device_queue> create_queue(int priority) override;
  stream& default_stream() override { return *opened().legacy; }
  bool other_context_is_current() override;
  intrusive_ptr<event> record_in_other_context(stream_handle handle) override;

 private:
  struct open_state : gpu_resources {
    explicit open_state(device& where);
    intrusive_ptr<stream> legacy;
  };

  open_state& opened() {
    open_state* const state = state_.load(std::memory_order_acquire);
    return state ? *state : open_first();
  }
  open_state& open_first();

  std::atomic<open_state*> state_{nullptr};
  std::mutex opening_;
};

}  // namespace devbuf::cuda
