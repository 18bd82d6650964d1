// What a back end provides for each of its devices: memory, and queues to run work on.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <optional>
#include <string>

#include "core/array/memory_kind.hpp"
#include "core/backend/event.hpp"
#include "core/base/address.hpp"
#include "core/base/error.hpp"
#include "core/base/free_list.hpp"
#include "core/base/pages.hpp"
#include "core/base/usage.hpp"
#include "core/base/waiting.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

class device_queue;
class mapping;
class side_stream;
class stream;

// Memory that stays valid for as long as `owner` is held.
struct allocation {
  address start = 0;
  intrusive_ptr<memory_owner> owner;
};

struct memory_totals {
  std::size_t free;
  std::size_t total;
};

inline constexpr std::size_t allocated_kinds = 4;  // pageable, pinned, managed and device

struct device_usage {
  std::array<usage, allocated_kinds> by_kind;
  usage staging;  // with the kernels' tables
  usage scratch;
};

// Which processes can reach a mapping's pages.
enum class mapped_for : std::uint8_t { this_process, forked_children, any_process };

// A UUID means the same GPU in every process, as an ordinal does not.
using gpu_uuid = std::array<char, 16>;

// What Buffer.advise changes about managed memory.
struct managed_advice {
  std::optional<bool> read_mostly;
  std::optional<int> preferred;  // an ordinal
  bool forgets_preferred = false;
};

// What `python -m devbuf` prints about a device.
struct device_report {
  int driver_version = 0;
  std::string kernels;  // which kind was loaded, or why none was
};

// The cpu or one GPU. It lives as long as the process. Any thread may call, without the GIL; each
// back end does its own locking.
class device : immovable {
 public:
  const int ordinal;
  free_list<side_stream> spare_streams;  // for side_stream::borrow

  virtual std::string name() = 0;
  virtual memory_totals memory_info() = 0;
  virtual device_report report() = 0;
  virtual device_usage stats() = 0;
  virtual void trim() = 0;

  usage_meter& meter(memory_kind kind) noexcept { return meters_[static_cast<std::size_t>(kind)]; }

  // For the cpu: whether a container's limit leaves room for so many more bytes. The system would
  // allocate them anyway, and kill the process as they were touched.
  virtual bool within_limit(std::size_t /*size*/) { return true; }

  // Memory from a pool is closed to other GPUs, whatever peer access a library has enabled. Opening
  // it makes each allocation slower, so that is left until some of it is exported.
  std::atomic<bool> closed_to_peers{false};
  virtual void open_to_peers() {}

  virtual gpu_uuid uuid() { return {}; }
  virtual int numa_node() { return no_node; }

  // Returns memory with no work pending on it, so any stream may use it at once.
  virtual allocation allocate(memory_kind kind, std::size_t size, cancel_token& stop) = 0;

  // Addresses for at least `size` bytes of this device's own memory, which may have no pages yet.
  virtual intrusive_ptr<mapping> reserve(std::size_t size, mapped_for users) = 0;

  // Maps the pages that another process has shared. `size` is that of its mapping.
  virtual intrusive_ptr<mapping> map_shared(int descriptor_number, std::size_t size) = 0;

  virtual void advise(extent /*managed*/, const managed_advice& /*advice*/) {}

  // Waits for all that is on the device's queues, other libraries' work included.
  virtual void synchronize(cancel_token& /*stop*/) {}

  // A lower number means a higher priority.
  virtual intrusive_ptr<device_queue> create_queue(int priority) = 0;

  // Where calls without a stream run. On a GPU it is the legacy default stream.
  virtual stream& default_stream() = 0;

  // Whether a context of this GPU other than the primary one, such as a green one, is current. A
  // default handle then means that context's stream, and not devbuf's.
  virtual bool other_context_is_current() { return false; }

  // While other_context_is_current(), records an event on that context's stream for the handle.
  virtual intrusive_ptr<event> record_in_other_context(stream_handle /*handle*/) { return {}; }

  [[noreturn]] void refuse_allocation(std::size_t size, memory_kind kind) const {
    fail(failure::memory, "out of memory for ", size, " bytes of ", kind_name(kind), " memory on ",
         device_label(ordinal), "; free other buffers, or empty other libraries' caches");
  }

 protected:
  explicit device(int number) noexcept : ordinal(number) {}
  ~device() = default;

 private:
  std::array<usage_meter, allocated_kinds> meters_;
};

}  // namespace devbuf
