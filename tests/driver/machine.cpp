// The rules that every call obeys, devices and contexts, and the controls for tests.
#include "machine.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace test_driver {
namespace {

long this_thread() {
  static thread_local const long id = syscall(SYS_gettid);
  return id;
}

void count(std::map<std::string, long, std::less<>>& counts, const char* name) {
  const auto known = counts.find(name);
  ++(known == counts.end() ? counts[name] : known->second);
}

CUresult apply_injection(const char* name) {
  machine& self = the_machine();
  injection& next = self.injected;
  const bool matches = next.function.empty() ? next.thread == 0 || next.thread == this_thread()
                                             : next.function == name;
  if (next.countdown < 0 || !matches) return CUDA_SUCCESS;
  if (--next.countdown >= 0) return CUDA_SUCCESS;
  if (next.sticky) {
    self.fault = next.code;
    self.changed.notify_all();
  }
  return next.code;
}

}  // namespace

machine& the_machine() {
  static auto* const instance = new machine;
  return *instance;
}

int setting(const char* name, int fallback) {
  const char* const text = std::getenv((std::string("TEST_DRIVER_") + name).c_str());
  return text ? static_cast<int>(std::strtol(text, nullptr, 10)) : fallback;
}

const std::vector<int>& visible_gpus() {
  static const auto* const numbers = [] {
    const char* const listed = std::getenv("CUDA_VISIBLE_DEVICES");
    auto* const found = new std::vector<int>;
    for (const char each : std::string(listed ? listed : "0,1")) {
      if (each == '0' || each == '1') found->push_back(each - '0');
    }
    return found;
  }();
  return *numbers;
}

void violation(const std::string& what) {
  std::fprintf(stderr, "test driver: %s\n", what.c_str());
  the_machine().violations += what + "\n";
}

void reject(CUresult code, const std::string& why) {
  violation(why);
  throw refusal{code};
}

CUcontext current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

CUcontext whole_context(CUcontext context) {
  return context && context->green ? &the_machine().primary[context->device] : context;
}

CUresult injected_result(const char* name) {
  const std::scoped_lock guard(the_machine().mutex);
  return apply_injection(name);
}

CUresult api(const char* name, int rules, const std::function<void()>& body) {
  machine& self = the_machine();
  if (self.initialised && self.process != getpid()) {
    std::fprintf(stderr, "test driver: %s was called after a fork\n", name);
    return CUDA_ERROR_NOT_INITIALIZED;
  }
  const std::scoped_lock guard(self.mutex);
  try {
    if (!self.initialised) return CUDA_ERROR_NOT_INITIALIZED;
    count(self.calls, name);
    if (this_thread() == self.process) count(self.main_thread_calls, name);
    if (in_callback) reject(CUDA_ERROR_NOT_PERMITTED, name + std::string(" in a callback"));
    CUresult result = (rules & never_fails) == 0 ? apply_injection(name) : CUDA_SUCCESS;
    if ((rules & needs_context) != 0) {
      if (!current_context())
        reject(CUDA_ERROR_INVALID_CONTEXT, name + std::string(" with no context"));
      if (self.fault != CUDA_SUCCESS) result = self.fault;
    }
    if (result != CUDA_SUCCESS && (rules & releases) == 0) return result;
    if ((rules & unsafe_in_capture) != 0 && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
      for (const auto& each : self.queues) spoil_capture(*each, name);
    }
    body();
    return result;
  } catch (const refusal& refused) {
    return refused.code;
  }
}

CUresult api_on(CUstream stream, const char* name, const std::function<void()>& body) {
  static const bool lends = setting("VERSION", 13000) >= 13000;
  std::unique_lock guard(the_machine().mutex, std::defer_lock);
  if (lends && !current_context() && the_machine().process == getpid()) guard.lock();
  const bool borrows = guard && the_machine().streams.contains(stream);
  if (borrows) context_stack.push_back(stream->queue->context);
  guard = {};
  const CUresult result = api(name, needs_context, body);
  if (borrows) context_stack.pop_back();
  return result;
}

}  // namespace test_driver

using namespace test_driver;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuDriverGetVersion(int* version) {
  *version = setting("VERSION", 13000);
  return injected_result(__func__);
}

