#include "cuda/transfer/copies.hpp"

#include "cuda/transfer/launches.hpp"
#include "cuda/transfer/tiled.hpp"

namespace devbuf::cuda {
namespace {

// Queues the rows as one 2D copy. Returns false if the driver will not take their pitches.
bool try_pitched(const target& on, const rows& part) {
  const auto fits = [&](std::ptrdiff_t pitch) {
    return std::cmp_greater_equal(pitch, part.width) &&
           std::cmp_less_equal(pitch, on.gpu.ctx.widest_pitch);
  };
  if (part.count == 1 || !fits(part.dst_pitch) || !fits(part.src_pitch)) return false;
  CUDA_MEMCPY2D copy{};
  copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_UNIFIED;
  copy.srcDevice = part.src;
  copy.srcPitch = static_cast<std::size_t>(part.src_pitch);
  copy.dstDevice = part.dst;
  copy.dstPitch = static_cast<std::size_t>(part.dst_pitch);
  copy.WidthInBytes = part.width;
  copy.Height = part.count;
  const CUresult result = driver.copy_pitched.attempt(&copy, on.raw);
  if (result == CUDA_ERROR_INVALID_VALUE) return false;
  check(result, driver.copy_pitched.name);
  on.how.count(route::pitched, part.width * part.count);
  return true;
}

// The driver's copy from the host to pinned memory would block the caller, so it needs the kernel.
bool can_launch(const target& on, const piece_list& pieces, link over) {
  return on.try_for_kernels(over) ||
         (std::ranges::any_of(pieces.flat, &piece::host_to_pinned) && on.wait_for_kernels(over));
}

// Collects flat copies for the copy engine.
class copy_list {
 public:
  // With `merging`, a copy that continues the last one on both sides is joined to it.
  void add(address dst, address src, std::size_t size, bool merging) {
    bytes_ += size;
    if (merging && !sizes_.empty() && dst == dsts_.back() + sizes_.back() &&
        src == srcs_.back() + sizes_.back()) {
      sizes_.back() += size;
      return;
    }
    dsts_.push_back(dst);
    srcs_.push_back(src);
    sizes_.push_back(size);
  }

  // One batched call spares the copy engine a pause of some microseconds after each copy.
  void queue(const target& on) {
    if (sizes_.size() > 1 && can_batch(on)) {
      copy_attributes attributes;
      std::size_t first = 0;
      std::size_t failed = 0;
      driver.copy_batch(dsts_.data(), srcs_.data(), sizes_.data(), sizes_.size(), &attributes,
                        &first, std::size_t{1}, &failed, on.raw);
      return on.how.count(route::memcpy, bytes_);
    }
    for (std::size_t i = 0; i < sizes_.size(); ++i) queue_memcpy(on, dsts_[i], srcs_[i], sizes_[i]);
  }

  static bool can_batch(const target& on) noexcept {
    return driver.copy_batch.address && !is_default(address_of(on.raw)) &&
           on.gpu.ctx.pins_keep_address;
  }

 private:
  small_vector<CUdeviceptr, 32> dsts_;
  small_vector<CUdeviceptr, 32> srcs_;
  small_vector<std::size_t, 32> sizes_;
  std::size_t bytes_ = 0;
};

}  // namespace

void queue_strided_copy(const target& on, const strided_piece& part, link over) {
  if (!suits_pitched(part, over) && on.wait_for_kernels(over)) {
    if (!try_launch_tiled(on, part, over)) launch_strided_copy(on, part, over);
    return;
  }
  for_each_rows(part.dst, part.src, part.begin, part.end, [&](const rows& block) {
    if (try_pitched(on, block)) return;
    for_each_row(block, [&](address dst, address src) {
      on.how.stop.poll();
      queue_memcpy(on, dst, src, block.width);
    });
  });
}

void queue_copies(const target& on, const piece_list& pieces, link over) {
  const bool by_kernel = worth_a_kernel(pieces, over) && can_launch(on, pieces, over);
  const bool all_launched = by_kernel && launch_copies(on, pieces.flat, over);
  for (const piece& part : pieces.flat) {
    if (all_launched) break;
    if (by_kernel && suits_kernel(part, over)) continue;
    if (&part != pieces.flat.begin()) on.how.stop.poll();
    queue_memcpy(on, part.dst, part.src, part.size);
  }
  for (const strided_piece& part : pieces.strided) {
    if (&part != pieces.strided.begin()) on.how.stop.poll();
    if (!part.cast) queue_strided_copy(on, part, over);
  }
}

void queue_engine_copy(const target& on, const strided_piece& part) {
  if (!(part.dst.contiguous() && part.src.contiguous()) && suits_pitched(part, link::bus)) {
    return queue_strided_copy(on, part, link::bus);
  }
  // Neighbouring blocks of one array can be one copy. Neighbouring layers may be two allocations.
  const auto is_one_array = [](const strided_layout& side) {
    return side.contiguous() ||
           (side.axes.size() == 1 && std::cmp_equal(side.axes[0].stride, side.run));
  };
  const bool merging = is_one_array(part.dst) && is_one_array(part.src);
  copy_list copies;
  for_each_rows(part.dst, part.src, part.begin, part.end, [&](const rows& block) {
    for_each_row(block,
                 [&](address dst, address src) { copies.add(dst, src, block.width, merging); });
  });
  copies.queue(on);
}

bool try_engine_copies(const target& on, const piece_list& pieces) {
  if (pieces.flat.empty() || !pieces.strided.empty()) return false;
  const bool long_enough = pieces.flat_bytes() >= pieces.flat.size() * tuning.engine_run_min;
  if (on.gpu.kernels.loaded() && !(long_enough && copy_list::can_batch(on))) return false;
  copy_list copies;
  for (const piece& part : pieces.flat) copies.add(part.dst, part.src, part.size, false);
  copies.queue(on);
  return true;
}

}  // namespace devbuf::cuda
