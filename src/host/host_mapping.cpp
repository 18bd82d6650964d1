#include "host/host_mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

namespace devbuf::host {
namespace {

// Touching a page past the end of a memfd raises SIGBUS, so nobody may be able to shorten it.
constexpr int size_seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// A mapping of a memfd, or without one of anonymous memory.
class host_mapping final : public mapping {
 public:
  host_mapping(device& cpu, std::size_t size, int sharing, int descriptor_number)
      : host_mapping(cpu) {
    // A huge page needs an aligned address, so the pages go inside a longer reservation.
    const std::size_t slack = size >= huge_page ? huge_page : 0;
    void* const start =
        mmap(nullptr, size + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) cpu.refuse_allocation(size, memory_kind::pageable);
    reserved_ = {address_of(start), address_of(start) + size + slack};
    const address low = slack != 0 ? round_up(reserved_.low, huge_page) : reserved_.low;
    const int flags = MAP_FIXED | sharing | (descriptor_number < 0 ? MAP_ANONYMOUS : 0);
    if (mmap(host_pointer(low), size, PROT_READ | PROT_WRITE, flags, descriptor_number, 0) ==
        MAP_FAILED) {
      cpu.refuse_allocation(size, memory_kind::pageable);
    }
    bytes_ = {low, low + size};
    if (slack != 0) pages.prefer_huge(bytes_);
  }

  bool try_commit() override { return true; }
  void decommit() override { madvise(host_pointer(bytes_.low), bytes_.size(), MADV_DONTNEED); }
  descriptor share() override { return std::move(memfd); }
  void abandon() noexcept override { unmap(); }

  descriptor memfd;

 private:
  // The public constructor delegates to this one, so that the destructor runs if its body throws.
  explicit host_mapping(device& cpu) noexcept : mapping(cpu) {}
  ~host_mapping() override { unmap(); }

  void unused() noexcept override { delete this; }
  void unmap() noexcept {
    const extent all = std::exchange(reserved_, {});
    if (all.low != 0) munmap(host_pointer(all.low), all.size());
  }

  extent reserved_;
};

// Linux would map a memfd of any size, and kill the process once it was used.
bool could_ever_fit(std::size_t size) noexcept {
  struct sysinfo facts{};
  return sysinfo(&facts) != 0 || size / facts.mem_unit <= facts.totalram + facts.totalswap;
}

descriptor make_memfd(std::size_t size) {
  descriptor made(memfd_create("devbuf", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!made || ftruncate(made.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(made.get(), F_ADD_SEALS, size_seals) != 0) {
    refuse_system_call("making shareable memory");
  }
  return made;
}

}  // namespace

intrusive_ptr<mapping> map_new_pages(device& cpu, std::size_t size, mapped_for users) {
  if (!could_ever_fit(size) || !cpu.within_limit(size))
    cpu.refuse_allocation(size, memory_kind::pageable);
  size = round_up(size, size >= huge_page ? huge_page : static_cast<std::size_t>(getpagesize()));
  descriptor memfd = users == mapped_for::any_process ? make_memfd(size) : descriptor();
  const int sharing = users == mapped_for::this_process ? MAP_PRIVATE : MAP_SHARED;
  auto made = intrusive_ptr<host_mapping>::make(cpu, size, sharing, memfd.get());
  made->memfd = std::move(memfd);
  return made;
}

intrusive_ptr<mapping> map_shared_pages(device& cpu, int descriptor_number, std::size_t size) {
  struct stat facts{};
  const int seals = fcntl(descriptor_number, F_GET_SEALS);
  if (seals < 0 || (seals & size_seals) != size_seals || fstat(descriptor_number, &facts) != 0 ||
      std::cmp_not_equal(facts.st_size, size)) {
    fail(failure::value, "what the other process sent is not sealed memory of ", size, " bytes");
  }
  return intrusive_ptr<host_mapping>::make(cpu, size, MAP_SHARED, descriptor_number);
}

}  // namespace devbuf::host
