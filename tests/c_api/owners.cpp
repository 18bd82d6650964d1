// Uses devbuf.hpp as C++17, and its writer as C++20. Each function returns what went wrong, or "".
#include <array>
#include <atomic>
#include <devbuf/devbuf.hpp>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#define EXPECT(...) expect((__VA_ARGS__), #__VA_ARGS__)

namespace {

static_assert(!std::is_copy_constructible_v<devbuf::memory> &&
              std::is_nothrow_move_constructible_v<devbuf::memory> &&
              !std::is_copy_constructible_v<devbuf::stream> &&
              std::is_nothrow_move_assignable_v<devbuf::stream>);

thread_local long allocations = 0;

void expect(bool holds, const char* condition) {
  if (!holds) throw std::logic_error(condition);
}

template <class Body>
const char* outcome(Body body) {
  static std::string text;
  try {
    body();
    return "";
  } catch (const std::exception& problem) {
    return (text = problem.what()).c_str();
  }
}

template <class Body>
devbuf_status status_of(Body body) {
  try {
    body();
    return DEVBUF_OK;
  } catch (const devbuf::error& problem) {
    return problem.status();
  }
}

std::string contents(devbuf::library lib, const devbuf::memory& memory) {
  std::string text(static_cast<std::size_t>(memory.info().nbytes), '?');
  lib.copy({text.data(), text.size()}, memory);
  return text;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the test links with --wrap for operator new.
extern "C" void* __real__Znwm(std::size_t size);
extern "C" void* __wrap__Znwm(std::size_t size) {
  ++allocations;
  return __real__Znwm(size);
}
// NOLINTEND(bugprone-reserved-identifier)

extern "C" const char* use_owners(const devbuf_api* api, int device) {
  return outcome([&] {
    const devbuf::library lib(api);
    const devbuf::stream stream = lib.create_stream(device);
    const devbuf::stream later = lib.create_stream(device);
    devbuf::memory first = lib.allocate(8, device);
    const devbuf::memory memory = std::move(first);
    EXPECT(status_of([&] { devbuf::memory().info(); }) == DEVBUF_VALUE_ERROR);

    EXPECT(lib.device_of(stream) == device);
    lib.fill(memory, 'z');
    EXPECT(contents(lib, memory) == "zzzzzzzz");
    lib.fill(memory, "xy", 2, stream);
    EXPECT(lib.gather(memory, {{"ab", 2}, {"cde", 3}}, stream) == 5);
    later.wait(stream);
    lib.copy_batch({memory.part(7, 1)}, {memory.part(0, 1)}, later);
    later.synchronize();
    EXPECT(later.done() && (later.handle() != nullptr) == (device != DEVBUF_CPU));
    EXPECT(contents(lib, memory) == "abcdeyxa");

    EXPECT(lib.crc32({"123456789", 9}) == 0xCBF43926);
    EXPECT(lib.crc32_batch({memory.part(0, 1), {"", 0}}, later) ==
           std::vector<std::uint32_t>{0xE8B7BE43, 0});

    std::string text(8, '.');
    const std::vector<devbuf::piece> halves{{&text[4], 4}, {text.data(), 4}};
    EXPECT(lib.scatter(halves, memory) == 8 && text == "eyxaabcd");
    devbuf::memory blocks = lib.view(lib.wrap({text.data(), 8}), "uint8", {4, 2});
    lib.copy_blocks({lib.view(memory, "uint8", {4, 2}, {2, 1})}, {0, 3}, {blocks}, {3, 0});
    EXPECT(contents(lib, memory) == "cdcdeyey");
    blocks.release_after(stream);
    EXPECT(!blocks);

    EXPECT(status_of([&] { lib.copy({"constant", 8}, memory); }) == DEVBUF_VALUE_ERROR);
    EXPECT(status_of([&] { lib.copy_batch(halves, {memory}); }) == DEVBUF_VALUE_ERROR);
  });
}

// With the GIL.
extern "C" PyObject* copy_of(PyObject* operand, PyObject* stream_argument) {
  try {
    const auto lib = devbuf::library::load();
    try {
      const devbuf::stream stream = lib.stream_from(stream_argument);
      devbuf::memory src = lib.describe(operand, stream);
      const devbuf::memory dst = lib.allocate(4, DEVBUF_CPU);
      lib.copy(dst, src, stream);
      src.release_now();
      return dst.make_buffer();
    } catch (const devbuf::error& problem) {
      return lib.raise(problem);
    }
  } catch (const devbuf::python_error&) {
    return nullptr;
  }
}

#ifdef __cpp_impl_coroutine

namespace {

struct detached {
  struct promise_type {
    detached get_return_object() noexcept { return {}; }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() noexcept {}
    void unhandled_exception() noexcept { std::terminate(); }
  };
};

struct record {
  std::atomic<void*> ready{nullptr};
  std::atomic<int> suspensions{0};
  std::array<std::ptrdiff_t, 4> results{};
  long allocations = 0;
  bool stayed = false;
  bool over = false;
};

detached write_all(const devbuf::memory& dst, const devbuf::stream& stream, record& seen) {
  devbuf::writer writer(dst, stream, [&seen](std::coroutine_handle<> next) {
    ++seen.suspensions;
    seen.ready = next.address();
  });
  const std::array<devbuf::piece, 2> pieces{{{"ab", 2}, {"cde", 3}}};
  const std::thread::id home = std::this_thread::get_id();
  const long before = allocations;
  for (std::size_t i = 0; i < 3; ++i) seen.results[i] = co_await writer.write_some(pieces);
  seen.allocations = allocations - before;
  seen.stayed = std::this_thread::get_id() == home;
  writer.seek(9);
  try {
    co_await writer.write_some(pieces);
  } catch (const devbuf::error& problem) {
    seen.results[3] = problem.status();
  }
  seen.over = true;
}

}  // namespace

extern "C" const char* use_writer(const devbuf_api* api, int device) {
  return outcome([&] {
    const devbuf::library lib(api);
    const devbuf::stream stream = lib.create_stream(device);
    const devbuf::memory dst = lib.allocate(8, device);
    record seen;
    const long before = allocations;
    write_all(dst, stream, seen);
    EXPECT(allocations == before + 1);  // the frame, which shows that they are counted
    while (!seen.over) {
      void* const next = seen.ready.exchange(nullptr);
      next ? std::coroutine_handle<>::from_address(next).resume() : std::this_thread::yield();
    }
    EXPECT(seen.results == std::array<std::ptrdiff_t, 4>{5, 3, 0, DEVBUF_VALUE_ERROR});
    EXPECT(seen.suspensions == 3 && seen.allocations == 0 && seen.stayed);
    EXPECT(contents(lib, dst) == "abcdeabc");
  });
}

#endif
