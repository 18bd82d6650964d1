// devbuf's C interface, called in a loop. Loaded with ctypes, with the GIL.
#include <devbuf/devbuf.hpp>

namespace {

template <class Body>
void guarded(Body body) {
  static const auto lib = devbuf::library::load();
  try {
    body(lib);
  } catch (const devbuf::error& problem) {
    lib.raise(problem);
  } catch (const devbuf::python_error&) {
    return;
  }
}

template <class Call>
void repeat_without_gil(int times, Call call) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(),
                                                                          PyEval_RestoreThread);
  for (int i = 0; i < times; ++i) call();
}

}  // namespace

extern "C" {

void table_fill(int times, PyObject* dst, PyObject* stream) {
  guarded([&](devbuf::library lib) {
    const devbuf::stream on = lib.stream_from(stream);
    const devbuf::memory to = lib.describe(dst, on, DEVBUF_UNORDERED);
    repeat_without_gil(times, [&] { lib.fill(to, char{7}, on); });
  });
}

void table_copy(int times, PyObject* dst, PyObject* src, PyObject* stream) {
  guarded([&](devbuf::library lib) {
    const devbuf::stream on = lib.stream_from(stream);
    const devbuf::memory to = lib.describe(dst, on, DEVBUF_UNORDERED);
    const devbuf::memory from = lib.describe(src, on, DEVBUF_UNORDERED);
    repeat_without_gil(times, [&] { lib.copy(to, from, on); });
  });
}

// Unordered, since Array() orders nothing until it is used.
void table_describe(int times, PyObject* operand) {
  guarded([&](devbuf::library lib) {
    for (int i = 0; i < times; ++i) {
      devbuf::memory held = lib.describe(operand, {}, DEVBUF_UNORDERED);
      held.info();
      held.release_now();
    }
  });
}
}
