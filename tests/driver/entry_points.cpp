// cuGetProcAddress, which serves each function only for the versions that have our signature of it.
#include <dlfcn.h>

#include <algorithm>
#include <array>

#include "machine.hpp"

namespace {

struct versioned {
  const char* name;
  int first;       // the version that brought the signature which is implemented here
  int superseded;  // the version that changed it again
  const char* suffix;
};

constexpr int never = 99999;
constexpr std::array revised{
    versioned{"cuDeviceTotalMem", 3020, never, "_v2"},
    versioned{"cuCtxPushCurrent", 4000, never, "_v2"},
    versioned{"cuCtxPopCurrent", 4000, never, "_v2"},
    versioned{"cuCtxGetDevice", 2000, 13000, ""},
    versioned{"cuMemGetInfo", 3020, never, "_v2"},
    versioned{"cuMemAlloc", 3020, never, "_v2"},
    versioned{"cuMemFree", 3020, never, "_v2"},
    versioned{"cuMemHostRegister", 6050, never, "_v2"},
    versioned{"cuMemHostGetDevicePointer", 3020, never, "_v2"},
    versioned{"cuMemcpy2DAsync", 3020, never, "_v2"},
    versioned{"cuStreamDestroy", 4000, never, "_v2"},
    versioned{"cuStreamGetCtx", 9020, 12050, ""},
    versioned{"cuStreamGetCaptureInfo", 11030, 12030, "_v2"},
    versioned{"cuEventElapsedTime", 2000, 12080, ""},
};

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" CUresult cuGetProcAddress(const char* name, void** function, int version,
                                     cuuint64_t /*flags*/,
                                     CUdriverProcAddressQueryResult* /*status*/) {
  if (version > test_driver::setting("VERSION", 13000)) return CUDA_ERROR_INVALID_VALUE;
  std::string symbol = name;
  const auto* const known =
      std::ranges::find_if(revised, [&](const versioned& it) { return symbol == it.name; });
  if (known != revised.end()) {
    if (version < known->first || version >= known->superseded) {
      test_driver::violation(symbol + " was asked for at a version with another signature");
    }
    symbol += known->suffix;
  }
  void* const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, symbol.c_str());
  dlclose(self);
  return CUDA_SUCCESS;
}
