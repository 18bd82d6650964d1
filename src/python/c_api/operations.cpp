// The C interface's fills, copies and checksums.
#include "core/ops/operations.hpp"

#include "core/ops/batches.hpp"
#include "core/ops/checksums.hpp"
#include "python/c_api/completion.hpp"
#include "python/c_api/pieces.hpp"
#include "python/c_api/table.hpp"

namespace devbuf::python::c_api {
namespace {

using form = request::form;

void run(request& work, piece_reader& reader, const devbuf_stream* on) {
  reader.run(choice_of(on), [&] { perform(work, choice_of(on), never_cancel); });
}

devbuf_status fill(const devbuf_piece* dst, const void* value, std::ptrdiff_t width,
                   const devbuf_stream* on, devbuf_error* out) noexcept {
  return operation_entry("fill", out, [&] {
    piece_reader reader;
    operand target = reader.hold(role::destination, dst, "dst");
    pattern bytes;
    read_pattern(&required(static_cast<const std::byte*>(value), "pattern"),
                 not_negative(width, "width"), bytes);
    fit_pattern(*target.array, bytes);
    reader.run(choice_of(on), [&] { perform_fill(target, bytes, choice_of(on), never_cancel); });
  });
}

devbuf_status copy(const devbuf_piece* dst, const devbuf_piece* src, const devbuf_stream* on,
                   devbuf_error* out) noexcept {
  return operation_entry("copy", out, [&] {
    piece_reader reader;
    operand target = reader.hold(role::destination, dst, "dst");
    operand source = reader.hold(role::source, src, "src");
    check_pair(*target.array, *source.array);
    reader.run(choice_of(on), [&] { perform_copy(target, source, choice_of(on), never_cancel); });
  });
}

template <form Shape>
piece_array pieces_of_series(const devbuf_piece* pieces, std::ptrdiff_t count) {
  return {pieces, count, Shape == form::gather ? "srcs" : "dsts"};
}

template <form Shape, bool Casting = false>
devbuf_status move_series(const devbuf_piece* contiguous, const devbuf_piece* pieces,
                          std::ptrdiff_t count, const devbuf_stream* on, std::ptrdiff_t* moved,
                          devbuf_error* out) noexcept {
  constexpr const char* name = Casting                 ? "gather_cast"
                               : Shape == form::gather ? "gather"
                                                       : "scatter";
  return operation_entry(name, out, [&] {
    request work(name, Shape);
    piece_reader reader;
    const piece_array listed = pieces_of_series<Shape>(pieces, count);
    const series given = Casting ? add_cast_series(work, reader, listed, contiguous)
                                 : add_series(work, reader, listed, contiguous);
    fit_series(work, given.whole, given.total);
    run(work, reader, on);
    if (moved) *moved = static_cast<std::ptrdiff_t>(given.total);
  });
}

devbuf_status scatter(const devbuf_piece* dsts, std::ptrdiff_t count, const devbuf_piece* src,
                      const devbuf_stream* on, std::ptrdiff_t* moved, devbuf_error* out) noexcept {
  return move_series<form::scatter>(src, dsts, count, on, moved, out);
}

template <form Shape>
devbuf_status start_series(const devbuf_piece* contiguous, std::ptrdiff_t* position,
                           const devbuf_piece* pieces, std::ptrdiff_t count,
                           const devbuf_stream* on, devbuf_callback callback, void* context,
                           devbuf_error* out) noexcept {
  constexpr const char* name = Shape == form::gather ? "write" : "read";
  return operation_entry(name, out, [&] {
    const stream_choice& choice = required(on, "stream").choice;
    request work(name, Shape);
    piece_reader reader;
    const series given =
        add_series(work, reader, pieces_of_series<Shape>(pieces, count), contiguous);
    check_contiguous(given.whole, Shape == form::gather ? "destination" : "source");
    const std::size_t start = check_position(required(position, "position"), given.whole.nbytes);
    const std::size_t taken = given.take_from(start, work);
    const auto notification = intrusive_ptr<completion>::make(name, callback, context, taken);
    started_transfer started;
    const auto begin = [&] {
      started = start_transfer(work, taken, choice, nullptr, notification);
    };
    if (taken != 0) {
      reader.run(choice, begin);
    } else {
      begin();
      started.receipt = started.on->notify_when_done(notification);  // to keep the stream's order
    }
    *position += static_cast<std::ptrdiff_t>(taken);
    notification->arm(started.on, started.receipt);
  });
}

template <bool Casting>
devbuf_status copy_pairs(const devbuf_piece* dsts, const devbuf_piece* srcs, std::ptrdiff_t count,
                         const devbuf_stream* on, devbuf_error* out) noexcept {
  constexpr const char* name = Casting ? "copy_cast" : "copy_batch";
  return operation_entry(name, out, [&] {
    request work(name, form::pairs);
    piece_reader reader;
    const piece_array dst_pieces(dsts, count, "dsts");
    add_batch(work, reader, dst_pieces, {srcs, count, "srcs"}, Casting);
    run(work, reader, on);
  });
}

devbuf_status copy_blocks(const devbuf_piece* dsts, const std::ptrdiff_t* dst_index,
                          const devbuf_piece* srcs, const std::ptrdiff_t* src_index,
                          std::ptrdiff_t layers, std::ptrdiff_t count, const devbuf_stream* on,
                          devbuf_error* out) noexcept {
  return operation_entry("copy_blocks", out, [&] {
    request work("copy_blocks", form::blocks);
    check_piece_count(not_negative(count, "the count"));
    if (count != 0) {
      work.dst_index.assign(dst_index, &required(dst_index, "dst_index") + count);
      work.src_index.assign(src_index, &required(src_index, "src_index") + count);
    }
    const block_checker checker(work);
    piece_reader reader;
    const piece_array dst_layers(dsts, layers, "dsts");
    add_layers(work, reader, dst_layers, {srcs, layers, "srcs"}, checker);
    run(work, reader, on);
  });
}

devbuf_status crc32(const devbuf_piece* src, const devbuf_stream* on, std::uint32_t* crc,
                    devbuf_error* out) noexcept {
  return operation_entry("crc32", out, [&] {
    std::uint32_t& result = required(crc, "out");
    request work("crc32", form::checksums);
    piece_reader reader;
    reader.add(work, role::source, src);
    std::uint32_t found = 0;
    reader.run(choice_of(on),
               [&] { perform_checksums(work, {&found, 1}, choice_of(on), never_cancel); });
    result = found;
  });
}

devbuf_status crc32_batch(const devbuf_piece* srcs, std::ptrdiff_t count, const devbuf_stream* on,
                          std::uint32_t* crcs, devbuf_error* out) noexcept {
  return operation_entry("crc32_batch", out, [&] {
    request work("crc32_batch", form::checksums);
    piece_reader reader;
    add_sources(work, reader, piece_array(srcs, count, "srcs"));
    if (count != 0) required(crcs, "out");
    std::vector<std::uint32_t> found(work.srcs.size());
    reader.run(choice_of(on), [&] { perform_checksums(work, found, choice_of(on), never_cancel); });
    std::ranges::copy(found, crcs);
  });
}

}  // namespace

void add_operations(devbuf_api& api) noexcept {
  api.fill = fill;
  api.copy = copy;
  api.gather = move_series<form::gather>;
  api.scatter = scatter;
  api.copy_batch = copy_pairs<false>;
  api.copy_blocks = copy_blocks;
  api.start_write = start_series<form::gather>;
  api.start_read = start_series<form::scatter>;
  api.copy_cast = copy_pairs<true>;
  api.crc32 = crc32;
  api.crc32_batch = crc32_batch;
  api.gather_cast = move_series<form::gather, true>;
}

}  // namespace devbuf::python::c_api
