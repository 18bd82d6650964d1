#include "core/ops/checksums.hpp"

#include <algorithm>
#include <map>
#include <vector>

#include "core/base/tuning.hpp"
#include "core/memory/suspendable.hpp"
#include "core/ops/locate.hpp"
#include "core/ops/ordering.hpp"
#include "core/plan/routes.hpp"

namespace devbuf {
namespace {

// A source that must be copied before its checksum can be taken. It has a reference of its own,
// since running a request can take the request's away.
struct copied_source {
  region whole;
  strided_layout bytes;
  u32* remainder;
};

// The sources that must be copied, by the ordinal of their device. Files count as the cpu's.
std::map<int, std::vector<copied_source>> sources_to_copy(const request& work) {
  std::map<int, std::vector<copied_source>> found;
  const intrusive_ptr<memory_owner>* owner = nullptr;
  for (std::size_t i = 0; i < work.srcs.size(); ++i) {
    const region& each = work.srcs[i];
    if (each.span.size() == 0) continue;
    if (!owner || !each.at.follows) owner = &each.owner;
    if (suits_checksum_in_place(each)) continue;
    region whole{each.span, *owner, 0, each.at};
    whole.at.follows = false;
    found[on_gpu(each.at.kind) ? each.at.ordinal : cpu_ordinal].push_back(
        {std::move(whole), work.layout_of(each), &work.remainders[i]});
  }
  return found;
}

// Gathers sources into a temporary of bounded size, and takes their checksums there each time that
// it is full. So checksums get every route that a copy has.
class checksum_copier {
 public:
  checksum_copier(const char* operation, region temporary, stream& on, cancel_token& stop)
      : operation_(operation), temporary_(std::move(temporary)), on_(on), stop_(stop) {}

  // Adds the next of a source's bytes. What is too long is cut along its outermost axis.
  void add(const copied_source& source, strided_layout bytes) {
    const std::size_t capacity = temporary_.span.size();
    if (const std::size_t size = bytes.size(); size <= capacity) {
      if (size > capacity - used_) flush();
      used_ += size;
      parts_.push_back({&source, std::move(bytes)});
      return;
    }
    const axis outer =
        bytes.contiguous() ? axis{std::exchange(bytes.run, 1), 1} : bytes.axes.back();
    if (!bytes.contiguous()) bytes.axes.pop_back();
    const std::size_t step = std::max<std::size_t>(capacity / bytes.size(), 1);
    for (std::size_t i = 0; i < outer.count; i += step) {
      strided_layout slice = bytes;
      slice.base += i * static_cast<address>(outer.stride);
      slice.wrap({std::min(step, outer.count - i), outer.stride});
      add(source, std::move(slice));
    }
  }

  void flush() {
    stop_.poll();
    request gather(operation_, request::form::gather);
    request checksums(operation_, request::form::checksums);
    std::vector<const copied_source*> sources;
    std::vector<u32> remainders;
    address end = temporary_.span.low;
    for (auto& [source, bytes] : parts_) {
      if (sources.empty() || sources.back() != source) {
        sources.push_back(source);
        remainders.push_back(*source->remainder);
        checksums.srcs.push_back({{end, end}, temporary_.owner, 0, temporary_.at});
      }
      end = checksums.srcs.back().span.high += bytes.size();
      region& part = gather.srcs.emplace_back(source->whole);
      if (bytes.contiguous()) {
        part.span = {bytes.base, bytes.base + bytes.run};
      } else {
        gather.layouts.push_back(std::move(bytes));
        part.layout_number = static_cast<std::uint32_t>(gather.layouts.size());
      }
    }
    gather.dsts.push_back({{temporary_.span.low, end}, temporary_.owner, 0, temporary_.at});
    checksums.remainders = remainders.data();
    for (request* step : {&gather, &checksums}) {
      step->counted = false;
      locate(*step, {});
      on_.complete(*step, stop_);
    }
    for (std::size_t i = 0; i < sources.size(); ++i) *sources[i]->remainder = remainders[i];
    parts_.clear();
    used_ = 0;
  }

 private:
  struct part_of_source {
    const copied_source* source;
    strided_layout bytes;
  };

  const char* operation_;
  const region temporary_;
  stream& on_;
  cancel_token& stop_;
  std::vector<part_of_source> parts_;
  std::size_t used_ = 0;
};

region temporary_for(std::span<const copied_source> sources, int ordinal, cancel_token& stop) {
  std::size_t size = 0;
  for (const copied_source& each : sources) {
    size = std::min(size + each.bytes.size(), tuning.crc_copy_max);
  }
  return allocate_temporary(size, ordinal, stop);
}

}  // namespace

void perform_checksums(request& work, std::span<std::uint32_t> crcs, const stream_choice& choice,
                       cancel_token& stop) {
  const resident_scope resident(work);
  const int ordinal = locate(work, choice);
  const intrusive_ptr<stream> on =
      choice.given() ? choice.resolve(ordinal)
                     : intrusive_ptr<stream>::retain(&device_at(ordinal).default_stream());
  if (choice.given()) {
    on->synchronize(stop);
  } else {
    order_without_stream(work, ordinal, stop);
  }
  std::ranges::fill(crcs, UINT32_MAX);
  work.remainders = crcs.data();
  const auto copied = sources_to_copy(work);
  // complete() waits for every source's producer, also for the sources that are copied below.
  on->complete(work, stop);
  for (const auto& [place, sources] : copied) {
    checksum_copier copier(work.name, temporary_for(sources, place, stop), *on, stop);
    for (const copied_source& each : sources) copier.add(each, each.bytes);
    copier.flush();
  }
  for (std::uint32_t& each : crcs) each = ~each;
}

}  // namespace devbuf
