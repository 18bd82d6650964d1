#include "core/plan/request.hpp"

#include "core/base/error.hpp"

namespace devbuf {

void request::add_strided(role side, const view& array, memory_owner* owner) {
  const bool blocks = shape == form::blocks;
  if (blocks && array.shape.empty())
    fail(failure::value, "an array of blocks needs at least one axis");
  region& added = add_region(side, array, owner);
  if (array.nbytes == 0) return;
  strided_layout& layout = layouts.emplace_back(strided_layout::over(array, blocks ? 1 : 0));
  if (blocks) layout.axes.push_back({static_cast<std::size_t>(array.shape[0]), array.strides[0]});
  added.layout_number = static_cast<std::uint32_t>(layouts.size());
}

void request::narrow_series(std::size_t offset, std::size_t size) noexcept {
  region& whole = (shape == form::gather ? dsts : srcs)[0];
  whole.span = {whole.span.low + offset, whole.span.low + offset + size};
  if (size != 0) return;
  whole = {};
  producers.clear();
}

void request::add_producer(role side, stream_handle handle) {
  const region& part = regions(side).back();
  if (part.span.size() == 0) return;
  if (!producers.empty() && producers.back().handle == handle) {
    const region& known = regions(producers.back().side)[producers.back().index];
    const bool same_gpu = on_gpu(part.at.kind) && part.at.ordinal == known.at.ordinal;
    if (!is_default(handle) || same_gpu) return;
  }
  producers.push_back({handle, side, static_cast<std::uint32_t>(regions(side).size() - 1)});
}

}  // namespace devbuf
