// Owners and exceptions over devbuf.h, whose comments give each call's contract. It needs C++17;
// under C++20 there is also a writer to co_await.
#pragma once

#include <devbuf/devbuf.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <initializer_list>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __cpp_impl_coroutine
#include <coroutine>
#endif

namespace devbuf {
inline namespace v1 {

// Thrown by the calls that do not need the GIL. library::raise() hands it to Python.
class error : public std::exception {
 public:
  explicit error(const devbuf_error& details) noexcept : details_(details) {}
  const char* what() const noexcept override { return details_.message; }
  devbuf_status status() const noexcept { return details_.status; }
  const devbuf_error& details() const noexcept { return details_; }

 private:
  devbuf_error details_;
};

// Thrown by the calls that need the GIL. A Python exception is set.
class python_error : public std::exception {
 public:
  const char* what() const noexcept override { return "a Python exception is set"; }
};

namespace detail {

template <class Function, class... Args>
void call(Function function, Args... args) {
  devbuf_error details;  // not cleared: that would be a tenth of the cost of a small call
  details.size = sizeof details;
  if (function(args..., &details) != DEVBUF_OK) throw error(details);
}

template <class T>
T* or_throw(T* result) {
  if (!result) throw python_error();
  return result;
}

// A move-only owner of a handle, which it gives back through the table's entry `Release`.
template <class Handle, void (*devbuf_api::*Release)(Handle*)>
class owner {
 public:
  owner() noexcept = default;
  // Takes over a handle from the C interface.
  owner(const devbuf_api* api, Handle* handle) noexcept : handle_(handle, releaser{api}) {}

  Handle* get() const noexcept { return handle_.get(); }
  // Gives the handle, and the duty to release it, to the caller.
  [[nodiscard]] Handle* detach() noexcept { return handle_.release(); }
  explicit operator bool() const noexcept { return get() != nullptr; }

  const devbuf_api* api() const {
    if (!handle_) {
      throw error({sizeof(devbuf_error), DEVBUF_VALUE_ERROR, 0, "", "the owner is empty"});
    }
    return handle_.get_deleter().api;
  }

 private:
  struct releaser {
    const devbuf_api* api;
    void operator()(Handle* handle) const noexcept { (api->*Release)(handle); }
  };

  std::unique_ptr<Handle, releaser> handle_;
};

}  // namespace detail

// Owns a devbuf_stream, and threads may share it. An empty one stands for no stream: an operation
// is then finished on return.
class stream : public detail::owner<devbuf_stream, &devbuf_api::stream_release> {
 public:
  using owner::owner;

  void synchronize() const { detail::call(api()->stream_synchronize, get()); }
  void wait(const stream& earlier) const { detail::call(api()->stream_wait, get(), earlier.get()); }
  void notify(devbuf_callback callback, void* context) const {
    detail::call(api()->stream_notify, get(), callback, context);
  }

  bool done() const {
    int over = 0;
    detail::call(api()->stream_done, get(), &over);
    return over != 0;
  }

  void* handle() const {
    void* raw = nullptr;
    detail::call(api()->stream_handle, get(), &raw);
    return raw;
  }
};

class memory;

// An operand. It owns nothing.
struct piece : devbuf_piece {
  piece(const devbuf_piece& raw) noexcept : devbuf_piece(raw) {}
  piece(const v1::memory& whole) noexcept;
  piece(void* data, std::size_t bytes) noexcept
      : devbuf_piece(devbuf_bytes(data, static_cast<std::ptrdiff_t>(bytes))) {}
  piece(const void* data, std::size_t bytes) noexcept
      : devbuf_piece(devbuf_const_bytes(data, static_cast<std::ptrdiff_t>(bytes))) {}
};
static_assert(sizeof(piece) == sizeof(devbuf_piece));

// Owns a devbuf_memory: a description and a hold. Threads may share it.
class memory : public detail::owner<devbuf_memory, &devbuf_api::release> {
 public:
  using owner::owner;

  piece part(std::ptrdiff_t offset, std::ptrdiff_t nbytes) const noexcept {
    return devbuf_part(get(), offset, nbytes);
  }

  devbuf_info info() const {
    devbuf_info found = DEVBUF_INFO_INIT;
    detail::call(api()->inspect, get(), &found);
    return found;
  }

  // Waits for devbuf's queued writes to a file, and reports their failure.
  void flush(bool durable = true) const { detail::call(api()->flush, get(), durable ? 1 : 0); }

  void release_after(const stream& last_user) {
    detail::call(api()->release_after, get(), last_user.get());
    static_cast<void>(detach());
  }

  // make_buffer() and release_now() need the GIL. The Buffer is a new reference.
  [[nodiscard]] PyObject* make_buffer() const {
    return detail::or_throw(api()->make_buffer(api(), get()));
  }
  void release_now() {
    if (const devbuf_api* const table = *this ? api() : nullptr) table->release_now(detach());
  }
};

inline piece::piece(const v1::memory& whole) noexcept : devbuf_piece(devbuf_whole(whole.get())) {}

// Owns a devbuf_batch. Threads may share it.
class batch : public detail::owner<devbuf_batch, &devbuf_api::batch_release> {
 public:
  using owner::owner;

  void run(const stream& on = {}) const { detail::call(api()->batch_run, get(), on.get()); }
};

// Borrows one item, a braced list or any contiguous container, for the length of a call.
template <class T>
class span {
 public:
  span() noexcept = default;
  span(const T& one) noexcept : first_(&one), count_(1) {}
  span(std::initializer_list<T> items) noexcept : span(items, 0) {}
  template <class Items, class = std::enable_if_t<std::is_convertible_v<
                             decltype(std::data(std::declval<const Items&>())), const T*>>>
  span(const Items& items, int /*overload*/ = 0) noexcept
      : first_(std::data(items)), count_(static_cast<std::ptrdiff_t>(std::size(items))) {}

  const T* data() const noexcept { return first_; }
  std::ptrdiff_t size() const noexcept { return count_; }

 private:
  const T* first_ = nullptr;
  std::ptrdiff_t count_ = 0;
};

using pieces = span<piece>;
using integers = span<std::ptrdiff_t>;

// The table's functions as methods. It is only a pointer, so copy it freely, to any thread.
class library {
 public:
  explicit library(const devbuf_api* api) noexcept : api_(api) {}
  const devbuf_api* get() const noexcept { return api_; }

  // The methods from load() to stream_from() need the GIL.
  static library load() { return library(detail::or_throw(devbuf_import())); }
  PyObject* raise(const error& problem) const noexcept {
    return api_->raise_error(api_, &problem.details());
  }

  memory describe(PyObject* operand, const stream& user = {}, std::uint32_t flags = 0) const {
    return {api_, detail::or_throw(api_->describe(api_, operand, user.get(), flags))};
  }

  stream stream_from(PyObject* argument) const {
    devbuf_stream* handle = nullptr;
    if (api_->stream_from_object(api_, argument, &handle) != 0) throw python_error();
    return {api_, handle};
  }

  // The methods from here on do not need the GIL.
  memory allocate(std::ptrdiff_t nbytes, std::int32_t device = DEVBUF_DEFAULT_DEVICE,
                  std::int32_t kind = DEVBUF_DEVICE) const {
    return make<memory>(api_->allocate, nbytes, device, kind);
  }

  memory wrap(const piece& bytes, devbuf_deleter deleter = nullptr, void* context = nullptr) const {
    return make<memory>(api_->wrap, &bytes, deleter, context);
  }

  memory open_file(const char* path, std::int32_t mode = DEVBUF_READ, std::ptrdiff_t nbytes = -1,
                   std::int32_t cache = DEVBUF_CHOOSE_BY_CACHE) const {
    return make<memory>(api_->open_file, path, -1, mode, nbytes, cache);
  }

  memory view(const piece& within, const char* dtype, integers shape, integers strides = {}) const {
    if (strides.size() != 0) check_lengths(shape.size(), strides.size());
    return make<memory>(api_->view, &within, dtype, static_cast<std::int32_t>(shape.size()),
                        shape.data(), strides.size() != 0 ? strides.data() : nullptr);
  }

  stream create_stream(std::int32_t device = DEVBUF_DEFAULT_DEVICE) const {
    return make<stream>(api_->stream_create, device);
  }

  stream wrap_stream(void* handle, std::int32_t device = DEVBUF_DEFAULT_DEVICE) const {
    return make<stream>(api_->stream_wrap, handle, device);
  }

  // The stream's device, or with no stream the calling thread's default device.
  std::int32_t device_of(const stream& on = {}) const {
    std::int32_t device = DEVBUF_CPU;
    detail::call(api_->stream_device, on.get(), &device);
    return device;
  }

  void fill(const piece& dst, const void* pattern, std::ptrdiff_t width,
            const stream& on = {}) const {
    detail::call(api_->fill, &dst, pattern, width, on.get());
  }

  // Repeats the number's bytes, so fill(dst, 7) writes ints.
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  void fill(const piece& dst, T value, const stream& on = {}) const {
    fill(dst, &value, sizeof value, on);
  }

  void copy(const piece& dst, const piece& src, const stream& on = {}) const {
    detail::call(api_->copy, &dst, &src, on.get());
  }

  std::ptrdiff_t gather(const piece& dst, pieces srcs, const stream& on = {}) const {
    std::ptrdiff_t moved = 0;
    detail::call(api_->gather, &dst, srcs.data(), srcs.size(), on.get(), &moved);
    return moved;
  }

  std::ptrdiff_t scatter(pieces dsts, const piece& src, const stream& on = {}) const {
    std::ptrdiff_t moved = 0;
    detail::call(api_->scatter, dsts.data(), dsts.size(), &src, on.get(), &moved);
    return moved;
  }

  void copy_batch(pieces dsts, pieces srcs, const stream& on = {}) const {
    check_lengths(dsts.size(), srcs.size());
    detail::call(api_->copy_batch, dsts.data(), srcs.data(), dsts.size(), on.get());
  }

  void copy_cast(pieces dsts, pieces srcs, const stream& on = {}) const {
    check_lengths(dsts.size(), srcs.size());
    detail::call(api_->copy_cast, dsts.data(), srcs.data(), dsts.size(), on.get());
  }

  std::ptrdiff_t gather_cast(const piece& dst, pieces srcs, const stream& on = {}) const {
    std::ptrdiff_t moved = 0;
    detail::call(api_->gather_cast, &dst, srcs.data(), srcs.size(), on.get(), &moved);
    return moved;
  }

  void copy_blocks(pieces dsts, integers dst_index, pieces srcs, integers src_index,
                   const stream& on = {}) const {
    check_lengths(dsts.size(), srcs.size());
    check_lengths(dst_index.size(), src_index.size());
    detail::call(api_->copy_blocks, dsts.data(), dst_index.data(), srcs.data(), src_index.data(),
                 dsts.size(), dst_index.size(), on.get());
  }

  std::uint32_t crc32(const piece& src, const stream& on = {}) const {
    std::uint32_t crc = 0;
    detail::call(api_->crc32, &src, on.get(), &crc);
    return crc;
  }

  std::vector<std::uint32_t> crc32_batch(pieces srcs, const stream& on = {}) const {
    std::vector<std::uint32_t> crcs(static_cast<std::size_t>(srcs.size()));
    detail::call(api_->crc32_batch, srcs.data(), srcs.size(), on.get(), crcs.data());
    return crcs;
  }

  batch prepare(pieces dsts, pieces srcs, pieces filled = {}, pieces patterns = {},
                bool cast = false) const {
    check_lengths(dsts.size(), srcs.size());
    check_lengths(filled.size(), patterns.size());
    return make<batch>(api_->batch_create, dsts.data(), srcs.data(), dsts.size(), cast ? 1 : 0,
                       filled.data(), patterns.data(), filled.size());
  }

 private:
  template <class Owner, class Function, class... Args>
  Owner make(Function function, Args... args) const {
    decltype(Owner().get()) handle = nullptr;
    detail::call(function, args..., &handle);
    return {api_, handle};
  }

  static void check_lengths(std::ptrdiff_t first, std::ptrdiff_t second) {
    if (first == second) return;
    devbuf_error details = {sizeof details, DEVBUF_VALUE_ERROR, 0, "", ""};
    std::snprintf(details.message, sizeof details.message,
                  "two lists that must be equally long have %td and %td items", first, second);
    throw error(details);
  }

  const devbuf_api* api_;
};

#ifdef __cpp_impl_coroutine

// A cursor that writes pieces one after another into contiguous memory. It borrows that memory and
// the stream, and is for one thread at a time.
//
// `executor(coroutine_handle)` must arrange for the coroutine to be resumed, and must not throw. It
// is copied for each write, and called on the thread that runs devbuf's callbacks.
template <class Executor>
class writer {
 public:
  // Starts when it is awaited, and gives the bytes taken. Until then it borrows the list; the
  // pieces' memory is left alone, and the coroutine is not destroyed, until it is resumed.
  class [[nodiscard]] write {
   public:
    write(writer& cursor, pieces srcs) noexcept : cursor_(cursor), srcs_(srcs) {}

    bool await_ready() const noexcept { return false; }

    // The callback can end the coroutine before this returns, so the call comes last.
    void await_suspend(std::coroutine_handle<> waiter) {
      waiter_ = waiter;
      detail::call(cursor_.stream_->api()->start_write, &cursor_.dst_, &cursor_.position_,
                   srcs_.data(), srcs_.size(), cursor_.stream_->get(), &finish, this);
    }

    std::ptrdiff_t await_resume() const {
      if (failed_) throw error(problem_);
      return taken_;
    }

   private:
    static void finish(void* context, std::ptrdiff_t moved, const devbuf_error* problem) noexcept {
      write& self = *static_cast<write*>(context);
      self.taken_ = moved;
      self.failed_ = problem != nullptr;
      if (problem) self.problem_ = *problem;
      Executor executor = self.cursor_.executor_;  // the writer may end with the coroutine
      executor(std::coroutine_handle<>(self.waiter_));
    }

    writer& cursor_;
    pieces srcs_;
    std::coroutine_handle<> waiter_;
    std::ptrdiff_t taken_ = 0;
    bool failed_ = false;
    devbuf_error problem_;
  };

  writer(const piece& dst, const stream& on, Executor executor)
      : dst_(dst), stream_(&on), executor_(std::move(executor)) {}
  writer(const piece&, const stream&&, Executor) = delete;
  writer(const memory&&, const stream&, Executor) = delete;

  // Writes as much as fits, with one submission and one suspension of the coroutine.
  write write_some(pieces srcs) noexcept { return {*this, srcs}; }

  std::ptrdiff_t tell() const noexcept { return position_; }
  // The next write refuses a position out of range.
  void seek(std::ptrdiff_t position) noexcept { position_ = position; }

 private:
  piece dst_;
  const stream* stream_;
  Executor executor_;
  std::ptrdiff_t position_ = 0;
};

#endif

}  // namespace v1
}  // namespace devbuf
