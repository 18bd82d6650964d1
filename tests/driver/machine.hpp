// The test driver: a libcuda.so.1 that runs on the CPU. It does queued work as late as CUDA allows,
// keeps device memory out of the host's reach, and records every breach of the driver's rules.
#pragma once

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace test_driver {
struct queue;
}

struct CUctx_st {
  int device = 0;
  bool green = false;  // a part of the primary context, with streams of its own
  std::shared_ptr<test_driver::queue> legacy;
};

struct CUuserObject_st {
  CUhostFn destroy;
  void* data;
  unsigned references;
};

struct CUgraph_st {
  std::vector<std::function<void()>> steps;
  std::vector<CUuserObject> objects;
};

namespace test_driver {

// Reached once `count` operations of the queue have run.
struct point {
  std::shared_ptr<queue> in;
  std::uint64_t count = 0;
};

struct operation {
  std::function<void()> work;
  point after;
  const volatile std::uint32_t* gate = nullptr;  // holds the queue while it is zero
  std::function<void(CUresult)> callback;
  bool is_event = false;
};

struct queue {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  bool blocking = false;  // synchronises with the legacy stream
  std::deque<operation> pending;
  std::uint64_t done = 0;
  std::uint64_t asked = 0;  // the furthest that a query has asked about

  bool last_was_transfer = false;
  std::deque<std::uint64_t> alternations;  // where the latest callbacks that follow work are

  CUgraph capture = nullptr;
  bool capture_spoilt = false;

  std::uint64_t issued() const { return done + pending.size(); }
};

}  // namespace test_driver

struct CUstream_st {
  std::shared_ptr<test_driver::queue> queue;
  int priority = 0;
};

struct CUevent_st {
  CUcontext context;
  bool timing;
  bool captured = false;
  test_driver::point at;
  std::shared_ptr<double> seconds;
};

namespace test_driver {

// Ends a call with that result.
struct refusal {
  CUresult code;
};

enum class memory_kind : std::uint8_t {
  device,
  pooled,
  managed,
  pinned,
  registered,
  host_mapping,
  device_mapping
};

struct allocation {
  CUdeviceptr start;
  std::size_t size;
  memory_kind kind;
  int device;
  std::byte* backing;
  bool readonly = false;
  std::array<unsigned, 2> access{3, 3};  // each GPU's CUmemAccess_flags
  // Of managed memory, by CUmem_range_attribute: read mostly, preferred location, last prefetch.
  std::array<int, 5> advice{0, 0, CU_DEVICE_INVALID, 0, CU_DEVICE_INVALID};

  bool on_host() const {
    return kind == memory_kind::pinned || kind == memory_kind::registered ||
           kind == memory_kind::host_mapping;
  }
  bool on_device() const { return !on_host() && kind != memory_kind::managed; }
  bool is_mapping() const { return kind >= memory_kind::host_mapping; }
};

// What a handle from cuMemCreate stands for.
struct physical_pages {
  int memfd = -1;  // none for host memory
  std::size_t size = 0;
  int device = 0;
  bool shareable = false;
};

struct injection {
  std::string function;  // empty: any, on the thread that asked
  long countdown = -1;
  CUresult code = CUDA_SUCCESS;
  long thread = 0;  // 0: any
  bool sticky = false;
};

struct machine {
  std::mutex mutex;
  std::condition_variable_any changed;
  bool initialised = false;
  int process = 0;
  CUresult fault = CUDA_SUCCESS;
  CUctx_st primary[2] = {{0}, {1}};

  std::map<CUdeviceptr, allocation> allocations;
  std::map<CUmemGenericAllocationHandle, physical_pages> physical;
  bool pool_open_to_peer[2] = {};
  int reservations = 0;
  std::size_t capacity = std::size_t{8} << 30;
  std::set<CUstream> streams;
  std::map<std::pair<long, int>, std::shared_ptr<queue>> per_thread;  // by thread and device
  int events[2][2] = {};                                              // by device and timing
  int user_objects = 0;
  bool stalled = false;  // no query finds work over
  std::vector<std::shared_ptr<queue>> queues;
  std::vector<CUuserObject> dead_objects;

  std::map<std::string, long, std::less<>> calls;
  std::map<std::string, long, std::less<>> main_thread_calls;
  std::string violations;
  injection injected;
  unsigned widest_launch = 0;
};

machine& the_machine();
int setting(const char* name, int fallback);
inline int architecture() { return setting("ARCHITECTURE", 90); }
// The GPU behind each ordinal, by CUDA_VISIBLE_DEVICES.
const std::vector<int>& visible_gpus();

void violation(const std::string& what);
[[noreturn]] void reject(CUresult code, const std::string& why);

inline thread_local std::vector<CUcontext> context_stack;
inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
inline thread_local bool in_callback = false;

CUcontext current_context();
// The primary context for a green one, and otherwise the context itself.
CUcontext whole_context(CUcontext context);

enum rules : std::uint8_t {
  none = 0,
  needs_context = 1,  // and reports a sticky fault
  unsafe_in_capture = 2,
  never_fails = 4,
  releases = 8,  // so it takes effect even if it reports a failure
};

// For the calls that need no cuInit: the failure that a test asked for, if it is their turn.
CUresult injected_result(const char* name);

// Every entry point runs its body through this, under the machine's lock.
CUresult api(const char* name, int rules, const std::function<void()>& body);

// The same for a copy, a memset or an event's record. From CUDA 13.0 a created stream lends its own
// context to a thread that has none.
CUresult api_on(CUstream stream, const char* name, const std::function<void()>& body);

// memory.cpp
const allocation* find_allocation(CUdeviceptr at);
std::size_t bytes_in_use(int device, bool on_host);
// Where a GPU's access really goes. A range that is not all in one live allocation is a fault.
std::byte* reach(CUdeviceptr at, std::size_t size, bool writing);

// modules.cpp
bool module_has(CUmodule module, const std::string& kernel);

// transfers.cpp
CUresult copy_batch_12080(const CUdeviceptr* dsts, const CUdeviceptr* srcs,
                          const std::size_t* sizes, std::size_t count, const int* attributes,
                          const std::size_t* firsts, std::size_t attribute_count,
                          std::size_t* failed, CUstream stream);

// queues.cpp
std::shared_ptr<queue> make_queue(CUcontext context, bool blocking);
std::shared_ptr<queue> queue_of(CUstream stream);
std::shared_ptr<queue> queue_in_context(CUstream stream);
void enqueue(const std::shared_ptr<queue>& on, operation next);
void spoil_capture(queue& on, const char* by);
bool query(const point& at);
void wait(const point& at);
void drain();
void start_callback_thread();

}  // namespace test_driver
