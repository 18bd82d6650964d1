#include "core/array/shared_bytes.hpp"

#include <algorithm>

#include "core/array/paired_layout.hpp"

namespace devbuf {
namespace {

// A set of bytes: a run, repeated along axes whose strides are positive and ascending.
struct lattice {
  std::ptrdiff_t base;
  std::ptrdiff_t reach;  // from the first byte to just past the last
  std::span<const axis> axes;

  std::ptrdiff_t end() const noexcept { return base + reach; }
  std::ptrdiff_t outer_stride() const noexcept { return axes.empty() ? 0 : axes.back().stride; }

  // Keeps only the first step of the outermost axis, and returns how many more there were.
  std::ptrdiff_t peel() noexcept {
    const auto more = static_cast<std::ptrdiff_t>(axes.back().count) - 1;
    reach -= more * outer_stride();
    axes = axes.first(axes.size() - 1);
    return more;
  }
};

bool meet(lattice a, lattice b) noexcept {
  if (a.end() <= b.base || b.end() <= a.base) return false;
  if (a.outer_stride() < b.outer_stride()) std::swap(a, b);
  const std::ptrdiff_t stride = a.outer_stride();
  if (stride == 0) return true;
  std::ptrdiff_t last = a.peel();
  // With equal strides, whether two steps meet depends only on how many steps lie between them.
  std::ptrdiff_t step = b.outer_stride() == stride ? -b.peel() : 0;
  step = std::max(step, (b.base - a.end()) / stride);
  last = std::min(last, (b.end() - a.base) / stride);
  for (; step <= last; ++step) {
    if (meet({a.base + step * stride, a.reach, a.axes}, b)) return true;
  }
  return false;
}

struct placed_array {
  extent span;
  std::size_t index;
  strided_layout sorted;

  lattice bytes() const noexcept {
    return {static_cast<std::ptrdiff_t>(span.low), static_cast<std::ptrdiff_t>(span.size()),
            sorted.axes};
  }
};

bool same_view(const view& a, const view& b) {
  return a.data == b.data && a.type == b.type && a.shape == b.shape &&
         strided_layout::over(a).same_shape(strided_layout::over(b));
}

}  // namespace

std::vector<sharing_pair> find_shared_bytes(std::span<const view* const> arrays,
                                            std::size_t count) {
  std::vector<std::pair<address, std::size_t>> by_address;
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i]->nbytes != 0) by_address.emplace_back(arrays[i]->span().low, i);
  }
  std::ranges::sort(by_address);

  std::vector<sharing_pair> found;
  std::vector<placed_array> reaching;  // the earlier ones that end after the current one begins
  for (const auto& entry : by_address) {
    const view& array = *arrays[entry.second];
    placed_array next{array.span(), entry.second, strided_layout::over(array)};
    reorder(next.sorted);
    std::erase_if(reaching, [&](const auto& each) { return each.span.high <= next.span.low; });
    const auto twin = std::ranges::find_if(
        reaching, [&](const auto& each) { return same_view(*arrays[each.index], array); });
    if (twin != reaching.end()) {
      found.push_back({twin->index, next.index, true});
      continue;
    }
    for (const placed_array& each : reaching) {
      const auto [first, second] = std::minmax(each.index, next.index);
      if (first >= count || !meet(each.bytes(), next.bytes())) continue;
      found.push_back({first, second, false});
      return found;
    }
    reaching.push_back(std::move(next));
  }
  return found;
}

}  // namespace devbuf
