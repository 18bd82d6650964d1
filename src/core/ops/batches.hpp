// Builds the request of a call with many pieces. The Python and C fronts differ only in how they
// read an operand, so each passes its own Reader and List:
//
//   reader.add(work, side, operand)      Adds one operand to the request, and returns its view.
//   list.add_to(work, reader, side, i)   Adds item i likewise, and checks a destination. An error
//                                        names the item.
//   list.size(), list.name()
//   list.check_unchanged(reader)         Refuses a list that the operands' own code has changed.
//   reader.check_unchanged(work)         Refuses operands whose bytes that code has moved.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/plan/checks.hpp"

namespace devbuf {

// Adds every item, and returns their total size.
template <class Reader, class List>
std::size_t add_all(request& work, Reader& reader, role side, const List& pieces) {
  work.regions(side).reserve(pieces.size());
  std::size_t total = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    add_to_total(total, pieces.add_to(work, reader, side, i).nbytes, pieces.name(), i);
  }
  return total;
}

template <class Reader, class List>
void add_sources(request& work, Reader& reader, const List& srcs) {
  add_all(work, reader, role::source, srcs);
  srcs.check_unchanged(reader);
  reader.check_unchanged(work);
}

// The operands of a gather or a scatter: pieces that lie end to end along one contiguous whole.
struct series {
  const view& whole;
  std::size_t total;  // the bytes in all the pieces

  // For a Reader or a Writer: cuts the request down to the bytes that fit from `position` on, and
  // returns how many those are.
  std::size_t take_from(std::size_t position, request& work) const noexcept {
    const std::size_t taken = std::min(total, whole.nbytes - position);
    work.narrow_series(position, taken);
    return taken;
  }
};

// `whole` is read last, so that no code that a piece runs can change it after it was described.
template <class Reader, class List, class Whole>
series add_series(request& work, Reader& reader, const List& pieces, Whole whole) {
  const bool gathering = work.shape == request::form::gather;
  const std::size_t total =
      add_all(work, reader, gathering ? role::source : role::destination, pieces);
  const view& described = reader.add(work, gathering ? role::destination : role::source, whole);
  pieces.check_unchanged(reader);
  reader.check_unchanged(work);
  return {described, total};
}

// Like add_series(), for a gather with cast=True. The total counts the bytes that will be written.
template <class Reader, class List, class Whole>
series add_cast_series(request& work, Reader& reader, const List& pieces, Whole whole) {
  small_vector<dtype, 16> types;
  const auto about_piece = [&](std::size_t i, auto check) {
    try {
      return check();
    } catch (error& problem) {
      problem.prefix_piece(pieces.name(), i);
      throw;
    }
  };
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const view& src = pieces.add_to(work, reader, role::source, i);
    about_piece(i, [&] { check_typed(src, "source"); });
    types.push_back(src.type);
  }
  const view& dst = reader.add(work, role::destination, whole);
  pieces.check_unchanged(reader);
  reader.check_unchanged(work);
  check_typed(dst, "destination");
  std::size_t total = 0;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    work.casts.push_back(
        i != 0 && types[i] == types[i - 1] ? work.casts.back() : about_piece(i, [&] {
          return conversion_between(dst.type, types[i]);
        }));
    add_to_total(total, work.converted_size(i), pieces.name(), i);
  }
  return {dst, total};
}

template <class Reader, class List, class Check>
void add_pairs(request& work, Reader& reader, const List& dsts, const List& srcs, Check check) {
  check_same_length("destinations", dsts.size(), "sources", srcs.size());
  work.dsts.reserve(dsts.size());
  work.srcs.reserve(srcs.size());
  for (std::size_t i = 0; i < dsts.size(); ++i) {
    const view& src = srcs.add_to(work, reader, role::source, i);
    const view& dst = dsts.add_to(work, reader, role::destination, i);
    try {
      check(dst, src);
    } catch (error& problem) {
      problem.prefix_piece(nullptr, i);
      throw;
    }
  }
  dsts.check_unchanged(reader);
  srcs.check_unchanged(reader);
  reader.check_unchanged(work);
}

template <class Reader, class List>
void add_batch(request& work, Reader& reader, const List& dsts, const List& srcs, bool casting) {
  const auto plain = [](const view& dst, const view& src) { check_pair(dst, src); };
  if (!casting) return add_pairs(work, reader, dsts, srcs, plain);
  add_pairs(work, reader, dsts, srcs, [&](const view& dst, const view& src) {
    work.casts.push_back(check_cast_pair(dst, src));
  });
}

template <class Reader, class List>
void add_layers(request& work, Reader& reader, const List& dsts, const List& srcs,
                const block_checker& indices) {
  add_pairs(work, reader, dsts, srcs,
            [&](const view& dst, const view& src) { indices.check_layer(dst, src); });
}

}  // namespace devbuf
