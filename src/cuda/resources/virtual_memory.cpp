#include "cuda/resources/virtual_memory.hpp"

#include <optional>

namespace devbuf::cuda {
namespace {

constexpr auto by_descriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// Each driver call is noted as it succeeds, so that clean-up is right whichever of them fails.
class virtual_memory final : public mapping, private deferred_release {
 public:
  virtual_memory(device& home, const context& owner_context, bool shareable)
      : mapping(home), context_(owner_context) {
    if (!context_.can_map || (shareable && !context_.can_share)) {
      throw driver_error(CUDA_ERROR_NOT_SUPPORTED,
                         concat("making ", shareable ? "shareable" : "suspendable", " memory on ",
                                device_label(home.ordinal)));
    }
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, context_.ordinal};
    properties_.allocFlags.gpuDirectRDMACapable = context_.maps_for_rdma ? 1 : 0;
    if (shareable) properties_.requestedHandleTypes = by_descriptor;
  }

  void reserve(std::size_t size) {
    const relaxed_capture_scope scope(context_);
    std::size_t page = 0;
    driver.page_size(&page, &properties_, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    size = round_up(size, page);
    CUdeviceptr start = 0;
    driver.reserve_addresses(&start, size, std::size_t{0}, CUdeviceptr{0}, 0ULL);
    bytes_ = {start, start + size};
  }

  void import(int descriptor_number) {
    const relaxed_capture_scope scope(context_);
    CUmemGenericAllocationHandle handle = 0;
    driver.import_pages(&handle, host_pointer(static_cast<address>(descriptor_number)),
                        by_descriptor);
    pages_ = handle;
    map(handle);
  }

  bool try_commit() override {
    const relaxed_capture_scope scope(context_);
    if (!pages_) {
      CUmemGenericAllocationHandle handle = 0;
      const CUresult result =
          driver.create_pages.attempt(&handle, bytes_.size(), &properties_, 0ULL);
      if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
      check(result, driver.create_pages.name);
      pages_ = handle;
    }
    map(*pages_);
    return true;
  }

  void decommit() override {
    const relaxed_capture_scope scope(context_);
    give_pages_back();
  }

  descriptor share() override {
    const relaxed_capture_scope scope(context_);
    int number = -1;
    driver.export_pages(&number, pages_.value_or(0), by_descriptor, 0ULL);
    return descriptor(number);  // the driver has made it close-on-exec
  }

 private:
  void map(CUmemGenericAllocationHandle handle) {
    if (!mapped_) driver.map(bytes_.low, bytes_.size(), std::size_t{0}, handle, 0ULL);
    mapped_ = true;
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    driver.set_mapping_access(bytes_.low, bytes_.size(), &access, std::size_t{1});
    // Peers get access at once: this memory is made to be exported, and is seldom mapped.
    context_.grant_to_peers([&](const CUmemAccessDesc& peer) {
      return driver.set_mapping_access.attempt(bytes_.low, bytes_.size(), &peer, std::size_t{1});
    });
  }

  // Releases the pages even if unmapping them fails.
  void give_pages_back() {
    CUresult unmapped = CUDA_SUCCESS;
    if (std::exchange(mapped_, false)) unmapped = driver.unmap.attempt(bytes_.low, bytes_.size());
    const auto handle = std::exchange(pages_, std::nullopt);
    const CUresult released = handle ? driver.release_pages.attempt(*handle) : CUDA_SUCCESS;
    check(unmapped, driver.unmap.name);
    check(released, driver.release_pages.name);
  }

  // Unmapping and freeing do not wait for the device, so they are not a blocking release.
  void unused() noexcept override {
    if (bytes_.low != 0) return deferred::driver.add(*this);
    delete this;
  }

  void clean_up() noexcept override {
    release_in(context_, "freeing memory", [&] { give_pages_back(); });
    release_in(context_, "freeing memory",
               [&] { driver.free_addresses(bytes_.low, bytes_.size()); });
    delete this;
  }

  const context& context_;
  CUmemAllocationProp properties_{};
  std::optional<CUmemGenericAllocationHandle> pages_;
  bool mapped_ = false;
};

}  // namespace

intrusive_ptr<mapping> reserve_virtual(device& home, const context& owner_context, std::size_t size,
                                       mapped_for users) {
  if (size > owner_context.total_memory) home.refuse_allocation(size, memory_kind::device);
  auto made =
      intrusive_ptr<virtual_memory>::make(home, owner_context, users == mapped_for::any_process);
  made->reserve(size);
  return made;
}

intrusive_ptr<mapping> import_virtual(device& home, const context& owner_context,
                                      int descriptor_number, std::size_t size) {
  auto made = intrusive_ptr<virtual_memory>::make(home, owner_context, true);
  made->reserve(size);
  made->import(descriptor_number);
  return made;
}

}  // namespace devbuf::cuda
