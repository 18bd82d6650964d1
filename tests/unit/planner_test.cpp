#include "core/plan/planner.hpp"

#include "core/array/self_overlap.hpp"
#include "core/plan/routes.hpp"
#include "unit_tests.hpp"

namespace {

using namespace devbuf;

constexpr address gpu = 0x10000000;
constexpr address host = 0x70000000;

struct allocation_stand_in final : memory_owner {};

view bytes_at(address start, std::size_t size, memory_kind kind, std::int16_t ordinal = 0) {
  view array{.kind = kind, .ordinal = ordinal};
  array.set_bytes(start, size);
  return array;
}

view floats_at(address start, memory_kind kind, ssize_array shape, ssize_array strides = {}) {
  view array{.data = start,
             .kind = kind,
             .ordinal = 0,
             .type = {4, 0, element::real},
             .shape = std::move(shape),
             .strides = std::move(strides)};
  array.measure();
  return array;
}

class scene final : temporary_source {
 public:
  explicit scene(request::form form = request::form::pairs, int ordinal = 0)
      : work("test", form), result(ordinal) {}

  void pair(const view& dst, const view& src, bool same_allocations = true) {
    work.add(role::destination, dst,
             same_allocations ? dst_.get() : intrusive_ptr<allocation_stand_in>::make().get());
    work.add(role::source, src, src_.get());
  }

  const plan& planned() {
    make_plan(work, result, *this);
    return result;
  }

  request work;
  plan result;

 private:
  region take(std::size_t size, int ordinal) override {
    return {{0x50000000, 0x50000000 + size},
            {},
            0,
            {static_cast<std::int16_t>(ordinal),
             ordinal == cpu_ordinal ? memory_kind::pageable : memory_kind::device}};
  }

