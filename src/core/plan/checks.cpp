#include "core/plan/checks.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/array/conversion.hpp"
#include "core/array/pattern.hpp"
#include "core/array/self_overlap.hpp"

namespace devbuf {
namespace {

std::size_t bytes_from(const view& array, std::size_t first_axis) {
  std::size_t bytes = array.type.itemsize;
  for (std::size_t i = first_axis; i < array.shape.size(); ++i) {
    bytes *= static_cast<std::size_t>(array.shape[i]);
  }
  return bytes;
}

bool is_raw(const view& array) noexcept { return array.untyped || array.type.raw(); }

ssize_array long_axes(const view& array, std::size_t first_axis) {
  ssize_array lengths;
  for (std::size_t i = first_axis; i < array.shape.size(); ++i) {
    if (array.shape[i] > 1) lengths.push_back(array.shape[i]);
  }
  return lengths;
}

[[noreturn]] void refuse_types(const view& dst, const view& src, const char* role,
                               const char* remedy) {
  const std::string dst_name = dtype_name(dst.type);
  const std::string src_name = dtype_name(src.type);
  fail(failure::type, "the destination holds ", dst_name, " but the ", role, " holds ", src_name,
       dst_name == src_name ? " with other fields" : "", "; this call converts nothing, so ",
       remedy);
}

void check_shapes(const view& dst, const view& src, std::size_t first_axis) {
  const bool comparable = std::min(dst.shape.size(), src.shape.size()) >= first_axis + 2;
  if (comparable && !std::equal(dst.shape.begin() + first_axis, dst.shape.end(),
                                src.shape.begin() + first_axis, src.shape.end())) {
    const ssize_array dst_axes = long_axes(dst, first_axis);
    const ssize_array src_axes = long_axes(src, first_axis);
    if (dst_axes.size() >= 2 && src_axes.size() >= 2 && dst_axes != src_axes) {
      fail(failure::value, "the destination has shape ", tuple_text(dst.shape),
           " but the source has ", tuple_text(src.shape), "; transpose or flatten one of them");
    }
  }
}

// The position of an index that has appeared before, or the list's size if none has.
std::size_t find_repeat(std::span<const std::ptrdiff_t> indices, std::size_t largest) {
  using numbered = std::pair<std::ptrdiff_t, std::size_t>;
  // Usually we mark each index in a map. It has a byte for each, because setting a bit would make
  // each store wait for the one before.
  constexpr std::size_t stack_bytes = 4096;
  constexpr std::size_t most_bytes =
      most_pieces * sizeof(numbered);  // the memory that sorting can take
  if (largest < std::clamp(64 * indices.size(), stack_bytes, most_bytes)) {
    small_vector<bool, stack_bytes> seen;
    seen.resize(largest + 1);
    bool* const marks = seen.data();
    const auto again = [marks](std::ptrdiff_t index) { return std::exchange(marks[index], true); };
    return static_cast<std::size_t>(std::ranges::find_if(indices, again) - indices.begin());
  }
  // Few indices into a huge array: a map of marks would cost more than sorting.
  std::vector<numbered> sorted(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) sorted[i] = {indices[i], i};
  std::ranges::sort(sorted);
  const auto repeat = std::ranges::adjacent_find(sorted, {}, [](auto each) { return each.first; });
  return repeat == sorted.end() ? indices.size() : repeat[1].second;
}

// Refuses a negative index, and if `unique` a repeated one. Returns the largest.
std::ptrdiff_t check_indices(std::span<const std::ptrdiff_t> indices, const char* name,
                             bool unique) {
  if (indices.empty()) return -1;
  // As unsigned, a negative index is larger than any other.
  const std::size_t largest = std::transform_reduce(
      indices.begin(), indices.end(), std::size_t{0},
      [](std::size_t a, std::size_t b) { return std::max(a, b); }, std::identity());
  if (const auto found = static_cast<std::ptrdiff_t>(largest); found < 0) {
    const auto at = std::ranges::find(indices, found) - indices.begin();
    fail(failure::index, name, "[", at, "] is ", found, ", and an index cannot be negative");
  }
  if (const std::size_t at = unique ? find_repeat(indices, largest) : indices.size();
      at != indices.size()) {
    fail(failure::value, name, "[", at, "] repeats the destination block ", indices[at]);
  }
  return static_cast<std::ptrdiff_t>(largest);
}

void check_in_range(std::span<const std::ptrdiff_t> indices, const char* name,
                    std::ptrdiff_t blocks) {
  for (std::size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] >= blocks) {
      fail(failure::index, name, "[", i, "] is ", indices[i], ", out of range for ", blocks,
           " blocks");
    }
  }
}

}  // namespace

