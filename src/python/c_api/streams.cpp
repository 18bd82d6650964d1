#include "python/binding/gil.hpp"
#include "python/c_api/completion.hpp"
#include "python/c_api/handles.hpp"
#include "python/c_api/status.hpp"
#include "python/c_api/table.hpp"
#include "python/types/devices.hpp"

namespace devbuf::python::c_api {
namespace {

// An entry that waits for, or asks about, the stream's work. It runs `body(stream)`.
template <class Body>
devbuf_status with_stream(const char* name, const devbuf_stream* given, devbuf_error* out,
                          Body body) noexcept {
  return c_entry(name, out,
                 [&] { body(*required(given, "stream").choice.resolve_all(never_cancel)); });
}

devbuf_status create(std::int32_t where, devbuf_stream** result, devbuf_error* out) noexcept {
  return c_entry("stream_create", out, [&] {
    required(result, "out");
    *result = new_stream_handle({bound_stream::create(device_choice(where).resolve())});
  });
}

devbuf_status wrap_handle(void* handle, std::int32_t where, devbuf_stream** result,
                          devbuf_error* out) noexcept {
  return c_entry("stream_wrap", out, [&] {
    required(result, "out");
    const stream_choice choice{nullptr, check_handle(address_of(handle))};
    const device* const asked =
        where == DEVBUF_DEFAULT_DEVICE ? nullptr : &device_choice(where).resolve();
    *result = new_stream_handle({bound_stream::wrap(choice, asked)});
  });
}

void release_stream(devbuf_stream* given) noexcept {
  delete given;
  run_deferred_soon();
}

devbuf_status handle(const devbuf_stream* given, void** result, devbuf_error* out) noexcept {
  return c_entry("stream_handle", out, [&] {
    required(result, "out");
    *result = host_pointer(choice_of(given).give_out(never_cancel));
  });
}

devbuf_status device_number(const devbuf_stream* given, std::int32_t* result,
                            devbuf_error* out) noexcept {
  return c_entry("stream_device", out, [&] {
    required(result, "out");
    *result = given ? given->choice.home_ordinal()
                    : device_choice(DEVBUF_DEFAULT_DEVICE).resolve().ordinal;
  });
}

devbuf_status wait(const devbuf_stream* given, const devbuf_stream* earlier,
                   devbuf_error* out) noexcept {
  return c_entry("stream_wait", out, [&] {
    required(given, "stream").choice.wait_for(required(earlier, "earlier").choice, never_cancel);
  });
}

devbuf_status done(const devbuf_stream* given, int* result, devbuf_error* out) noexcept {
  return with_stream("stream_done", given, out, [&](stream& it) {
    required(result, "out");
    *result = it.done() ? 1 : 0;
  });
}

devbuf_status synchronize(const devbuf_stream* given, devbuf_error* out) noexcept {
  return with_stream("stream_synchronize", given, out,
                     [](stream& it) { it.synchronize(never_cancel); });
}

devbuf_status notify(const devbuf_stream* given, devbuf_callback callback, void* context,
                     devbuf_error* out) noexcept {
  return with_stream("stream_notify", given, out, [&](stream& it) {
    const auto notification =
        intrusive_ptr<completion>::make("stream_notify", callback, context, std::nullopt);
    notification->arm(intrusive_ptr<stream>::retain(&it), it.notify_when_done(notification));
  });
}

}  // namespace

void add_streams(devbuf_api& api) noexcept {
  api.stream_create = create;
  api.stream_wrap = wrap_handle;
  api.stream_release = release_stream;
  api.stream_handle = handle;
  api.stream_wait = wait;
  api.stream_done = done;
  api.stream_synchronize = synchronize;
  api.stream_notify = notify;
  api.stream_device = device_number;
}

}  // namespace devbuf::python::c_api
