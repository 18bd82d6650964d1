// The least that runs a coroutine. Your coroutine library's task and executor go here.
#pragma once

#include <condition_variable>
#include <coroutine>
#include <exception>
#include <mutex>
#include <utility>

class task {
 public:
  struct promise_type {
    std::exception_ptr problem;

    task get_return_object() { return task(handle::from_promise(*this)); }
    std::suspend_never initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() noexcept {}
    void unhandled_exception() noexcept { problem = std::current_exception(); }
  };
  using handle = std::coroutine_handle<promise_type>;

  task(task&& other) noexcept : coroutine(std::exchange(other.coroutine, {})) {}
  ~task() {
    if (coroutine) coroutine.destroy();
  }

  handle coroutine;

 private:
  explicit task(handle started) noexcept : coroutine(started) {}
};

// Resumes one task, on the thread that calls run().
class run_loop {
 public:
  void post(std::coroutine_handle<> next) {
    const std::scoped_lock guard(mutex_);
    next_ = next;
    posted_.notify_one();
  }

  void run(const task& work) {
    while (!work.coroutine.done()) take().resume();
    if (const auto& problem = work.coroutine.promise().problem) std::rethrow_exception(problem);
  }

 private:
  std::coroutine_handle<> take() {
    std::unique_lock guard(mutex_);
    posted_.wait(guard, [&] { return static_cast<bool>(next_); });
    return std::exchange(next_, {});
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::coroutine_handle<> next_;
};
