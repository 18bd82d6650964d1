#include "core/ops/batches.hpp"

#include "python/binding/gil.hpp"
#include "python/c_api/pieces.hpp"
#include "python/c_api/table.hpp"

namespace devbuf::python::c_api {
namespace {

void add_fills(prepared_batch& batch, piece_reader& reader, const piece_array& dsts,
               const piece_array& values) {
  for (std::size_t i = 0; i < dsts.size(); ++i) {
    try {
      const operand dst = reader.hold(role::destination, dsts[i], "it");
      const devbuf_piece& given = sized(values[i], "its pattern");
      if (given.form != DEVBUF_BYTES && given.form != DEVBUF_CONST_BYTES)
        fail(failure::value, "a pattern must be devbuf_bytes() or devbuf_const_bytes()");
      pattern value;
      read_pattern(&required(host_pointer(given.start), "its pattern"),
                   not_negative(given.nbytes, "its pattern's width"), value);
      fit_pattern(*dst.array, value);
      batch.add_fill(*dst.array, dst.owner.get(), value);
    } catch (error& problem) {
      problem.prefix_piece(dsts.name(), i);
      throw;
    }
  }
}

devbuf_status batch_create(const devbuf_piece* dsts, const devbuf_piece* srcs, std::ptrdiff_t count,
                           int cast, const devbuf_piece* filled, const devbuf_piece* patterns,
                           std::ptrdiff_t fills, devbuf_batch** result,
                           devbuf_error* out) noexcept {
  return c_entry("batch_create", out, [&] {
    required(result, "out");
    request copies(prepared_batch::name, request::form::pairs);
    piece_reader reader;
    const piece_array dst_pieces(dsts, count, "dsts");
    const piece_array src_pieces(srcs, count, "srcs");
    add_batch(copies, reader, dst_pieces, src_pieces, cast != 0);
    auto batch = intrusive_ptr<prepared_batch>::make(std::move(copies));
    const piece_array filled_pieces(filled, fills, "filled");
    add_fills(*batch, reader, filled_pieces, {patterns, fills, "patterns"});
    batch->prepare(never_cancel);
    devbuf_batch made{std::move(batch), std::move(reader.tensors())};
    *result = std::make_unique<devbuf_batch>(std::move(made)).release();
  });
}

devbuf_status batch_run(const devbuf_batch* batch, const devbuf_stream* on,
                        devbuf_error* out) noexcept {
  return operation_entry("batch_run", out, [&] {
    const stream_choice& choice = choice_of(on);
    required(batch, "batch").tensors.run(choice, [&] {
      batch->prepared->run(choice, {}, never_cancel);
    });
  });
}

void batch_release(devbuf_batch* batch) noexcept {
  delete batch;
  run_deferred_soon();
}

}  // namespace

void add_batches(devbuf_api& api) noexcept {
  api.batch_create = batch_create;
  api.batch_run = batch_run;
  api.batch_release = batch_release;
}

}  // namespace devbuf::python::c_api
