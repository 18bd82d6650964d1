// The C interface's memory: allocated, wrapped or viewed.
#include "core/memory/exportable.hpp"
#include "core/memory/suspendable.hpp"
#include "core/ops/locate.hpp"
#include "core/stream/busy_streams.hpp"
#include "python/binding/gil.hpp"
#include "python/c_api/pieces.hpp"
#include "python/c_api/table.hpp"
#include "python/objects/memory_object.hpp"
#include "python/types/devices.hpp"

namespace devbuf::python::c_api {
namespace {

static_assert(DEVBUF_HOST == int{std::uint8_t(memory_kind::pageable)} &&
              DEVBUF_PINNED == int{std::uint8_t(memory_kind::pinned)} &&
              DEVBUF_MANAGED == int{std::uint8_t(memory_kind::managed)} &&
              DEVBUF_DEVICE == int{std::uint8_t(memory_kind::device)} &&
              DEVBUF_FILE == int{std::uint8_t(memory_kind::file)} && DEVBUF_CPU == cpu_ordinal);

// Memory that an extension has lent. Its deleter runs after the last reference has gone.
class lent_memory final : public exportable, private deferred_release {
 public:
  lent_memory(deleter_call&& deleter, device& home, intrusive_ptr<memory_owner> pin) noexcept
      : exportable(home), deleter_(std::move(deleter)), pin_(std::move(pin)) {}

 private:
  // A deleter may take any time.
  void unused() noexcept override { deferred::blocking.add(*this); }

  void clean_up() noexcept override {
    deleter_.run();
    delete this;
  }

  deleter_call deleter_;
  intrusive_ptr<memory_owner> pin_;
};

devbuf_status allocate(std::ptrdiff_t nbytes, std::int32_t where, std::int32_t kind,
                       devbuf_memory** result, devbuf_error* out) noexcept {
  return c_entry("allocate", out, [&] {
    required(result, "out");
    const std::size_t size = not_negative(nbytes, "nbytes");
    if (kind < DEVBUF_HOST || kind > DEVBUF_DEVICE) fail(failure::value, "unknown kind ", kind);
    device& home = device_choice(where).resolve_for(static_cast<memory_kind>(kind));
    // Python's calls run the deferred releases, but a C program may make none. Run them here, so
    // that memory which it has released can be reused.
    if (deferred::driver.pending() && !process_exiting) {
      deferred::driver.run();
      reaper::start_blocking_releases();
    }
    auto made = std::make_unique<devbuf_memory>();
    made->allocate(home, static_cast<memory_kind>(kind), size, never_cancel);
    open_to_peers(made->array);  // now, since inspect() must never block
    *result = made.release();
  });
}

devbuf_status wrap(const devbuf_piece* bytes, devbuf_deleter deleter, void* context,
                   devbuf_memory** result, devbuf_error* out) noexcept {
  deleter_call pending(deleter, context);
  return c_entry("wrap", out, [&] {
    required(result, "out");
    *result = wrap_memory(bytes, std::move(pending)).release();
  });
}

std::unique_ptr<devbuf_memory> located(const devbuf_piece* piece, const char* name) {
  piece_reader reader;
  const view& array = reader.read(role::source, piece, name);
  const bool raw = piece_reader::is_raw(*piece);
  auto made =
      raw ? std::make_unique<devbuf_memory>() : std::make_unique<devbuf_memory>(*piece->memory);
  made->array = array;
  if (raw) made->owner = locate(made->array);
  return made;
}

devbuf_status make_view(const devbuf_piece* piece, const char* type, std::int32_t ndim,
                        const std::ptrdiff_t* shape, const std::ptrdiff_t* strides,
                        devbuf_memory** result, devbuf_error* out) noexcept {
  return c_entry("view", out, [&] {
    required(result, "out");
    auto made = located(piece, "piece");
    view& array = made->array;
    check_contiguous(array, "piece");
    const extent bounds = array.span();
    check_dimension_count(not_negative(ndim, "ndim"), "shape");
    array.type = dtype_named(&required(type, "dtype"));
    array.untyped = false;
    array.shape.clear();
    array.strides.clear();
    if (ndim != 0) array.shape.assign(shape, &required(shape, "shape") + ndim);
    if (strides) array.strides.assign(strides, strides + ndim);
    array.measure();
    check_within(array, bounds, "piece");
    *result = made.release();
  });
}

devbuf_status inspect(const devbuf_memory* memory, devbuf_info* result,
                      devbuf_error* out) noexcept {
  return c_entry("inspect", out, [&] {
    const view& array = required(memory, "memory").array;
    sized(result, "out");
    if (memory->resizable) check_unmoved(memory->owner.get());
    suspendable::check_resident(array.span());
    devbuf_info found{.size = sizeof found,
                      .device = array.ordinal,
                      .kind = array.kind == memory_kind::unknown_host
                                  ? DEVBUF_HOST
                                  : static_cast<std::int32_t>(array.kind),
                      .readonly = array.readonly,
                      .c_contiguous = array.c_contiguous,
                      .ndim = static_cast<std::int32_t>(array.shape.size()),
                      .data = memory->file() ? nullptr : host_pointer(array.data),
                      .nbytes = static_cast<std::ptrdiff_t>(array.nbytes),
                      .itemsize = static_cast<std::ptrdiff_t>(array.type.itemsize),
                      .shape = array.shape.data(),
                      .strides = array.strides.data()};
    dtype_name(array.type).copy(found.dtype, sizeof found.dtype - 1);
    if (memory->owner) memory->owner->note_export();
    *result = found;
  });
}

void release(devbuf_memory* memory) noexcept {
  delete memory;
  run_deferred_soon();
}

devbuf_status release_after(devbuf_memory* memory, const devbuf_stream* on,
                            devbuf_error* out) noexcept {
  return c_entry("release_after", out, [&] {
    const view& array = required(memory, "memory").array;
    if (on_gpu(array.kind)) check_stream_reaches(choice_of(on), array.ordinal);
    if (on || array.ordinal != cpu_ordinal || back_ends.gpus_if_in_use()) {
      memory->hold_until(choice_of(on), never_cancel);
    }
    // Puts the side streams that PyTorch's allocator was told of behind the caller's own kernels.
    if (memory->described_on && on)
      on->choice.resolve(array.ordinal)->streams_to_record(true, false);
    release(memory);
  });
}

}  // namespace

std::unique_ptr<devbuf_memory> wrap_memory(const devbuf_piece* bytes, deleter_call deleter) {
  if (!piece_reader::is_raw(sized(bytes, "bytes"))) {
    fail(failure::value, "only devbuf_bytes() and devbuf_const_bytes() can be wrapped");
  }
  auto made = located(bytes, "bytes");
  made->has_deleter = static_cast<bool>(deleter);
  if (deleter) {
    device& home = device_at(made->array.ordinal);
    home.default_stream();  // opens the GPU now, since the release will ask it and must be quick
    made->owner = intrusive_ptr<lent_memory>::make(std::move(deleter), home, made->owner);
  }
  return made;
}

void add_memory(devbuf_api& api) noexcept {
  api.allocate = allocate;
  api.wrap = wrap;
  api.view = make_view;
  api.inspect = inspect;
  api.release = release;
  api.release_after = release_after;
}

}  // namespace devbuf::python::c_api
