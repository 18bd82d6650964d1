// Poses as a profiler, which NVTX loads from NVTX_INJECTION64_PATH. It prints each range.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <cstring>

namespace {

// A domain's handle is its name.
const char* name_of(nvtxDomainHandle_t domain) { return reinterpret_cast<const char*>(domain); }

nvtxDomainHandle_t create_domain(const char* name) {
  return reinterpret_cast<nvtxDomainHandle_t>(strdup(name));
}

int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* range) {
  return std::printf("push %s %s\n", name_of(domain), range->message.ascii);
}

int pop(nvtxDomainHandle_t domain) { return std::printf("pop %s\n", name_of(domain)); }

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t export_table) {
  const auto* const callbacks =
      static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable slots = nullptr;
  unsigned count = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &slots, &count) == 0) return 0;
  *slots[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create_domain);
  *slots[NVTX_CBID_CORE2_DomainRangePushEx] = reinterpret_cast<NvtxFunctionPointer>(push);
  *slots[NVTX_CBID_CORE2_DomainRangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
