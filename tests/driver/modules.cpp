// Loading machine code, and the linker that makes it from PTX.
#include <elf.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <string_view>
#include <thread>

#include "machine.hpp"

// The linker's "machine code" is the PTX behind this mark.
struct CUlinkState_st {
  static constexpr std::string_view mark = "linked";
  std::string output{mark};
};

struct CUmod_st {
  std::string_view image;
};

namespace test_driver {
namespace {

std::atomic<bool> compiler_held{false};

std::string_view accept_cubin(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0)
    reject(CUDA_ERROR_INVALID_IMAGE, "PTX was loaded directly, which holds up other threads");
  Elf64_Ehdr header{};
  std::memcpy(&header, image, sizeof header);
  // From version 8 of NVIDIA's ELF ABI, the architecture is in the second byte of the flags.
  const int shift = header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0;
  const auto made_for = static_cast<int>(header.e_flags >> shift & 0xFFU);
  if (made_for / 10 != architecture() / 10 || made_for > architecture())
    reject(CUDA_ERROR_NO_BINARY_FOR_GPU, "machine code for another GPU");
  if (const int result = setting("CUBIN_RESULT", 0)) throw refusal{static_cast<CUresult>(result)};
  return {image, header.e_shoff};
}

}  // namespace

bool module_has(CUmodule module, const std::string& kernel) {
  return module->image.find(".entry " + kernel + "(") != std::string_view::npos ||
         module->image.find(".text." + kernel + '\0') != std::string_view::npos;
}

}  // namespace test_driver

using namespace test_driver;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api(__func__, needs_context | unsafe_in_capture, [&] {
    if (const int result = setting("MODULE_RESULT", 0))
      throw refusal{static_cast<CUresult>(result)};
    const auto* const text = static_cast<const char*>(image);
    const bool linked = std::string_view(text).starts_with(CUlinkState_st::mark);
    *module = new CUmod_st{linked ? text : accept_cubin(text)};
  });
}

CUresult cuLinkCreate(unsigned /*count*/, CUjit_option* /*options*/, void** /*values*/,
                      CUlinkState* linker) {
  return api(__func__, needs_context, [&] { *linker = new CUlinkState_st; });
}

CUresult cuLinkAddData(CUlinkState linker, CUjitInputType /*type*/, void* data, std::size_t size,
                       const char* /*name*/, unsigned /*count*/, CUjit_option* /*options*/,
                       void** /*values*/) {
  while (compiler_held) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return api(__func__, needs_context,
             [&] { linker->output.append(static_cast<const char*>(data), size); });
}

CUresult cuLinkComplete(CUlinkState linker, void** cubin, std::size_t* size) {
  return api(__func__, needs_context, [&] {
    *cubin = linker->output.data();
    *size = linker->output.size();
  });
}

CUresult cuLinkDestroy(CUlinkState linker) {
  return api(__func__, releases, [&] { delete linker; });
}

// While it is held, compiling PTX does not end.
void test_hold_compiler(int held) { compiler_held = held != 0; }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
