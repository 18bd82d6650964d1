// The cpu back end.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>

#include "core/base/error.hpp"
#include "core/base/pages.hpp"
#include "core/base/tuning.hpp"
#include "core/host_copy/host_executor.hpp"
#include "core/stream/failed_work.hpp"
#include "core/stream/stream.hpp"
#include "host/cgroups.hpp"
#include "host/host_mapping.hpp"
#include "host/system.hpp"
#include "host/system_files.hpp"

namespace devbuf::host {
namespace {

class host_memory final : public memory_owner {
 public:
  explicit host_memory(std::size_t size) : size_(size) {
    const bool large = size >= 2 * huge_page;
    // Direct I/O needs whole pages.
    const auto page = static_cast<std::size_t>(getpagesize());
    void* start = nullptr;
    if ((large && !fits_cgroup(size)) || posix_memalign(&start,
                                                        large          ? huge_page
                                                        : size >= page ? page
                                                                       : cache_line,
                                                        size) != 0) {
      cpu().refuse_allocation(size, memory_kind::pageable);
    }
    bytes_.reset(start);
    if (large) pages.prefer_huge({address_of(start), address_of(start) + size});
    counted_.emplace(cpu().meter(memory_kind::pageable), size);
  }

  ~host_memory() override { failed_work::forget({start(), start() + size_}); }

  address start() const noexcept { return address_of(bytes_.get()); }
  bool allocated_on(int ordinal) const noexcept override { return ordinal == cpu_ordinal; }

 private:
  struct free_bytes {
    void operator()(void* start) const noexcept { std::free(start); }
  };
  const std::size_t size_;
  std::unique_ptr<void, free_bytes> bytes_;
  std::optional<metered> counted_;
};

// A cpu event is always done, because work that has reached a cpu queue is over when the call
// returns. Only jobs are ever pending on a cpu stream.
class cpu_event final : public recycled<cpu_event, event> {
 public:
  explicit cpu_event(free_list<cpu_event>& pool) noexcept : recycled(pool) {}

  std::chrono::steady_clock::time_point time;

  bool done() override { return true; }
  void notify(intrusive_ptr<completion_handler> handler) override { handler->signal(nullptr); }
  double seconds_until(event& later) override {
    return std::chrono::duration<double>(static_cast<cpu_event&>(later).time - time).count();
  }

 private:
  // per_process() gives a forked child a new list before this event joins it. Otherwise the list
  // would be made anew later, and lose or corrupt this event.
  void dispose() noexcept override { per_process<free_list<cpu_event>>().put(this); }
};

// Does each plan at once, on the calling thread and the workers.
class cpu_executor final : public plan_executor {
 public:
  bool execute(tracked_queue& /*on*/, const plan& work, const execution& how) const override {
    if (work.first) execute_on_host(*work.first, how);
    execute_on_host(work, how);
    return false;
  }

  bool runs_promptly(const tracked_queue& /*on*/, request& work) const override {
    std::size_t bytes = 0;
    for (const region& part : work.dsts) bytes += work.size_of(part);
    return bytes <= tuning.loop_bytes_max;
  }
};
constexpr cpu_executor on_cpu;

// Nothing is ever pending on a cpu queue, so it has no state.
class cpu_queue final : public device_queue {
 public:
  explicit cpu_queue(device& where) noexcept : device_queue(where, on_cpu) {}

  stream_handle handle() const noexcept override { return 0; }
  bool capturing() override { return false; }
  bool query() override { return true; }
  intrusive_ptr<event> record_event(bool timing) override {
    intrusive_ptr<cpu_event> point = per_process<free_list<cpu_event>>().take();
    if (timing) point->time = std::chrono::steady_clock::now();
    return point;
  }
  void wait_event(event& point) override { point.synchronize(never_cancel); }
  void add_callback(intrusive_ptr<completion_handler> handler) override {
    handler->signal(nullptr);
  }
  bool synchronize() noexcept override { return true; }
};

// The cpu device's only state is its default stream. Any thread may call.
class cpu_device final : public device {
 public:
  cpu_device() : device(cpu_ordinal) {}

  std::string name() override { return field_in("/proc/cpuinfo", "model name").value_or("CPU"); }

  memory_totals memory_info() override {
    const auto bytes = [](const char* field, int fallback) -> std::size_t {
      const auto text = field_in("/proc/meminfo", field);
      return text ? std::strtoull(text->c_str(), nullptr, 10) * kib
                  : static_cast<std::size_t>(sysconf(fallback) * sysconf(_SC_PAGESIZE));
    };
    const memory_totals allowed = cgroup_memory();
    return {std::min(bytes("MemAvailable", _SC_AVPHYS_PAGES), allowed.free),
            std::min(bytes("MemTotal", _SC_PHYS_PAGES), allowed.total)};
  }

  bool within_limit(std::size_t size) override { return fits_cgroup(size); }

  device_report report() override { return {.kernels = "not used on cpu"}; }
  device_usage stats() override { return {.by_kind = {meter(memory_kind::pageable).read()}}; }
  void trim() override {}

  allocation allocate(memory_kind /*kind*/, std::size_t size, cancel_token& /*stop*/) override {
    if (size == 0) return {};
    auto memory = intrusive_ptr<host_memory>::make(size);
    return {memory->start(), std::move(memory)};
  }

  intrusive_ptr<mapping> reserve(std::size_t size, mapped_for users) override {
    return map_new_pages(*this, size, users);
  }
  intrusive_ptr<mapping> map_shared(int descriptor_number, std::size_t size) override {
    return map_shared_pages(*this, descriptor_number, size);
  }

  intrusive_ptr<device_queue> create_queue(int /*priority*/) override {
    return intrusive_ptr<cpu_queue>::make(*this);
  }
  stream& default_stream() override { return default_stream_; }

 private:
  stream default_stream_{intrusive_ptr<cpu_queue>::make(*this), false};
};

}  // namespace

device& cpu() {
  static auto* const instance = new cpu_device;
  return *instance;
}

}  // namespace devbuf::host
