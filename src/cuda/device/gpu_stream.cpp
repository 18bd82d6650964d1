#include "cuda/device/gpu_stream.hpp"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "core/base/deferred_release.hpp"
#include "cuda/transfer/executor.hpp"
#include "cuda/transfer/fills.hpp"

namespace devbuf::cuda {
namespace {

// For a default handle, the stream's context must be current.
bool is_capturing(CUstream raw) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver.is_capturing(raw, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// The driver's number for a stream. Unlike a handle it is never reused, and it tells apart the
// streams that the per-thread handle means on different threads.
using stream_id = unsigned long long;

stream_id id_of(CUstream raw) {
  stream_id id = 0;
  driver.stream_id(raw, &id);
  return id;
}

// The external streams that have a stream object now, which it does not own. `lock` guards the map.
struct stream_directory {
  spin_lock lock;
  std::unordered_map<stream_id, stream*> streams;
};

// A CUstream. Any thread may call; see device_queue.
class gpu_queue final : public device_queue, private deferred_release {
 public:
  gpu_queue(gpu_resources& gpu, int wanted_priority)
      : device_queue(gpu.home, routes_), gpu_(gpu), owned_(true) {
    const relaxed_capture_scope scope(gpu.ctx);
    if (wanted_priority != 0) {
      int lowest = 0;
      int highest = 0;
      driver.priority_range(&lowest, &highest);
      priority_ = std::clamp(wanted_priority, highest, lowest);
    }
    raw_ = gpu.kept_streams.take_idle(priority_);
    never_destroyed_ = raw_ != nullptr;
    if (!raw_) driver.create_ranked_stream(&raw_, CU_STREAM_NON_BLOCKING, priority_);
  }
  gpu_queue(gpu_resources& gpu, stream_handle foreign) noexcept
      : device_queue(gpu.home, routes_), gpu_(gpu), raw_(raw_stream(foreign)), owned_(false) {}

  stream_handle handle() const noexcept override { return address_of(raw_); }
  int priority() override;
  bool capturing() override;
  bool query() override;
  intrusive_ptr<event> record_event(bool timing) override;
  void wait_event(event& point) override;
  void add_callback(intrusive_ptr<completion_handler> handler) override;
  bool synchronize() noexcept override;
  std::size_t pending_callbacks() const noexcept override { return callbacks_; }
  void queue_direct_call(const direct_call& call) override;
  intrusive_ptr<event> queue_fenced_call(const direct_call& call) override;
  void prefetch(extent managed, int ordinal) override;
  bool try_wait_stream(stream_handle producer) override;
  void hold_in_graph(std::vector<intrusive_ptr<memory_owner>> held) override;
  bool never_destroy() noexcept override {
    never_destroyed_ = owned_;
    return owned_;
  }
  void publish(stream& front) override;
  void withdraw(const stream& front) noexcept override;

  std::optional<stream_id> listed_as;  // set under the directory's lock

 private:
  struct callback;

  // Whether the driver can take a direct call's context from the stream.
  bool knows_context() const noexcept {
    return !is_default(handle()) && gpu_.ctx.pins_keep_address;
  }
  [[gnu::always_inline]] void call_driver(const direct_call& call) {
    if (call.value) return queue_memset(gpu_.ctx, raw_, call);
    driver.copy(call.dst, call.src, call.size, raw_);
  }

  void dispose() noexcept override;
  void clean_up() noexcept override;

  gpu_resources& gpu_;
  const gpu_executor routes_{gpu_};
  CUstream raw_ = nullptr;
  const bool owned_;
  int priority_ = 0;  // if it is owned
  std::atomic<bool> never_destroyed_{false};
  std::atomic<unsigned> callbacks_{0};  // queued and not yet run
};

int gpu_queue::priority() {
  if (owned_ || is_default(handle())) return priority_;
  const context_scope scope(gpu_.ctx);
  if (is_capturing(raw_)) refuse_capture("a stream's priority cannot be read", "read it before");
  int found = 0;
  driver.stream_priority(raw_, &found);
  return found;
}

bool gpu_queue::capturing() {
  if (!is_default(handle()) && !gpu_.ctx.inherited()) return is_capturing(raw_);
  const context_scope scope(gpu_.ctx);
  return is_capturing(raw_);
}

bool gpu_queue::query() {
  const relaxed_capture_scope scope(gpu_.ctx);
  return check_ready(driver.query_stream.attempt(raw_), driver.query_stream.name);
}

intrusive_ptr<event> gpu_queue::record_event(bool timing) {
  const context_scope scope(gpu_.ctx);
  auto point = (timing ? gpu_.timing_events : gpu_.events).take(home, gpu_.ctx, timing);
  driver.record_event(point->raw(), raw_);
  return point;
}

void gpu_queue::wait_event(event& point) {
  const context_scope scope(gpu_.ctx);
  driver.wait_event(raw_, static_cast<gpu_event&>(point).raw(), 0U);
}

// We use cuStreamAddCallback because, unlike cuLaunchHostFunc, it also runs after a device fault
// and is told of it. This runs on the driver's thread.
struct gpu_queue::callback {
  intrusive_ptr<gpu_queue> source;
  intrusive_ptr<completion_handler> handler;

  static void CUDA_CB run(CUstream /*raw*/, CUresult status, void* data) noexcept {
    const std::unique_ptr<callback> self(static_cast<callback*>(data));
    --self->source->callbacks_;
    try {
      check(status, "work on the stream");
      self->handler->signal(nullptr);
    } catch (...) {
      self->handler->signal(std::current_exception());
    }
  }
};

void gpu_queue::add_callback(intrusive_ptr<completion_handler> handler) {
  const context_scope scope(gpu_.ctx);
  auto pending = std::make_unique<callback>(
      callback{intrusive_ptr<gpu_queue>::retain(this), std::move(handler)});
  ++callbacks_;
  const CUresult result = driver.add_callback.attempt(raw_, &callback::run, pending.get(), 0U);
  if (result != CUDA_SUCCESS) --callbacks_;
  check(result, driver.add_callback.name);
  std::ignore = pending.release();
}

bool gpu_queue::synchronize() noexcept {
  try {
    const relaxed_capture_scope scope(gpu_.ctx);
    driver.synchronize_stream(raw_);
    return true;
  } catch (const error& problem) {
    return problem.status().fatal;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

void gpu_queue::queue_direct_call(const direct_call& call) {
  const context_scope scope(gpu_.ctx, [&] { return knows_context(); });
  call_driver(call);
}

intrusive_ptr<event> gpu_queue::queue_fenced_call(const direct_call& call) {
  // Only a spare event is used here, since making one needs the context.
  intrusive_ptr<gpu_event> point = gpu_.events.take_spare();
  const context_scope scope(gpu_.ctx, [&] { return knows_context(); });
  call_driver(call);
  // The work is queued and must get its holds, so do not throw: the caller records an event itself.
  if (point && driver.record_event.attempt(point->raw(), raw_) != CUDA_SUCCESS) return {};
  return point;
}

void gpu_queue::prefetch(extent managed, int ordinal) {
  const context_scope scope(gpu_.ctx);
  if (gpu_.ctx.can_prefetch) driver.prefetch(managed.low, managed.size(), ordinal, raw_);
}

// Recording on the producer's handle directly fails harmlessly if that is in another context.
bool gpu_queue::try_wait_stream(stream_handle producer) {
  const context_scope scope(gpu_.ctx);
  if (is_capturing(raw_stream(producer))) return false;
  const intrusive_ptr<gpu_event> point = gpu_.events.take(home, gpu_.ctx, false);
  const CUresult result = driver.record_event.attempt(point->raw(), raw_stream(producer));
  if (result == CUDA_ERROR_INVALID_HANDLE) return false;
  check(result, driver.record_event.name);
  driver.wait_event(raw_, point->raw(), 0U);
  return true;
}

void gpu_queue::hold_in_graph(std::vector<intrusive_ptr<memory_owner>> held) {
  using holds = std::vector<intrusive_ptr<memory_owner>>;
  const context_scope scope(gpu_.ctx);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  driver.capture_info(raw_, &status, nullptr, &graph, nullptr, nullptr);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
    throw driver_error(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "capturing");
  }
  reaper::wake();  // starts the thread now, since the driver's callback below must not have to
  auto kept = std::make_unique<holds>(std::move(held));
  const CUhostFn destroy = [](void* data) {
    delete static_cast<holds*>(data);
    reaper::wake();
  };
  CUuserObject object = nullptr;
  driver.create_user_object(&object, kept.get(), destroy, 1U, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  std::ignore = kept.release();
  const CUresult result =
      driver.retain_in_graph.attempt(graph, object, 1U, CU_GRAPH_USER_OBJECT_MOVE);
  if (result != CUDA_SUCCESS) driver.release_user_object.attempt(object, 1U);
  check(result, driver.retain_in_graph.name);
}

void gpu_queue::publish(stream& front) {
  const context_scope scope(gpu_.ctx);
  const stream_id id = id_of(raw_);
  auto& directory = per_process<stream_directory>();
  const std::scoped_lock guard(directory.lock);
  directory.streams[id] = &front;
  listed_as = id;
}

void gpu_queue::withdraw(const stream& front) noexcept {
  if (!listed_as) return;
  auto& directory = per_process<stream_directory>();
  const std::scoped_lock guard(directory.lock);
  // Another thread may have found this stream dying, and listed a new object in its place.
  const auto known = directory.streams.find(*listed_as);
  if (known != directory.streams.end() && known->second == &front) directory.streams.erase(known);
}

void gpu_queue::dispose() noexcept {
  if (gpu_.ctx.inherited()) return;
  if (owned_) return deferred::driver.add(*this);
  delete this;
}

void gpu_queue::clean_up() noexcept {
  release_in(gpu_.ctx, "destroying a stream", [&] {
    if (never_destroyed_) return gpu_.kept_streams.put(raw_, priority_);
    driver.destroy_stream(raw_);
  });
  delete this;
}

gpu_resources& gpu_of(stream_handle handle) {
  CUcontext owner_context = nullptr;
  // A green context is a part of the primary one, whose events and kernels work on its streams.
  void* green = nullptr;
  if (driver.stream_contexts.address) {
    driver.stream_contexts(raw_stream(handle), &owner_context, &green);
  } else {
    driver.stream_context(raw_stream(handle), &owner_context);
  }
  CUdevice ordinal = 0;
  {
    const context_scope scope(owner_context);
    driver.context_device(&ordinal);
  }
  gpu_resources& found = resources_of(ordinal);
  if (found.ctx.handle != owner_context) {
    fail(failure::value, "stream ", hex{handle}, " does not belong to the primary context of ",
         device_label(ordinal), ", which is the one that devbuf uses, or to a green context of it");
  }
  return found;
}

// `gpu` is null if the driver must be asked for the stream's GPU.
intrusive_ptr<stream> find_or_add(stream_handle handle, gpu_resources* gpu) {
  const auto borrow = [&] { return borrow_stream(gpu ? *gpu : gpu_of(handle), handle); };
  // Asking a capturing stream for its id would invalidate the capture. An unlisted stand-in serves
  // meanwhile, since captured calls leave their holds with the graph and never make jobs.
  if (is_capturing(raw_stream(handle))) return borrow();
  const stream_id id = id_of(raw_stream(handle));
  auto& directory = per_process<stream_directory>();
  // Making a stream object calls the driver, so it is done between two turns with the lock.
  for (intrusive_ptr<stream> fresh;; fresh = borrow()) {
    const std::scoped_lock guard(directory.lock);
    const auto known = directory.streams.find(id);
    if (known != directory.streams.end() && known->second->try_retain()) {
      return intrusive_ptr<stream>::adopt(known->second);
    }
    if (fresh) {
      directory.streams[id] = fresh.get();
      static_cast<gpu_queue&>(fresh->backend()).listed_as = id;
      return fresh;
    }
  }
}

}  // namespace

intrusive_ptr<device_queue> create_queue(gpu_resources& gpu, int priority) {
  return intrusive_ptr<gpu_queue>::make(gpu, priority);
}

intrusive_ptr<stream> borrow_stream(gpu_resources& gpu, stream_handle handle) {
  return intrusive_ptr<stream>::make(intrusive_ptr<gpu_queue>::make(gpu, handle), true);
}

intrusive_ptr<stream> find_stream(stream_handle handle, device* home) {
  if (!is_default(handle)) return find_or_add(handle, nullptr);
  if (handle != per_thread_handle) return intrusive_ptr<stream>::retain(&home->default_stream());
  gpu_resources& gpu = static_cast<cuda_device*>(home)->open();
  const context_scope scope(gpu.ctx);
  return find_or_add(handle, &gpu);
}

}  // namespace devbuf::cuda
