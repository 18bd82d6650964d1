#include "core/memory/shared_memory.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <map>

#include "core/memory/pinnable_pages.hpp"
#include "core/stream/failed_work.hpp"
#include "core/stream/pending_search.hpp"

namespace devbuf {
namespace {

// This process's shared memory by name. It is made under registry_lock, and never destroyed.
using name_map = std::map<std::array<char, 16>, shared_memory*>;
constinit name_map* by_name = nullptr;

device* gpu_with(gpu_platform& gpus, const gpu_uuid& uuid) {
  for (int i = 0; i < gpus.count(); ++i) {
    if (gpus.at(i).uuid() == uuid) return &gpus.at(i);
  }
  return nullptr;
}

intrusive_ptr<mapping> new_shared_pages(device& home, memory_kind kind, std::size_t size,
                                        cancel_token& stop) {
  if (kind == memory_kind::pinned) {
    if (size > back_ends.cpu().memory_info().free) home.refuse_allocation(size, kind);
    return pinnable_pages(size, mapped_for::any_process, home.numa_node(), stop);
  }
  intrusive_ptr<mapping> fresh = home.reserve(size, mapped_for::any_process);
  make_room_for(home, size, kind, stop, [&] { return fresh->try_commit(); });
  return fresh;
}

}  // namespace

shared_memory::shared_memory(intrusive_ptr<mapping> mapped, descriptor handle,
                             const shared_facts& facts, int ordinal) noexcept
    : pages_(std::move(mapped)), descriptor_(std::move(handle)), facts_(facts), ordinal_(ordinal) {
  const bool on_host = ordinal == cpu_ordinal;
  counted_.emplace(device_at(ordinal).meter(on_host ? memory_kind::pageable : kind()), facts.size);
  failed_work::forget(pages_->bytes());
}

shared_memory::~shared_memory() {
  failed_work::forget(pages_->bytes());
  {
    const std::scoped_lock guard(registry_lock);
    on_host_.remove(pages_->bytes());
    // Another thread may have found this mapping dying, and listed a new one in its place.
    const auto listed = by_name ? by_name->find(facts_.name) : name_map::iterator();
    if (by_name && listed != by_name->end() && listed->second == this) by_name->erase(listed);
  }
  if (pin_ && inherited()) pages_->abandon();
}

intrusive_ptr<shared_memory> shared_memory::create(device& home, memory_kind kind, std::size_t size,
                                                   cancel_token& stop) {
  if (home.ordinal == cpu_ordinal) kind = memory_kind::pageable;
  shared_facts facts{.gpu = home.uuid(), .kind = static_cast<std::uint64_t>(kind)};
  if (getentropy(facts.name.data(), facts.name.size()) != 0)
    refuse_system_call("naming the memory");
  intrusive_ptr<mapping> mapped =
      new_shared_pages(home, kind, std::max<std::size_t>(size, 1), stop);
  facts.size = mapped->bytes().size();
  descriptor handle = mapped->share();
  auto made = list(
      intrusive_ptr<shared_memory>::make(std::move(mapped), std::move(handle), facts,
                                         kind == memory_kind::device ? home.ordinal : cpu_ordinal));
  if (kind == memory_kind::pinned) made->pin(back_ends.gpus());
  return made;
}

intrusive_ptr<shared_memory> shared_memory::attach(int descriptor_number,
                                                   const shared_facts& facts) {
  const auto kind = static_cast<memory_kind>(facts.kind);
  device* const home =
      kind == memory_kind::device ? gpu_with(back_ends.gpus(), facts.gpu) : &back_ends.cpu();
  if (!home) {
    fail(failure::value,
         "the memory is on a GPU that this process cannot see; add it to CUDA_VISIBLE_DEVICES");
  }
  intrusive_ptr<shared_memory> found = find(facts);
  if (!found) {
    descriptor own(fcntl(descriptor_number, F_DUPFD_CLOEXEC, 0));
    if (!own) refuse_system_call("keeping the memory's descriptor");
    found = list(intrusive_ptr<shared_memory>::make(home->map_shared(descriptor_number, facts.size),
                                                    std::move(own), facts, home->ordinal));
  }
  gpu_platform* const gpus = kind == memory_kind::pinned ? back_ends.gpus_if_in_use() : nullptr;
  if (gpus) found->pin(*gpus);
  return found;
}

intrusive_ptr<shared_memory> shared_memory::find(const shared_facts& facts) {
  const std::scoped_lock guard(registry_lock);
  if (!by_name) return {};
  const auto listed = by_name->find(facts.name);
  const bool alive = listed != by_name->end() && listed->second->try_retain();
  return intrusive_ptr<shared_memory>::adopt(alive ? listed->second : nullptr);
}

// Lists a new mapping by name. If another thread has mapped the same memory, returns that instead.
intrusive_ptr<shared_memory> shared_memory::list(intrusive_ptr<shared_memory> fresh) {
  const std::scoped_lock guard(registry_lock);
  if (!by_name) by_name = new name_map;
  shared_memory*& listed = (*by_name)[fresh->facts_.name];
  if (listed && listed->try_retain()) return intrusive_ptr<shared_memory>::adopt(listed);
  listed = fresh.get();
  if (fresh->kind() != memory_kind::device) on_host_.add(fresh->pages_->bytes(), *fresh);
  return fresh;
}

intrusive_ptr<shared_memory> shared_memory::pinned_at(extent bytes) noexcept {
  const std::scoped_lock guard(registry_lock);
  shared_memory* const found = on_host_.find(bytes);
  const bool usable = found && found->kind() == memory_kind::pinned && found->try_retain();
  return intrusive_ptr<shared_memory>::adopt(usable ? found : nullptr);
}

void shared_memory::after_fork() noexcept {
  if (!by_name) return;
  for (const auto& [name, each] : *by_name) {
    if (each->kind() == memory_kind::device) each->descriptor_ = descriptor();
  }
}

void shared_memory::pin(gpu_platform& gpus) {
  if (ordinal_ != cpu_ordinal) return;
  const std::scoped_lock guard(pinning_);
  if (pin_) return;
  // A pin serves every GPU, so this only chooses the context that makes it.
  device* const first = gpu_with(gpus, facts_.gpu);
  device& home = first ? *first : gpus.current();
  pin_ = gpus.pin(pages_->bytes(), false, pages_, home);
  counted_.emplace(home.meter(memory_kind::pinned), facts_.size);
  generation_ = this_generation();
  ordinal_ = home.ordinal;
}

void shared_memory::describe(view& part, std::size_t size) const {
  const int ordinal = ordinal_;
  const bool unpinned = ordinal != cpu_ordinal && kind() == memory_kind::pinned && inherited();
  part.set_allocated(start(), size, kind(), unpinned ? cpu_ordinal : ordinal);
}

void shared_memory::note_export() noexcept {
  pages_->note_export();
  if (ordinal_ != cpu_ordinal && pin_) pin_->note_export();
}

}  // namespace devbuf
