// land(dst, arrays) writes any arrays one after another into dst, from a C++ coroutine.
#include <nanobind/nanobind.h>

#include <devbuf/devbuf.hpp>
#include <vector>

#include "run_loop.hpp"

namespace nb = nanobind;

namespace {

task write_all(run_loop& loop, devbuf::piece dst, const std::vector<devbuf::piece>& pieces,
               const devbuf::stream& stream, std::ptrdiff_t& taken) {
  devbuf::writer writer(dst, stream, [&loop](std::coroutine_handle<> next) { loop.post(next); });
  taken = co_await writer.write_some(pieces);
}

std::ptrdiff_t land(devbuf::library lib, nb::handle dst, const nb::iterable& arrays,
                    nb::handle stream_argument) {
  devbuf::stream stream = lib.stream_from(stream_argument.ptr());
  if (!stream) {
    const nb::gil_scoped_release released;
    stream = lib.create_stream();
  }
  const devbuf::memory target = lib.describe(dst.ptr(), stream);
  std::vector<devbuf::memory> held;
  for (const nb::handle array : arrays) held.push_back(lib.describe(array.ptr(), stream));
  const std::vector<devbuf::piece> pieces(held.begin(), held.end());

  const nb::gil_scoped_release released;
  run_loop loop;
  std::ptrdiff_t taken = 0;
  loop.run(write_all(loop, target, pieces, stream, taken));
  return taken;
}

}  // namespace

NB_MODULE(landing, module) {
  const devbuf_api* const api = devbuf_import();
  if (!api) throw nb::python_error();

  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* table) {
        try {
          std::rethrow_exception(thrown);
        } catch (const devbuf::error& problem) {
          devbuf::library(static_cast<const devbuf_api*>(table)).raise(problem);
        } catch (const devbuf::python_error&) {
          return;  // the exception is set already
        }
      },
      const_cast<devbuf_api*>(api));

  module.def(
      "land",
      [api](nb::handle dst, const nb::iterable& arrays, nb::handle stream) {
        return land(devbuf::library(api), dst, arrays, stream);
      },
      nb::arg("dst"), nb::arg("arrays"), nb::arg("stream") = nb::none(),
      "Writes the arrays into dst, stopping short at its end. Returns the bytes taken.");
}