  intrusive_ptr<memory_owner> dst_ = intrusive_ptr<allocation_stand_in>::make();
  intrusive_ptr<memory_owner> src_ = intrusive_ptr<allocation_stand_in>::make();
};

TEST(each_pair_of_places_has_its_list) {
  using enum memory_kind;
  const auto only_list = [](memory_kind dst, memory_kind src, piece_list plan::* expected) {
    scene test;
    test.pair(bytes_at(gpu, 8, dst), bytes_at(host, 8, src));
    const plan& result = test.planned();
    for (const auto list :
         {&plan::local, &plan::bus, &plan::uploads, &plan::downloads, &plan::host}) {
      EXPECT((result.*list).flat.size() == (list == expected ? 1 : 0));
    }
  };
  only_list(device, managed, &plan::local);
  only_list(device, pinned, &plan::bus);
  only_list(pinned, device, &plan::bus);
  only_list(pinned, pinned, &plan::bus);
  only_list(device, pageable, &plan::uploads);
  only_list(pinned, pageable, &plan::uploads);
  only_list(pageable, device, &plan::downloads);
  only_list(pageable, pinned, &plan::host);
  only_list(pageable, pageable, &plan::host);
}

TEST(neighbours_merge_within_one_allocation_only) {
  for (const bool same : {true, false}) {
    scene test;
    for (address at = 0; at < 400; at += 100) {
      test.pair(bytes_at(gpu + at, 100, memory_kind::device),
                bytes_at(host + at, 100, memory_kind::pinned), same);
    }
    const auto& pieces = test.planned().bus.flat;
    EXPECT(pieces.size() == (same ? 1 : 4));
    EXPECT(pieces[0].size == (same ? 400 : 100));
  }
}

TEST(a_gap_on_one_side_prevents_a_merge) {
  scene test;
  test.pair(bytes_at(gpu, 100, memory_kind::device), bytes_at(host, 100, memory_kind::pinned));
  test.pair(bytes_at(gpu + 100, 100, memory_kind::device),
            bytes_at(host + 101, 100, memory_kind::pinned));
  EXPECT(test.planned().bus.flat.size() == 2);
}

TEST(long_uploads_go_first_and_in_order_unless_they_share_an_allocation) {
  for (const bool same : {true, false}) {
    scene test;
    const std::vector<std::size_t> sizes{8, 3 * mib, 16, 4 * mib, 2 * mib};
    address at = 0;
    for (const std::size_t size : sizes) {
      test.pair(bytes_at(gpu + at, size, memory_kind::device),
                bytes_at(host + 2 * at, size, memory_kind::pageable), same);
      at += size;
    }
    const auto& pieces = test.planned().uploads.flat;
    const auto expected = same ? sizes : std::vector<std::size_t>{3 * mib, 4 * mib, 2 * mib, 8, 16};
    EXPECT(std::ranges::equal(pieces, expected, {}, &piece::size));
  }
}

TEST(two_fortran_matrices_become_one_run) {
  scene test;
  test.pair(floats_at(gpu, memory_kind::device, {3, 5}, {4, 12}),
            floats_at(host, memory_kind::pinned, {3, 5}, {4, 12}));
  const plan& result = test.planned();
  EXPECT(result.bus.strided.empty() && result.bus.flat.size() == 1 &&
         result.bus.flat[0].size == 60);
}

TEST(two_reversed_arrays_become_one_run) {
  scene test;
  test.pair(floats_at(gpu + 36, memory_kind::device, {10}, {-4}),
            floats_at(host + 36, memory_kind::device, {10}, {-4}));
  const auto& pieces = test.planned().local.flat;
  EXPECT(pieces.size() == 1 && pieces[0].dst == gpu && pieces[0].src == host);
}

TEST(the_pageable_side_of_a_transpose_is_read_in_order) {
  scene test;
  test.pair(floats_at(gpu, memory_kind::device, {3, 5}),
            floats_at(host, memory_kind::pageable, {3, 5}, {4, 12}));
  const auto& pieces = test.planned().uploads.strided;
  EXPECT(pieces.size() == 1 && pieces[0].src.contiguous() && pieces[0].dst.run == 4);
}

TEST(overlap_saves_the_source_first) {
  scene test;
  test.pair(bytes_at(gpu + 10, 100, memory_kind::device), bytes_at(gpu, 100, memory_kind::device));
  const plan& result = test.planned();
  EXPECT(result.first && result.first->local.flat[0].src == gpu);
  EXPECT(result.local.flat[0].src == result.first->local.flat[0].dst);
  EXPECT(test.work.temporaries.size() == 1);
}

TEST(other_gpus_get_their_own_plans) {
  scene test;
  test.pair(bytes_at(gpu, 8, memory_kind::device, 1), bytes_at(host, 8, memory_kind::pinned));
  test.pair(bytes_at(gpu + 64, 8, memory_kind::device, 1),
            bytes_at(host + 64, 8, memory_kind::device, 0));
  const plan& result = test.planned();
  EXPECT(result.bus.empty() && result.local.empty());
  EXPECT(result.elsewhere.size() == 1 && result.elsewhere[0].ordinal == 1);
  EXPECT(result.crossings.size() == 1 && result.crossings[0].src_ordinal == 0);
}

TEST(layers_of_one_geometry_share_a_piece) {
  scene test(request::form::blocks);
  test.work.dst_index = {3, 1};
  test.work.src_index = {0, 2};
  for (address layer = 0; layer < 6; ++layer) {
    const std::ptrdiff_t width = layer % 2 == 0 ? 16 : 32;
    test.work.add(role::destination, floats_at(gpu + layer * 4096, memory_kind::device, {4, width}),
                  nullptr);
    test.work.add(role::source, floats_at(host + layer * 4096, memory_kind::pinned, {4, width}),
                  nullptr);
  }
  const auto& pieces = test.planned().bus.strided;
  EXPECT(pieces.size() == 2 && pieces[0].end == std::size_t{3} * 2 * 64 &&
         pieces[1].end == std::size_t{3} * 2 * 128);
}

TEST(a_kernel_takes_many_small_pieces_and_no_large_one) {
  piece_list pieces;
  pieces.flat.push_back({gpu, host, 256});
  EXPECT(!worth_a_kernel(pieces, link::bus) && !worth_a_kernel(pieces, link::local));
  for (int i = 0; i < 16; ++i) pieces.flat.push_back({gpu, host, 1024 * mib});
  EXPECT(!worth_a_kernel(pieces, link::bus));
  for (int i = 0; i < 16; ++i) pieces.flat.push_back({gpu, host, 256});
  EXPECT(worth_a_kernel(pieces, link::bus) && worth_a_kernel(pieces, link::local));
}

TEST(interleaved_layouts_are_judged_exactly) {
  EXPECT(!overlaps_itself(floats_at(host, memory_kind::pageable, {3, 2}, {8, 12})));
  EXPECT(overlaps_itself(floats_at(host, memory_kind::pageable, {4, 3}, {8, 12})));
  EXPECT(overlaps_itself(floats_at(host, memory_kind::pageable, {2, 3}, {0, 4})));
}

}  // namespace
