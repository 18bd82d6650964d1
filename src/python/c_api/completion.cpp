#include "python/c_api/completion.hpp"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "python/binding/ref.hpp"
#include "python/c_api/status.hpp"

namespace devbuf::python::c_api {

// The callback thread, and its queue of ready completions. It starts with the first completion and
// never ends. Any thread may call, under `mutex_`.
class completion::callback_thread : devbuf::immovable {
 public:
  static callback_thread& instance() noexcept { return per_process<callback_thread>(); }

  void start() {
    const std::scoped_lock guard(mutex_);
    if (process_exiting) fail(failure::exiting, "the interpreter is exiting");
    if (!started_) std::thread([this] { serve(); }).detach();
    started_ = true;
  }

  void post(completion& notification) noexcept {
    notification.retain();
    const std::scoped_lock guard(mutex_);
    ready_.push_back(notification);
    changed_.notify_all();
  }

  void wait_for_callback() noexcept {
    std::unique_lock guard(mutex_);
    changed_.wait_for(guard, std::chrono::seconds(2), [&] { return !delivering_; });
  }

 private:
  [[noreturn]] void serve() noexcept {
    std::unique_lock guard(mutex_);
    while (true) {
      changed_.wait(guard, [&] { return !ready_.empty() && !process_exiting; });
      auto notification = intrusive_ptr<completion>::adopt(ready_.pop_front());
      delivering_ = true;
      guard.unlock();
      std::exchange(notification, {})->deliver();
      guard.lock();
      delivering_ = false;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  intrusive_list<completion> ready_;
  bool started_ = false;
  bool delivering_ = false;
};

completion::completion(const char* operation, devbuf_callback callback, void* context,
                       std::optional<std::size_t> moved)
    : operation_(operation),
      callback_(required(callback, "callback")),
      context_(context),
      moved_(moved.value_or(0)),
      is_wait_(!moved) {
  callback_thread::instance().start();
}

void completion::signal(const std::exception_ptr& problem) noexcept {
  problem_ = problem;
  advance();
}

void completion::arm(intrusive_ptr<stream> on, const stream::receipt& issued) noexcept {
  stream_ = std::move(on);
  issued_ = issued;
  if (issued.over) advance();
  advance();
}

void completion::advance() noexcept {
  if (--steps_left_ == 0) callback_thread::instance().post(*this);
}

void completion::deliver() noexcept {
  stream_->retire_completed(issued_, problem_);
  // A transfer's callback reports the stream's failures too, but only a wait acknowledges them.
  if (problem_ && issued_.queued) issued_.queued->acknowledge(is_wait_);
  devbuf_error details = DEVBUF_ERROR_INIT;
  const devbuf_status status = c_entry(operation_, &details, [&] {
    if (problem_) std::rethrow_exception(problem_);
  });
  // The callback may take the GIL.
  park_on_exit([&] {
    const bool ok = status == DEVBUF_OK;
    callback_(context_, ok ? static_cast<std::ptrdiff_t>(moved_) : 0, ok ? nullptr : &details);
    return 0;
  });
}

void completion::stop() noexcept { callback_thread::instance().wait_for_callback(); }

}  // namespace devbuf::python::c_api
