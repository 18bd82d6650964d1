#include "cuda/device/gpu.hpp"

#include <unistd.h>

#include <array>
#include <bit>
#include <memory>
#include <thread>

#include "core/base/deferred_release.hpp"
#include "core/stream/pending_search.hpp"
#include "cuda/device/gpu_stream.hpp"
#include "cuda/resources/virtual_memory.hpp"
#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {
namespace {

std::size_t host_memory_size() noexcept {
  static const auto size =
      static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return size;
}

}  // namespace

gpu::open_state::open_state(device& where)
    : gpu_resources(where), legacy(borrow_stream(*this, legacy_handle)) {}

gpu::open_state& gpu::open_first() {
  back_ends.gpus();  // refuses after a fork
  const std::scoped_lock guard(opening_);
  if (!state_) state_ = new open_state(*this);
  return *state_;
}

std::string gpu::name() {
  back_ends.gpus();
  CUdevice handle = 0;
  driver.device_get(&handle, ordinal);
  std::array<char, 256> text{};
  driver.device_name(text.data(), static_cast<int>(text.size() - 1), handle);
  return text.data();
}

memory_totals gpu::memory_info() {
  const relaxed_capture_scope scope(open().ctx);
  memory_totals totals{};
  driver.memory_info(&totals.free, &totals.total);
  return totals;
}

gpu_uuid gpu::uuid() {
  back_ends.gpus();
  CUdevice handle = 0;
  driver.device_get(&handle, ordinal);
  CUuuid found{};
  driver.device_uuid(&found, handle);
  return std::bit_cast<gpu_uuid>(found);
}

device_report gpu::report() { return {driver.version, open().kernels.status()}; }

device_usage gpu::stats() {
  back_ends.gpus();
  if (!state_) return {};
  gpu_resources& own = open();
  return {
      {usage{}, own.pinned_memory.stats(), own.managed_memory.stats(), own.device_memory.stats()},
      own.leased.read_out_of(own.staging.pinned_bytes() + own.tables.pinned_bytes()),
      own.scratch.stats()};
}

void gpu::trim() {
  back_ends.gpus();
  if (!state_) return;
  gpu_resources& own = open();
  busy_streams::sweep();
  deferred::driver.run();
  own.scratch.trim();
  for (allocator* each : {&own.device_memory, &own.pinned_memory, &own.managed_memory}) {
    each->evict_all();
  }
  deferred::driver.run();
  deferred::blocking.run();
  // Another thread may be running some of those releases, and the caller counts on their being
  // done.
  wait_until(never_cancel,
             [] { return !deferred::driver.running() && !deferred::blocking.running(); });
  own.staging.trim();
  own.tables.trim();
}

allocation gpu::allocate(memory_kind kind, std::size_t size, cancel_token& stop) {
  gpu_resources& own = open();
  if (own.ctx.inherited()) refuse_after_fork();
  if (size == 0) return {};
  allocator& source = kind == memory_kind::device   ? own.device_memory
                      : kind == memory_kind::pinned ? own.pinned_memory
                                                    : own.managed_memory;
  if (allocation cached = source.take_cached(size); cached.owner) return cached;

  const std::size_t limit = (kind == memory_kind::pinned ? 0 : own.ctx.total_memory) +
                            (kind == memory_kind::device ? 0 : host_memory_size());
  if (size > limit) refuse_allocation(size, kind);
  busy_streams::collect();
  if (allocation cached = source.take_cached(size); cached.owner) return cached;
  allocation fresh;
  make_room_for(*this, size, kind, stop,
                [&] { return (fresh = source.take_new(size)).start != 0; });
  return fresh;
}

intrusive_ptr<mapping> gpu::reserve(std::size_t size, mapped_for users) {
  return reserve_virtual(*this, open().ctx, size, users);
}

intrusive_ptr<mapping> gpu::map_shared(int descriptor_number, std::size_t size) {
  return import_virtual(*this, open().ctx, descriptor_number, size);
}

// The driver's number for the host is the same as ours for the cpu.
void gpu::advise(extent managed, const managed_advice& advice) {
  static_assert(CU_DEVICE_CPU == cpu_ordinal);
  const context& ctx = open().ctx;
  const relaxed_capture_scope scope(ctx);
  if (!ctx.can_prefetch) return;
  const auto give = [&](CUmem_advise what, int about) {
    driver.advise(managed.low, managed.size(), what, about);
  };
  if (advice.read_mostly) {
    give(*advice.read_mostly ? CU_MEM_ADVISE_SET_READ_MOSTLY : CU_MEM_ADVISE_UNSET_READ_MOSTLY,
         ordinal);
  }
  if (advice.preferred) give(CU_MEM_ADVISE_SET_PREFERRED_LOCATION, *advice.preferred);
  if (advice.forgets_preferred) give(CU_MEM_ADVISE_UNSET_PREFERRED_LOCATION, ordinal);
}

// The driver cannot be asked whether a whole context is idle. So another thread blocks there, and
// this one can still hear Ctrl-C.
void gpu::synchronize(cancel_token& stop) {
  const context& ctx = open().ctx;
  if (ctx.inherited()) refuse_after_fork();
  const auto result = std::make_shared<std::atomic<CUresult>>(CUDA_ERROR_NOT_READY);
  std::thread([result, handle = ctx.handle] {
    const CUresult entered = driver.push_context.attempt(handle);
    *result = entered != CUDA_SUCCESS ? entered : driver.synchronize_context.attempt();
  }).detach();
  wait_until(stop, [&] { return check_ready(*result, driver.synchronize_context.name); });
}

intrusive_ptr<device_queue> gpu::create_queue(int priority) {
  return cuda::create_queue(open(), priority);
}

bool gpu::other_context_is_current() {
  const context& ours = open().ctx;
  if (ours.inherited()) refuse_after_fork();
  CUcontext current = nullptr;
  driver.current_context(&current);
  if (!current || current == ours.handle) return false;
  CUdevice number = 0;
  driver.context_device(&number);
  return number == ordinal;
}

// The thread's current context may be destroyed at any time, so none of its events may outlive this
// call. A side stream waits for such an event, and gives us one of the primary context.
intrusive_ptr<event> gpu::record_in_other_context(stream_handle handle) {
  const intrusive_ptr<side_stream> borrowed = side_stream::borrow(*this);
  device_queue& relay = borrowed->queue().backend();
  CUevent raw = nullptr;
  driver.create_event(&raw, CU_EVENT_DISABLE_TIMING);
  const auto destroy = [](CUevent it) { driver.destroy_event.attempt(it); };
  const std::unique_ptr<CUevent_st, decltype(destroy)> theirs(raw, destroy);
  const CUresult result = driver.record_event.attempt(raw, raw_stream(handle));
  // A green context has no per-thread stream, and so no work on it.
  if (result != CUDA_ERROR_INVALID_HANDLE) check(result, driver.record_event.name);
  {
    const context_scope scope(open().ctx);
    driver.wait_event(raw_stream(relay.handle()), raw, 0U);
  }
  borrowed->queue().hold(borrowed);  // so that nobody else gets it while it waits
  return relay.record_event(false);
}

}  // namespace devbuf::cuda
