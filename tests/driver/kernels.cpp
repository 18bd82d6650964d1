// Runs devbuf's kernel bodies one thread at a time, checking each access as memcheck would.
#include <array>
#include <cstring>

#include "machine.hpp"

namespace devbuf::kernels {
namespace {

int running_device = 0;

std::byte* checked(unsigned long long at, std::size_t size, bool writing) {
  using namespace test_driver;
  if (at % size != 0) reject(CUDA_ERROR_MISALIGNED_ADDRESS, "a kernel's access is misaligned");
  const allocation* const found = find_allocation(at);
  if (found && found->on_device() && found->device != running_device) {
    reject(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel touched another GPU's memory");
  }
  static const bool pins_keep_address = setting("HOST_POINTERS", 1) != 0;
  if (found && found->kind == memory_kind::registered && !pins_keep_address) {
    reject(CUDA_ERROR_ILLEGAL_ADDRESS, "a kernel used the host's address of registered memory");
  }
  return reach(at, size, writing);
}

// The running block's shared memory. It rejects what racecheck would: a read of a byte that was not
// written before the last barrier, and a write to one that was touched since.
class block_state {
 public:
  unsigned threads = 0;

  void start(std::size_t size) {
    bytes_.assign(size, {});
    written_.assign(size, 0);
    touched_.assign(size, 0);
    phase_ = 1;
  }

  void pass_barrier() { ++phase_; }

  std::byte* reach(unsigned at, std::size_t size, bool writing) {
    using test_driver::reject;
    if (at % size != 0) reject(CUDA_ERROR_MISALIGNED_ADDRESS, "a shared access is misaligned");
    if (at + size > bytes_.size())
      reject(CUDA_ERROR_ILLEGAL_ADDRESS, "a shared access is out of range");
    for (std::size_t i = at; i < at + size; ++i) {
      if (writing ? touched_[i] == phase_ : written_[i] == 0 || written_[i] == phase_) {
        reject(CUDA_ERROR_LAUNCH_FAILED, "shared memory has a race, or was never written");
      }
      touched_[i] = phase_;
      if (writing) written_[i] = phase_;
    }
    return &bytes_[at];
  }

 private:
  std::vector<std::byte> bytes_;
  std::vector<unsigned> written_;  // the phase of each byte's last write, or 0
  std::vector<unsigned> touched_;
  unsigned phase_ = 0;
};

// It is never destroyed, since work may run while the process exits.
block_state& running_block() {
  static auto* const state = new block_state;
  return *state;
}

}  // namespace

template <class T>
T load_shared(unsigned at) {
  T value;
  std::memcpy(&value, running_block().reach(at, sizeof value, false), sizeof value);
  return value;
}

template <class T>
void store_shared(unsigned at, T value) {
  std::memcpy(running_block().reach(at, sizeof value, true), &value, sizeof value);
}

template <class Step>
void in_phase(Step step) {
  for (unsigned i = running_block().threads; i-- > 0;) step({i, running_block().threads});
  running_block().pass_barrier();
}

template <class T>
T load(unsigned long long at) {
  T value;
  std::memcpy(&value, checked(at, sizeof value, false), sizeof value);
  return value;
}

template <class T>
void store(unsigned long long at, T value) {
  std::memcpy(checked(at, sizeof value, true), &value, sizeof value);
}

}  // namespace devbuf::kernels

#define DEVBUF_BODY inline
#define DEVBUF_GLOBAL
#define DEVBUF_UNROLL
#define DEVBUF_KEEP_ROLLED
#include "cuda/kernels/convert_bodies.hpp"
#include "cuda/kernels/copy_bodies.hpp"
#include "cuda/kernels/crc_bodies.hpp"
#include "cuda/kernels/tiled_bodies.hpp"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
struct CUfunc_st {
  const char* name;
  std::size_t argument_size;
  void (*run)(const void* argument, devbuf::kernels::rank place);
  bool by_block;
};

namespace devbuf::kernels {
namespace {

#define TEST_KERNEL(name, argument, body, by_block)                                               \
  CUfunc_st{#name, sizeof(argument),                                                              \
            [](const void* job, rank place) { body(*static_cast<const argument*>(job), place); }, \
            by_block},
#define TEST_THREAD_KERNEL(name, argument, body) TEST_KERNEL(name, argument, body, false)
#define TEST_BLOCK_KERNEL(name, argument, body) TEST_KERNEL(name, argument, body, true)
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constinit
constinit std::array functions{DEVBUF_THREAD_KERNELS(TEST_THREAD_KERNEL)
                                   DEVBUF_BLOCK_KERNELS(TEST_BLOCK_KERNEL)};

}  // namespace
}  // namespace devbuf::kernels

using namespace test_driver;

extern "C" {

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return api(__func__, needs_context, [&] {
    for (CUfunc_st& each : devbuf::kernels::functions) {
      if (std::strcmp(each.name, name) == 0 && module_has(module, name)) {
        *function = &each;
        return;
      }
    }
    reject(CUDA_ERROR_NOT_FOUND, "a kernel that the module lacks");
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                        unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned shared,
                        CUstream stream, void** arguments, void** /*extra*/) {
  return api(__func__, needs_context, [&] {
    using namespace devbuf::kernels;
    if (blocks == 0 || threads == 0 || threads > (function->by_block ? most_tiled_threads : 1024) ||
        function->argument_size > 4096 || shared > 48 * 1024) {
      reject(CUDA_ERROR_INVALID_VALUE, "a launch out of range");
    }
    the_machine().widest_launch = std::max(the_machine().widest_launch, blocks);
    const auto* const bytes = static_cast<const std::byte*>(arguments[0]);
    enqueue(queue_in_context(stream), {[=, device = current_context()->device,
                                        job = std::vector(bytes, bytes + function->argument_size)] {
              running_device = device;
              running_block().threads = threads;
              const unsigned count = function->by_block ? blocks : blocks * threads;
              // Backwards, since nothing may depend on the order.
              for (unsigned i = count; i-- > 0;) {
                if (function->by_block) running_block().start(shared);
                function->run(job.data(), {i, count});
              }
            }});
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