CUresult cuInit(unsigned /*flags*/) {
  machine& self = the_machine();
  if (const int result = setting("INIT_RESULT", 0)) return static_cast<CUresult>(result);
  if (self.initialised) return self.process == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  if (const CUresult result = injected_result(__func__)) return result;
  const std::scoped_lock guard(self.mutex);
  self.process = getpid();
  for (const int i : {0, 1}) self.primary[i].legacy = make_queue(&self.primary[i], false);
  self.initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return api(__func__, none, [&] { *count = static_cast<int>(visible_gpus().size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api(__func__, none, [&] {
    if (ordinal < 0 || std::cmp_greater_equal(ordinal, visible_gpus().size()))
      throw refusal{CUDA_ERROR_INVALID_DEVICE};
    *device = ordinal;
  });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice from, CUdevice to) {
  return api(__func__, none, [&] { *can = from != to ? setting("PEERS", 1) : 0; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return api(__func__, none,
             [&] { std::snprintf(name, static_cast<std::size_t>(size), "Test GPU %d", device); });
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) {
  return api(__func__, none, [&] {
    *uuid = {};
    std::snprintf(uuid->bytes, sizeof uuid->bytes, "Test GPU %c", '0' + visible_gpus().at(device));
  });
}

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  return api(__func__, none, [&] {
    std::snprintf(text, static_cast<std::size_t>(size), "0000:F%d:00.0", visible_gpus().at(device));
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  return api(__func__, none, [&] {
    switch (which) {
      case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 2; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = architecture() / 10; break;
      case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = architecture() % 10; break;
      case CU_DEVICE_ATTRIBUTE_MAX_PITCH: *value = INT32_MAX; break;
      case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = setting("POOLS", 1); break;
      case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
        *value = setting("HOST_POINTERS", 1);
        break;
      case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
        *value = setting("HOST_PAGE_TABLES", 0);
        break;
      case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: *value = 1; break;
      case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
        *value = setting("MAPPINGS", 1);
        break;
      default: reject(CUDA_ERROR_INVALID_VALUE, "an attribute that the test driver lacks");
    }
  });
}

CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) {
  return api(__func__, none, [&] { *bytes = the_machine().capacity; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return api(__func__, none, [&] { *context = &the_machine().primary[device]; });
}

CUresult cuCtxCreate(CUcontext* context, unsigned /*flags*/, CUdevice device) {
  return api(__func__, none, [&] {
    context_stack.push_back(*context = new CUctx_st{device});
    (*context)->legacy = make_queue(*context, false);
  });
}

CUresult cuCtxDestroy(CUcontext context) {
  return api(__func__, none, [&] {
    std::erase(context_stack, context);
    context->legacy = nullptr;  // the context itself stays, since its queues may point to it
  });
}

// Green contexts came after the 12.0 headers. Their share of the GPU is not modelled.
CUresult cuDeviceGetDevResource(CUdevice /*device*/, void* /*resource*/, int /*type*/) {
  return CUDA_SUCCESS;
}

CUresult cuDevResourceGenerateDesc(void** /*description*/, void* /*resources*/,
                                   unsigned /*count*/) {
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxCreate(CUcontext* context, void* /*description*/, CUdevice device,
                          unsigned /*flags*/) {
  return api(__func__, none, [&] {
    *context = new CUctx_st{device, true};
    (*context)->legacy = make_queue(*context, false);
  });
}

CUresult cuCtxFromGreenCtx(CUcontext* context, CUcontext green) {
  *context = green;
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxDestroy(CUcontext context) { return cuCtxDestroy(context); }

CUresult cuCtxGetCurrent(CUcontext* context) {
  return api(__func__, none, [&] { *context = current_context(); });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return api(__func__, none, [&] { context_stack.push_back(context); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return api(__func__, never_fails, [&] {
    if (context_stack.empty()) reject(CUDA_ERROR_INVALID_CONTEXT, "a pop with no context");
    *context = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api(__func__, needs_context, [&] { *device = current_context()->device; });
}

CUresult cuCtxSynchronize() {
  return api(__func__, needs_context, [&] {
    for (const auto& each : std::vector(the_machine().queues)) {
      if (whole_context(each->context) != current_context()) continue;
      spoil_capture(*each, "a wait for the context");
      wait({each, each->issued()});
    }
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return api(__func__, never_fails, [&] { std::swap(*mode, capture_mode); });
}

// The controls, which support/driver.py calls.

long test_calls(const char* name, int main_thread_only) {
  machine& self = the_machine();
  const std::scoped_lock guard(self.mutex);
  long total = 0;
  for (const auto& [function, times] :
       main_thread_only != 0 ? self.main_thread_calls : self.calls) {
    if (function.starts_with(name)) total += times;
  }
  return total;
}

// Returns whether the failure that was set before has happened.
int test_fail(const char* function, long after_calls, int code) {
  const std::scoped_lock guard(the_machine().mutex);
  const injection next{function, after_calls, static_cast<CUresult>(code), this_thread()};
  return std::exchange(the_machine().injected, next).countdown < 0 ? 1 : 0;
}

// Counts the calls of all threads. A sticky failure is the start of a device fault.
void test_fail_anywhere(long after_calls, int code, int sticky) {
  const std::scoped_lock guard(the_machine().mutex);
  the_machine().injected = {"", after_calls, static_cast<CUresult>(code), 0, sticky != 0};
}

void test_stall(int stalled) {
  const std::scoped_lock guard(the_machine().mutex);
  the_machine().stalled = stalled != 0;
}

void test_drain() {
  const std::scoped_lock guard(the_machine().mutex);
  drain();
}

int test_events(int device, int timing) {
  const std::scoped_lock guard(the_machine().mutex);
  return the_machine().events[device][timing];
}

int test_handles_and_reservations() {
  const std::scoped_lock guard(the_machine().mutex);
  return static_cast<int>(the_machine().physical.size()) + the_machine().reservations;
}

int test_streams_and_user_objects() {
  const std::scoped_lock guard(the_machine().mutex);
  return static_cast<int>(the_machine().streams.size()) + the_machine().user_objects;
}

void test_fault(int code) {
  const std::scoped_lock guard(the_machine().mutex);
  the_machine().fault = static_cast<CUresult>(code);
  the_machine().changed.notify_all();
}

std::size_t test_set_capacity(std::size_t bytes) {
  const std::scoped_lock guard(the_machine().mutex);
  return std::exchange(the_machine().capacity, bytes);
}

std::size_t test_bytes_in_use(int device, int on_host) {
  const std::scoped_lock guard(the_machine().mutex);
  return bytes_in_use(device, on_host != 0);
}

unsigned test_take_widest_launch() {
  const std::scoped_lock guard(the_machine().mutex);
  return std::exchange(the_machine().widest_launch, 0);
}

const char* test_take_violations() {
  static thread_local std::string taken;
  const std::scoped_lock guard(the_machine().mutex);
  taken = std::exchange(the_machine().violations, {});
  return taken.c_str();
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
