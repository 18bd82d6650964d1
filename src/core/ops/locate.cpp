#include "core/ops/locate.hpp"

#include <unordered_map>

#include "core/base/error.hpp"
#include "core/memory/shared_memory.hpp"
#include "core/plan/observer.hpp"

namespace devbuf {
namespace {

bool is_located(memory_kind kind) noexcept {
  return gpu_can_reach(kind) || kind == memory_kind::file;
}

pointer_info locate_or_refuse(gpu_platform& gpus, extent bytes, memory_kind claimed) {
  // Shared pinned memory that arrived before the driver had started is pinned on its first use.
  if (shared_memory::any_on_host()) [[unlikely]] {
    if (const auto shared = shared_memory::pinned_at(bytes)) shared->pin(gpus);
  }
  pointer_info found = gpus.locate(bytes);
  if (claimed == memory_kind::unknown_gpu && found.at.kind == memory_kind::pageable) {
    fail(failure::value, "the ", bytes.size(), " bytes at ", hex{bytes.low},
         " are offered as GPU memory, but the driver does not know them as such");
  }
  return found;
}

// Locates one request's regions. Pieces tend to come from one allocation, so it keeps the driver's
// last answer. It also collects the pins that the request must hold.
class locator {
 public:
  explicit locator(gpu_platform& gpus) noexcept : gpus_(gpus) {}

  void locate(region& part, role side) {
    if (!last_.range.contains(part.span)) last_ = locate_or_refuse(gpus_, part.span, part.at.kind);
    if (last_.partly_pinned) observation::add_reason(reason::partly_pinned);
    // A short bytes object has no hold, so it must be read during the call even if it is pinned.
    if (part.at.immutable && !part.owner && last_.at.kind != memory_kind::pageable) {
      part.at = {.maybe_pinned = true};
      return;
    }
    if (last_.gpu_readonly && side == role::destination) {
      if (on_gpu(last_.at.kind)) fail(failure::value, "the destination is read-only for the GPU");
      part.at = {.maybe_pinned = true};  // so the CPU writes it
      return;
    }
    part.at = last_.at;
    if (last_.pin && last_.pin.get() != held_) {
      held_ = last_.pin.get();
      pins.push_back({{}, last_.pin, 0, last_.at});
    }
  }

  small_vector<region, 2> pins;

 private:
  gpu_platform& gpus_;
  pointer_info last_;
  const memory_owner* held_ = nullptr;
};

void locate_regions(request& work, gpu_platform& gpus, bool for_gpu) {
  const bool batch = work.srcs.size() > 1;
  locator finder(gpus);
  const auto locate_one = [&](region& part, role side) {
    if (is_located(part.at.kind) || part.span.size() == 0) return;
    // Staging a short bytes object in a batch is cheaper than asking whether it is pinned.
    const bool constant = part.at.immutable && (!for_gpu || (batch && !part.owner));
    if (constant || (!for_gpu && part.at.kind == memory_kind::pageable)) {
      part.at = {.maybe_pinned = true};
    } else {
      finder.locate(part, side);
    }
  };
  for (region& part : work.dsts) locate_one(part, role::destination);
  for (region& part : work.srcs) locate_one(part, role::source);
  for (region& pin : finder.pins) work.temporaries.push_back(std::move(pin));
}

// What one pass over a request's regions finds. It also sets the request's two pageable flags.
struct survey {
  bool unlocated = false;
  bool claims_gpu = false;
  bool pinned = false;
  bool files = false;
  int gpu = cpu_ordinal;

  // Returns whether any of the regions may be pageable.
  [[gnu::always_inline]] bool add(const region_list& regions) noexcept {
    bool pageable = false;
    for (const region& part : regions) {
      const memory_kind kind = part.at.kind;
      if (on_gpu(kind)) {
        if (gpu == cpu_ordinal) gpu = part.at.ordinal;
      } else if (kind == memory_kind::pinned) {
        pinned = true;
      } else if (kind == memory_kind::file) {
        files = true;
      } else if (part.span.size() != 0) {
        pageable = unlocated = true;
        claims_gpu = claims_gpu || kind == memory_kind::unknown_gpu;
      }
    }
    return pageable;
  }

  explicit survey(request& work) noexcept {
    work.writes_pageable = add(work.dsts);
    work.reads_pageable = add(work.srcs);
  }
};

// Lists the request's files, and gives each of their regions its index in that list.
[[gnu::noinline]] void number_files(request& work) {
  std::unordered_map<const memory_owner*, std::int16_t> numbers;
  work.for_each_region([&](region& part) {
    if (part.at.kind != memory_kind::file || part.span.size() == 0) return;
    const auto [entry, added] =
        numbers.try_emplace(part.owner.get(), static_cast<std::int16_t>(work.files.size()));
    if (added && numbers.size() > INT16_MAX)
      fail(failure::value, "one call takes at most ", INT16_MAX, " open files; split the batch");
    if (added) work.files.push_back(part.owner->as<open_file>());
    part.at.ordinal = entry->second;
  });
  work.writes_file = std::ranges::any_of(
      work.dsts, [](const region& part) { return part.at.kind == memory_kind::file; });
}

// A forked child inherits shared pinned memory but not the pin, so there it is pageable.
[[gnu::noinline]] void unpin_inherited(request& work) noexcept {
  work.for_each_region([](region& part) {
    if (part.at.kind == memory_kind::pinned && shared_memory::pinned_at(part.span)) {
      part.at = {.follows = part.at.follows};
    }
  });
}

}  // namespace

int locate(request& work, const stream_choice& choice) {
  if (shared_memory::any_on_host() && !back_ends.gpus_if_started()) [[unlikely]]
    unpin_inherited(work);
  survey found(work);
  const bool cpu_stream = choice.known && choice.known->home.ordinal == cpu_ordinal;
  if (found.unlocated) {
    const bool for_gpu =
        found.gpu != cpu_ordinal || found.claims_gpu || (choice.given() && !cpu_stream);
    if (gpu_platform* const gpus = for_gpu ? &back_ends.gpus() : back_ends.gpus_if_started()) {
      locate_regions(work, *gpus, for_gpu);
    } else {
      work.for_each_region([](region& part) {
        if (part.at.kind == memory_kind::unknown_host) part.at.kind = memory_kind::pageable;
      });
    }
    found = survey(work);
  }
  work.reaches_gpu_memory = found.pinned || found.gpu != cpu_ordinal;
  if (found.files) number_files(work);
  if (cpu_stream) check_stream_reaches(choice, found.gpu);
  // A forked child may use no other pinned memory, and this call throws in one.
  if (found.pinned) back_ends.gpus();
  return found.gpu;
}

intrusive_ptr<memory_owner> locate(view& array) {
  if (is_located(array.kind)) return {};
  const bool claims_gpu = array.kind == memory_kind::unknown_gpu;
  gpu_platform* const gpus = claims_gpu ? &back_ends.gpus() : back_ends.gpus_if_in_use();
  if (!gpus || (array.nbytes == 0 && !claims_gpu)) return {};
  pointer_info found =
      array.nbytes != 0
          ? locate_or_refuse(*gpus, array.span(), array.kind)
          : pointer_info{{static_cast<std::int16_t>(gpus->current().ordinal), memory_kind::device}};
  if (found.gpu_readonly && !array.readonly) {
    // Host memory is left unlocated, so that each use is routed by whether it writes.
    if (!claims_gpu) return {};
    array.readonly = true;
  }
  if (found.at.kind != memory_kind::pageable) {
    array.kind = found.at.kind;
    array.ordinal = found.at.ordinal;
  }
  return std::move(found.pin);
}

}  // namespace devbuf
