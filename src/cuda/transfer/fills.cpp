#include "cuda/transfer/fills.hpp"

#include "cuda/transfer/copies.hpp"
#include "cuda/transfer/launches.hpp"

namespace devbuf::cuda {
namespace {

void set_words(const target& on, const direct_call& call) {
  queue_memset(on.gpu.ctx, on.raw, call);
  on.how.count(route::memset, call.size);
}

void set_column(const target& on, address dst, std::size_t pitch, std::byte value,
                std::size_t count) {
  driver.set8_pitched(dst, pitch, static_cast<unsigned char>(value), std::size_t{1}, count, on.raw);
  on.how.count(route::memset, count);
}

// Fills a contiguous run without a kernel. It seeds the start with one strided memset for each byte
// of the pattern, and then doubles the filled part by copying.
void fill_run(const target& on, const fill_piece& fill, address dst, std::size_t size,
              const pattern& value) {
  constexpr std::size_t seed_repeats = 256;
  if (value.is_word_for(dst, size)) return set_words(on, {dst, size, fill.kind, 0, &value});
  const address mapped = memset_address(on.gpu.ctx, fill.kind, dst);
  const std::size_t width = value.width();
  const std::size_t seed = std::min(size, seed_repeats * width);
  for (std::size_t i = 0; i < std::min(width, seed); ++i) {
    set_column(on, mapped + i, width, value.data()[i], (seed - i + width - 1) / width);
  }
  for (std::size_t done = seed; done < size; done *= 2) {
    queue_memcpy(on, dst + done, dst, std::min(done, size - done));
  }
}

[[gnu::noinline]] void fill_by_driver(const target& on, const fill_piece& fill) {
  const std::size_t size = fill.dst.size();
  const pattern& value = *fill.value;
  // The "source" is a contiguous layout at address 0, so a row's `src` is its position in the fill.
  for_each_rows(fill.dst, strided_layout{0, size, {}}, 0, size, [&](const rows& block) {
    const bool by_columns = block.width < block.count && block.width % value.width() == 0 &&
                            block.dst_pitch > 0 &&
                            std::cmp_less_equal(block.dst_pitch, on.gpu.ctx.widest_pitch);
    if (by_columns) {
      for (std::size_t i = 0; i < block.width; ++i) {
        on.how.stop.poll();
        set_column(on, memset_address(on.gpu.ctx, fill.kind, block.dst) + i,
                   static_cast<std::size_t>(block.dst_pitch),
                   value.data()[(block.src + i) % value.width()], block.count);
      }
      return;
    }
    for_each_row(block, [&](address dst, address position) {
      on.how.stop.poll();
      fill_run(on, fill, dst, block.width, value.from(position));
    });
  });
}

}  // namespace

void queue_fill(const target& on, const fill_piece& fill) {
  if (fill.dst.contiguous() && fill.value->is_word_for(fill.dst.base, fill.dst.run)) {
    return set_words(on, {fill.dst.base, fill.dst.run, fill.kind, 0, fill.value});
  }
  const link over = fill.kind == memory_kind::pinned ? link::bus : link::local;
  // The driver fills a run with a few calls, but from the host to pinned memory those would block.
  const bool driver_will_do = fill.dst.contiguous() && over == link::local;
  if (!(driver_will_do ? on.try_for_kernels(over) : on.wait_for_kernels(over)))
    return fill_by_driver(on, fill);
  launch_fill(on, fill.dst, *fill.value, over);
}

}  // namespace devbuf::cuda