void check_piece_count(std::size_t count) {
  if (count > most_pieces) {
    fail(failure::value, "one call takes at most ", most_pieces, " items; split the batch");
  }
}

void check_dimension_count(std::size_t count, const char* what) {
  if (count > most_dimensions) {
    fail(failure::value, what, " has ", count, " dimensions, and the most is ", most_dimensions);
  }
}

void check_awkward_destination(const view& dst) {
  if (dst.readonly) fail(failure::value, "the destination is read-only");
  if (dst.hides_fields) {
    fail(failure::value,
         "the destination is a selection of a record's fields, and writing it would overwrite the "
         "others; copy each field by itself");
  }
  if (overlaps_itself(dst)) {
    fail(failure::value, "the destination's elements overlap one another (shape ",
         tuple_text(dst.shape), ", strides ", tuple_text(dst.strides), ")");
  }
}

void refuse_moved() {
  fail(failure::value,
       "the tensor's bytes have been freed or moved (as by resize_ or share_memory_) since it was "
       "described; make the Array or Buffer anew, and leave a tensor alone while it is in use");
}

bool check_unmoved(const memory_owner* owner) {
  const memory_state now = owner ? owner->state_of_memory() : memory_state::fixed;
  if (now == memory_state::moved) refuse_moved();
  return now != memory_state::fixed;
}

bool check_unmoved(const request& work) {
  bool resizable = false;
  for (const region_list* side : {&work.dsts, &work.srcs}) {
    for (const region& part : *side) resizable |= check_unmoved(part.owner.get());
  }
  return resizable;
}

bool can_check_unmoved(const request& work) noexcept {
  const auto unknown = [](const region& part) {
    return part.owner && part.owner->state_of_memory() == memory_state::unknown;
  };
  return std::ranges::none_of(work.dsts, unknown) && std::ranges::none_of(work.srcs, unknown);
}

void check_contiguous(const view& array, const char* role) {
  if (!array.c_contiguous) {
    fail(failure::value, "the ", role, " must be C-contiguous, but has shape ",
         tuple_text(array.shape), " and strides ", tuple_text(array.strides));
  }
}

void check_within(const view& array, extent bounds, const char* whose) {
  if (array.nbytes != 0 && !bounds.contains(array.span())) {
    fail(failure::value, "shape ", tuple_text(array.shape), " with strides ",
         tuple_text(array.strides), " reaches outside the ", whose, "'s ", bounds.size(), " bytes");
  }
}

std::size_t check_position(std::ptrdiff_t position, std::size_t size) {
  if (position < 0 || std::cmp_greater(position, size)) {
    fail(failure::value, "position ", position, " is outside 0 to ", size);
  }
  return static_cast<std::size_t>(position);
}

std::size_t check_match(const view& dst, const view& src, std::size_t first_axis) {
  if (dst.type != src.type && !is_raw(dst) && !is_raw(src)) {
    const bool convertible =
        first_axis == 0 && is_allowed({scalar_of(dst.type), scalar_of(src.type)});
    refuse_types(dst, src, "source", convertible ? "pass cast=True" : "convert the source first");
  }
  const std::size_t size = bytes_from(dst, first_axis);
  if (const std::size_t other = bytes_from(src, first_axis); size != other) {
    fail(failure::value, first_axis == 0 ? "the destination has " : "a destination block has ",
         size, " bytes but ", first_axis == 0 ? "the source has " : "a source block has ", other);
  }
  if (dst.type.itemsize == src.type.itemsize && size != 0) check_shapes(dst, src, first_axis);
  return size;
}

