#include "cuda/driver/driver.hpp"

#include <algorithm>
#include <array>

namespace devbuf::cuda {
namespace {

struct known_error {
  int code;
  const char* name;
  const char* meaning;
  bool fatal;
};

// Errors are listed by number, since newer drivers return codes that older headers lack.
#define DEVBUF_ERROR(code, name, meaning) \
  known_error { code, "CUDA_ERROR_" #name, meaning, false }
#define DEVBUF_FATAL(code, name, meaning) \
  known_error { code, "CUDA_ERROR_" #name, meaning, true }
constexpr std::array known_errors{
    DEVBUF_ERROR(1, INVALID_VALUE, "the driver rejected an argument"),
    DEVBUF_ERROR(2, OUT_OF_MEMORY, "out of memory"),
    DEVBUF_ERROR(3, NOT_INITIALIZED,
                 "the driver cannot start; after a fork, use the 'spawn' start method"),
    DEVBUF_FATAL(4, DEINITIALIZED, "the driver is shutting down"),
    DEVBUF_ERROR(34, STUB_LIBRARY,
                 "libcuda.so.1 is the CUDA Toolkit's stub, not a driver; take the stubs folder off "
                 "LD_LIBRARY_PATH"),
    DEVBUF_ERROR(36, CALL_REQUIRES_NEWER_DRIVER, "the call needs a newer driver"),
    DEVBUF_ERROR(46, DEVICE_UNAVAILABLE, "the GPU is in another process's exclusive use"),
    DEVBUF_ERROR(
        100, NO_DEVICE,
        "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use device 'cpu'"),
    DEVBUF_ERROR(101, INVALID_DEVICE, "there is no such GPU"),
    DEVBUF_ERROR(102, DEVICE_NOT_LICENSED, "the virtual GPU has no licence"),
    DEVBUF_ERROR(200, INVALID_IMAGE, "the kernels' code is not valid"),
    DEVBUF_ERROR(201, INVALID_CONTEXT, "the context is missing or not valid"),
    DEVBUF_ERROR(205, MAP_FAILED, "memory could not be mapped"),
    DEVBUF_ERROR(206, UNMAP_FAILED, "memory could not be unmapped"),
    DEVBUF_ERROR(209, NO_BINARY_FOR_GPU, "the kernels have no code for this GPU"),
    DEVBUF_FATAL(214, ECC_UNCORRECTABLE, "the GPU's memory has an error that ECC cannot correct"),
    DEVBUF_ERROR(216, CONTEXT_ALREADY_IN_USE, "another thread has exclusive use of the context"),
    DEVBUF_ERROR(217, PEER_ACCESS_UNSUPPORTED, "these GPUs cannot reach each other"),
    DEVBUF_ERROR(218, INVALID_PTX, "the kernels' PTX did not compile"),
    DEVBUF_FATAL(220, NVLINK_UNCORRECTABLE, "NVLink had an error that it cannot correct"),
    DEVBUF_ERROR(221, JIT_COMPILER_NOT_FOUND, "the driver's PTX compiler is not installed"),
    DEVBUF_ERROR(222, UNSUPPORTED_PTX_VERSION, "the kernels' PTX is newer than the driver"),
    DEVBUF_ERROR(223, JIT_COMPILATION_DISABLED, "PTX compilation is turned off"),
    DEVBUF_FATAL(226, CONTAINED, "the GPU contained a hardware error"),
    DEVBUF_ERROR(303, SHARED_OBJECT_INIT_FAILED, "one of the driver's libraries failed to start"),
    DEVBUF_ERROR(304, OPERATING_SYSTEM, "a call to the operating system failed"),
    DEVBUF_ERROR(400, INVALID_HANDLE, "a stream or event is not valid, or belongs elsewhere"),
    DEVBUF_ERROR(401, ILLEGAL_STATE, "an object is in the wrong state for this call"),
    DEVBUF_ERROR(500, NOT_FOUND, "the driver has no such symbol; reinstall it"),
    DEVBUF_ERROR(600, NOT_READY, "the work is not over"),
    DEVBUF_FATAL(700, ILLEGAL_ADDRESS, "work on the GPU touched an invalid address"),
    DEVBUF_ERROR(701, LAUNCH_OUT_OF_RESOURCES, "a kernel needs more than the GPU has"),
    DEVBUF_FATAL(702, LAUNCH_TIMEOUT, "a kernel ran past the watchdog's limit"),
    DEVBUF_ERROR(705, PEER_ACCESS_NOT_ENABLED, "peer access is not enabled"),
    DEVBUF_FATAL(709, CONTEXT_IS_DESTROYED, "the context was destroyed or reset"),
    DEVBUF_FATAL(710, ASSERT, "an assertion failed in a kernel"),
    DEVBUF_ERROR(712, HOST_MEMORY_ALREADY_REGISTERED, "part of the memory is already pinned"),
    DEVBUF_ERROR(713, HOST_MEMORY_NOT_REGISTERED, "the memory is not pinned"),
    DEVBUF_FATAL(714, HARDWARE_STACK_ERROR, "a kernel overran or corrupted its stack"),
    DEVBUF_FATAL(715, ILLEGAL_INSTRUCTION, "a kernel met an invalid instruction"),
    DEVBUF_FATAL(716, MISALIGNED_ADDRESS, "a kernel used a misaligned address"),
    DEVBUF_FATAL(717, INVALID_ADDRESS_SPACE, "a kernel used an address in the wrong space"),
    DEVBUF_FATAL(718, INVALID_PC, "a kernel jumped to an invalid address"),
    DEVBUF_FATAL(719, LAUNCH_FAILED, "a kernel faulted"),
    DEVBUF_FATAL(721, TENSOR_MEMORY_LEAK, "a kernel left tensor memory allocated"),
    DEVBUF_ERROR(800, NOT_PERMITTED, "the call is not permitted here"),
    DEVBUF_ERROR(801, NOT_SUPPORTED, "this GPU or system does not support the call"),
    DEVBUF_ERROR(802, SYSTEM_NOT_READY, "the system is not ready; check the fabric manager"),
    DEVBUF_ERROR(803, SYSTEM_DRIVER_MISMATCH,
                 "the driver's library and kernel module differ in version; reboot or reinstall"),
    DEVBUF_ERROR(804, COMPAT_NOT_SUPPORTED_ON_DEVICE,
                 "this GPU cannot use the forward-compatibility driver; remove cuda-compat"),
    DEVBUF_ERROR(805, MPS_CONNECTION_FAILED, "the MPS server cannot be reached"),
    DEVBUF_ERROR(806, MPS_RPC_FAILURE, "a call to the MPS server failed"),
    DEVBUF_ERROR(807, MPS_SERVER_NOT_READY, "the MPS server is not ready"),
    DEVBUF_ERROR(808, MPS_MAX_CLIENTS_REACHED, "the MPS server has too many clients"),
    DEVBUF_ERROR(809, MPS_MAX_CONNECTIONS_REACHED, "the MPS server has too many connections"),
    DEVBUF_FATAL(810, MPS_CLIENT_TERMINATED, "the MPS server ended this client"),
    DEVBUF_ERROR(900, STREAM_CAPTURE_UNSUPPORTED, "the call is not allowed during a capture"),
    DEVBUF_ERROR(901, STREAM_CAPTURE_INVALIDATED, "an earlier error spoilt the capture"),
    DEVBUF_ERROR(902, STREAM_CAPTURE_MERGE, "the call would merge two captures"),
    DEVBUF_ERROR(903, STREAM_CAPTURE_UNMATCHED, "the capture began on another stream"),
    DEVBUF_ERROR(904, STREAM_CAPTURE_UNJOINED, "a stream did not rejoin the capture"),
    DEVBUF_ERROR(905, STREAM_CAPTURE_ISOLATION, "the call would cross the capture's boundary"),
    DEVBUF_ERROR(
        906, STREAM_CAPTURE_IMPLICIT,
        "the legacy default stream is barred while a blocking stream captures; pass stream="),
    DEVBUF_ERROR(907, CAPTURED_EVENT, "the event was recorded during a capture"),
    DEVBUF_ERROR(908, STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread"),
    DEVBUF_ERROR(909, TIMEOUT, "a wait timed out"),
    DEVBUF_FATAL(911, EXTERNAL_DEVICE, "a device outside CUDA reported an error"),
    DEVBUF_ERROR(999, UNKNOWN, "the driver had an internal error; check dmesg and nvidia-smi"),
};
#undef DEVBUF_ERROR
#undef DEVBUF_FATAL

}  // namespace

error driver_error(CUresult code, const std::string& call) {
  const auto number = static_cast<int>(code);
  const auto* const row = std::ranges::find(known_errors, number, &known_error::code);
  if (row == known_errors.end()) {
    return {
        failure::cuda,
        concat(call, " failed with CUDA error ", number, "; look it up under CUresult in cuda.h"),
        {.code = number, .name = "CUDA_ERROR_UNRECOGNIZED"}};
  }
  return {code == CUDA_ERROR_OUT_OF_MEMORY ? failure::memory : failure::cuda,
          concat(call, " failed with ", row->name, " (", number, "): ", row->meaning,
                 row->fatal ? "; the process must restart to use the GPU again" : ""),
          {number, row->name, row->fatal}};
}

void throw_driver_error(CUresult code, const char* call) { throw driver_error(code, call); }

}  // namespace devbuf::cuda
