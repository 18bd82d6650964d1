#include "core/ops/held_memory.hpp"
#include "python/c_api/handles.hpp"
#include "python/c_api/status.hpp"
#include "python/c_api/table.hpp"

namespace devbuf::python::c_api {
namespace {

static_assert(DEVBUF_READ == int{std::uint8_t(file_mode::read)} &&
              DEVBUF_UPDATE == int{std::uint8_t(file_mode::update)} &&
              DEVBUF_REPLACE == int{std::uint8_t(file_mode::replace)} &&
              DEVBUF_CREATE == int{std::uint8_t(file_mode::create)} &&
              DEVBUF_CHOOSE_BY_CACHE == int{std::uint8_t(caching::by_what_is_cached)} &&
              DEVBUF_DIRECT == int{std::uint8_t(caching::direct)} &&
              DEVBUF_THROUGH_CACHE == int{std::uint8_t(caching::through_cache)});

devbuf_status open_as_memory(const char* path, int descriptor, std::int32_t mode,
                             std::ptrdiff_t nbytes, std::int32_t cache, devbuf_memory** result,
                             devbuf_error* out) noexcept {
  return c_entry("open_file", out, [&] {
    required(result, "out");
    if (mode < DEVBUF_READ || mode > DEVBUF_CREATE) fail(failure::value, "unknown mode ", mode);
    if (cache < DEVBUF_CHOOSE_BY_CACHE || cache > DEVBUF_THROUGH_CACHE)
      fail(failure::value, "unknown use of the cache ", cache);
    file_options how{.path = path ? path : concat("descriptor ", descriptor),
                     .mode = static_cast<file_mode>(mode),
                     .policy = static_cast<caching>(cache)};
    if (!path) how.descriptor = descriptor;
    if (nbytes != -1) how.size = not_negative(nbytes, "nbytes");
    // Python's calls close released files, but a C program may make no such call.
    reaper::start_blocking_releases();
    auto made = std::make_unique<devbuf_memory>();
    made->open(how);
    *result = made.release();
  });
}

devbuf_status flush_memory(const devbuf_memory* memory, int durable, devbuf_error* out) noexcept {
  return c_entry("flush", out, [&] {
    (durable != 0 ? flush : finish_writes)(required(memory, "memory"), never_cancel);
  });
}

}  // namespace

void add_files(devbuf_api& api) noexcept {
  api.open_file = open_as_memory;
  api.flush = flush_memory;
}

}  // namespace devbuf::python::c_api