void check_typed(const view& array, const char* role) {
  if (array.untyped) {
    fail(failure::type, "cast=True needs the ", role,
         "'s element type, but it is raw bytes; give it one, as with Buffer.view");
  }
}

conversion conversion_between(const dtype& dst, const dtype& src) {
  if (dst == src) return {};
  const conversion cast{scalar_of(dst), scalar_of(src)};
  if (is_allowed(cast)) return cast;
  const bool numbers = cast.to != scalar::none && cast.from != scalar::none;
  fail(failure::type, "there is no conversion from ", dtype_name(src), " to ", dtype_name(dst),
       dst.swapped || src.swapped        ? ", as one has a foreign byte order"
       : numbers && !is_float(cast.from) ? ", which cannot hold all its values"
                                         : "",
       "; convert the source first");
}

conversion check_cast_pair(const view& dst, const view& src) {
  check_typed(dst, "destination");
  check_typed(src, "source");
  const conversion cast = conversion_between(dst.type, src.type);
  const auto elements = [](const view& array) {
    return array.nbytes / std::max<std::size_t>(array.type.itemsize, 1);
  };
  if (elements(dst) != elements(src)) {
    fail(failure::value, "the destination has ", elements(dst), " elements but the source has ",
         elements(src));
  }
  if (dst.nbytes != 0) check_shapes(dst, src, 0);
  return cast;
}

void check_value_type(const view& dst, const view& value) {
  const auto raw = [](const view& array) {
    return array.untyped || array.type.kind == element::opaque;
  };
  if (!raw(dst) && !raw(value) && dst.type != value.type) {
    refuse_types(dst, value, "value", "pass a plain number, or bytes to repeat their bits");
  }
}

void check_pattern_width(std::size_t width) {
  if (width == 0 || width > pattern::widest) {
    fail(failure::value, "a pattern has 1 to ", pattern::widest, " bytes, not ", width);
  }
}

void check_same_length(const char* first_name, std::size_t first, const char* second_name,
                       std::size_t second) {
  if (first != second) {
    fail(failure::value, "there are ", first, " ", first_name, " but ", second, " ", second_name);
  }
}

void fit_series(request& work, const view& whole, std::size_t total) {
  const bool gathering = work.shape == request::form::gather;
  const char* const name = gathering ? "destination" : "source";
  if (gathering) check_destination(whole);
  check_contiguous(whole, name);
  if (total > whole.nbytes) {
    const auto size_of_piece = [&](std::size_t i) {
      return gathering ? work.converted_size(i) : work.size_of(work.dsts[i]);
    };
    std::size_t index = 0;
    for (std::size_t end = 0; (end += size_of_piece(index)) <= whole.nbytes;) ++index;
    refuse_piece(nullptr, index,
                 concat(" does not fit: the pieces hold ", total, " bytes but the ", name, " has ",
                        whole.nbytes));
  }
  work.narrow_series(0, total);
}

block_checker::block_checker(const request& work)
    : work_(work),
      largest_dst_(check_indices(work.dst_index, "dst_index", true)),
      largest_src_(check_indices(work.src_index, "src_index", false)) {
  check_same_length("destination indices", work.dst_index.size(), "source indices",
                    work.src_index.size());
}

void block_checker::check_layer(const view& dst, const view& src) const {
  check_match(dst, src, 1);
  if (largest_dst_ >= dst.shape[0]) check_in_range(work_.dst_index, "dst_index", dst.shape[0]);
  if (largest_src_ >= src.shape[0]) check_in_range(work_.src_index, "src_index", src.shape[0]);
}

}  // namespace devbuf
