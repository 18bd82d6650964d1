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
  return reach(at, size, writing);
}

}  // namespace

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
#include "cuda/kernels/bodies.hpp"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
struct CUfunc_st {
  const char* name;
  std::size_t argument_size;
  void (*run)(const void* argument, devbuf::kernels::rank thread);
};

namespace devbuf::kernels {
namespace {

#define TEST_KERNEL(name, argument, body)                               \
  CUfunc_st{#name, sizeof(argument), [](const void* job, rank thread) { \
              body(*static_cast<const argument*>(job), thread);         \
            }},
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): it is constinit
constinit std::array functions{DEVBUF_KERNELS(TEST_KERNEL)};
#undef TEST_KERNEL

}  // namespace
}  // namespace devbuf::kernels

using namespace test_driver;

extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api(__func__, needs_context | unsafe_in_capture, [&] {
    if (const int result = setting("MODULE_RESULT", 0))
      throw refusal{static_cast<CUresult>(result)};
    *module = static_cast<CUmodule>(const_cast<void*>(image));
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return api(__func__, needs_context, [&] {
    const std::string entry = std::string(".entry ") + name + "(";
    for (CUfunc_st& each : devbuf::kernels::functions) {
      if (std::strcmp(each.name, name) == 0 &&
          std::strstr(reinterpret_cast<const char*>(module), entry.c_str())) {
        *function = &each;
        return;
      }
    }
    reject(CUDA_ERROR_NOT_FOUND, "a kernel that the PTX lacks");
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                        unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/,
                        CUstream stream, void** arguments, void** /*extra*/) {
  return api(__func__, needs_context, [&] {
    if (blocks == 0 || threads == 0 || threads > 1024 || function->argument_size > 4096) {
      reject(CUDA_ERROR_INVALID_VALUE, "a launch out of range");
    }
    the_machine().widest_launch = std::max(the_machine().widest_launch, blocks);
    const auto* const bytes = static_cast<const std::byte*>(arguments[0]);
    enqueue(queue_in_context(stream), {[=, device = current_context()->device,
                                        job = std::vector(bytes, bytes + function->argument_size)] {
              devbuf::kernels::running_device = device;
              // Backwards, since nothing may depend on the order.
              for (unsigned i = blocks * threads; i-- > 0;)
                function->run(job.data(), {i, blocks * threads});
            }});
  });
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
