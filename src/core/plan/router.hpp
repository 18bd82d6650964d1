// Puts each piece into the list of a plan that suits the memory on its two sides.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <utility>

#include "core/plan/plan.hpp"
#include "core/plan/request.hpp"
#include "core/plan/routes.hpp"

namespace devbuf {

// The planner's helper for one plan. It remembers the last choice, since a batch is mostly alike.
class router {
 public:
  router(plan& result, std::size_t pieces_expected) noexcept
      : plan_(result), expected_(pieces_expected) {}

  [[gnu::always_inline]] void add(address dst, memory_location dst_at, address src,
                                  memory_location src_at, std::size_t size) {
    // Most pieces go the same way as the one before.
    const auto locations = std::bit_cast<std::uint64_t>(std::array{dst_at, src_at});
    if (!last_list_ || locations != last_locations_) [[unlikely]] {
      last_locations_ = locations;
      return add_unlike(dst, dst_at, src, src_at, size);
    }
    last_list_->append({dst, src, size, like_.dst_follows, like_.src_follows, like_.host_to_pinned,
                        like_.maybe_pinned});
  }

  // `size` counts the destination's bytes. A conversion must not be between two GPUs.
  void add(strided_layout dst, memory_location dst_at, strided_layout src, memory_location src_at,
           std::size_t size, conversion cast = {}) {
    stop_merging();
    if (has_file(dst_at, src_at)) [[unlikely]] {
      file_piece& added = plan_.files.emplace_back(dst.base, src.base, size, dst_at, src_at);
      if (dst.contiguous() && src.contiguous() && !cast) return;
      added.strided = std::make_unique<strided_piece>(
          strided_piece{std::move(dst), std::move(src), 0, size, false, cast});
      return;
    }
    if (crosses(dst_at, src_at)) {
      plan_.crossings.push_back(
          {{std::move(dst), std::move(src), 0, size}, dst_at.ordinal, src_at.ordinal});
      return;
    }
    if (dst.contiguous() && src.contiguous() && !cast) {
      return list_for(dst_at, src_at)
          .append({.dst = dst.base,
                   .src = src.base,
                   .size = size,
                   .host_to_pinned = host_to_pinned(dst_at, src_at),
                   .maybe_pinned = src_at.maybe_pinned});
    }
    strided_piece part{
        std::move(dst), std::move(src), 0, size, host_to_pinned(dst_at, src_at), cast};
    const bool up = dst_at.kind > src_at.kind;
    const memory_location near = up ? dst_at : src_at;
    const memory_location far = up ? src_at : dst_at;
    const bool pageable = far.kind == memory_kind::pageable;
    const bool over_bus =
        !by_cpu(dst_at, src_at) && (pageable || on_gpu(near.kind) != on_gpu(far.kind));
    if (over_bus && suits_two_hops(part, up, pageable)) {
      plan_for(near).two_hops.push_back({std::move(part), up, pageable});
    } else {
      list_for(dst_at, src_at).strided.push_back(std::move(part));
    }
  }

  // Says that the next piece must not be merged with the last one, since something came between.
  void stop_merging() noexcept { last_list_ = nullptr; }

  static bool crosses(memory_location dst, memory_location src) noexcept {
    return dst.ordinal != src.ordinal && on_gpu(dst.kind) && on_gpu(src.kind);
  }

  static bool has_file(memory_location dst, memory_location src) noexcept {
    return dst.kind == memory_kind::file || src.kind == memory_kind::file;
  }

  bool by_cpu(memory_location dst, memory_location src) const noexcept {
    return plan_.ordinal == cpu_ordinal || (dst.kind == memory_kind::pageable && !on_gpu(src.kind));
  }

  // The plan of the GPU that can reach this memory.
  plan& plan_for(memory_location at) {
    if (!on_gpu(at.kind) || at.ordinal == plan_.ordinal) [[likely]]
      return plan_;
    const auto found = std::ranges::find(plan_.elsewhere, at.ordinal, &plan::ordinal);
    if (found != plan_.elsewhere.end()) return *found;
    stop_merging();
    return plan_.elsewhere.emplace_back(at.ordinal);
  }

 private:
  [[gnu::noinline]] void add_unlike(address dst, memory_location dst_at, address src,
                                    memory_location src_at, std::size_t size) {
    if (crosses(dst_at, src_at) || has_file(dst_at, src_at)) {
      return add(strided_layout{dst, size, {}}, dst_at, strided_layout{src, size, {}}, src_at,
                 size);
    }
    piece_list& list = list_for(dst_at, src_at);
    list.flat.reserve(std::exchange(expected_, 0));
    const auto follows = [](memory_location at) {
      return at.follows || at.kind == memory_kind::pageable;
    };
    like_ = {dst,
             src,
             size,
             follows(dst_at),
             follows(src_at),
             host_to_pinned(dst_at, src_at),
             src_at.maybe_pinned};
    piece next = like_;
    // `follows` refers to the region before, so it means nothing if that went to another list.
    if (std::exchange(last_list_, &list) != &list) next.dst_follows = next.src_follows = false;
    list.append(next);
  }

  static bool host_to_pinned(memory_location dst, memory_location src) noexcept {
    return dst.kind == memory_kind::pinned && !on_gpu(src.kind);
  }

  piece_list& list_for(memory_location dst, memory_location src) {
    if (by_cpu(dst, src)) return plan_.host;
    plan& target = plan_for(on_gpu(dst.kind) ? dst : src);
    if (dst.kind == memory_kind::pageable) return target.downloads;
    if (src.kind == memory_kind::pageable) return target.uploads;
    if (dst.kind == memory_kind::pinned && on_gpu(src.kind)) target.bus_link = link::bus_to_host;
    return on_gpu(dst.kind) && on_gpu(src.kind) ? target.local : target.bus;
  }

  plan& plan_;
  std::size_t expected_;  // the number of pieces, which the first list to be used reserves
  piece_list* last_list_ = nullptr;
  std::uint64_t last_locations_ = 0;
  piece like_{};  // its flags are those for the last pair of locations
};

}  // namespace devbuf
