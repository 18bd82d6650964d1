#include "core/request.hpp"

namespace devbuf {

void request::set_walk(region& part, walk path) {
  walks.push_back(std::move(path));
  part.walk_number = static_cast<std::uint32_t>(walks.size());
}

void request::add_blocks(role side, const view& array, owner* keep) {
  region& added = add_region(side, array, keep);
  if (array.nbytes == 0) return;
  walk path = walk::over(array, 1);
  path.axes.push_back({static_cast<std::size_t>(array.shape[0]), array.strides[0]});
  set_walk(added, std::move(path));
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
    const bool same_gpu = on_gpu(part.at.where) && part.at.ordinal == known.at.ordinal;
    if (!is_default(handle) || same_gpu) return;
  }
  producers.push_back({handle, side, static_cast<std::uint32_t>(regions(side).size() - 1)});
}

}  // namespace devbuf
