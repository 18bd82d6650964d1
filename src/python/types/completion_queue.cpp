#include "python/types/completion_queue.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <tuple>

#include "python/objects/streams.hpp"

namespace devbuf::python {
namespace {

// The messages that wait for one event loop, and the eventfd that wakes it. Any thread may post,
// and the loop's thread reads. `lock_` guards the messages.
class completion_buffer final : public ref_counted {
 public:
  completion_buffer() : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor < 0) steal(PyErr_SetFromErrno(PyExc_OSError));
  }

  struct message {
    std::size_t key;
    std::exception_ptr problem;
  };

  // Makes room now, so that a signal needs no memory.
  void expect(std::size_t outstanding) {
    const std::scoped_lock guard(lock_);
    if (messages_.capacity() < outstanding) messages_.reserve(2 * outstanding);
  }

  void post(message notification) noexcept {
    std::unique_lock guard(lock_);
    messages_.push_back(std::move(notification));
    const bool first = messages_.size() == 1;
    guard.unlock();
    if (first) eventfd_write(descriptor, 1);
  }

  // Gives only the oldest few, so that a burst of woken tasks does not hold up the loop's timers.
  std::vector<message> peek() {
    const std::scoped_lock guard(lock_);
    const auto count = std::ssize(messages_);
    return {messages_.begin(), messages_.begin() + std::min(count, 1 + count / 16)};
  }

  // Drops the oldest messages. The descriptor stays readable while there are others.
  void drop(std::size_t count) noexcept {
    eventfd_t signals = 0;
    eventfd_read(descriptor, &signals);
    std::unique_lock guard(lock_);
    messages_.erase(messages_.begin(), messages_.begin() + static_cast<std::ptrdiff_t>(count));
    const bool more = !messages_.empty();
    guard.unlock();
    if (more) eventfd_write(descriptor, 1);
  }

  const int descriptor;

 private:
  ~completion_buffer() override { close(descriptor); }

  spin_lock lock_;
  std::vector<message> messages_;
};

// Posts one wait's key when its work is over.
class notice final : public completion_handler {
 public:
  notice(completion_buffer& to, std::size_t key) noexcept
      : buffer_(intrusive_ptr<completion_buffer>::retain(&to)), key_(key) {}
  void signal(const std::exception_ptr& problem) noexcept override {
    buffer_->post({key_, problem});
  }

 private:
  intrusive_ptr<completion_buffer> buffer_;
  std::size_t key_;
};

completion_buffer& buffer_of(const completion_queue_object& self) noexcept {
  return static_cast<completion_buffer&>(*self.buffer);
}

ref new_completion_queue(state& module) {
  fresh<completion_queue_object> made(module);
  made->buffer = intrusive_ptr<completion_buffer>::make();
  return made;
}

int fileno(completion_queue_object& self) { return buffer_of(self).descriptor; }

bool watch(completion_queue_object& self, PyObject* key, PyObject* target) {
  auto* const given_event = as_if<event_object>(*self.module, target);
  const stream_choice choice = given_event ? stream_choice() : read_stream(*self.module, target);
  return self.begin(
      key, [&](completion_queue_object::wait& pending, intrusive_ptr<completion_handler> handler) {
        if (!given_event) {
          pending.on = choice.resolve_all(never_cancel);
          pending.receipt = pending.on->notify_when_done(std::move(handler));
          return;
        }
        const dependency& recorded = given_event->recorded;
        // Stream.record() made the event, so its queue is a stream.
        pending.on = intrusive_ptr<stream>::retain(static_cast<stream*>(recorded.on.get()));
        pending.receipt = {recorded.poll(), recorded.upto};
        if (!pending.receipt.over) recorded.point->notify(std::move(handler));
      });
}

void cancel_wait(completion_queue_object& self, PyObject* key) { self.cancel(to_size(key, "key")); }

// What acknowledge() needs to know of a wait that has failed. It holds the job, whose failure is
// printed if nobody acknowledges it.
struct failed_wait {
  static constexpr const char* capsule_name = "devbuf.failed_wait";

  completion_queue_object::wait over;
  std::exception_ptr problem;

  ref to_capsule() const {
    auto kept = std::make_unique<failed_wait>(*this);
    ref capsule = steal(PyCapsule_New(kept.get(), capsule_name, [](PyObject* dying) {
      delete static_cast<failed_wait*>(PyCapsule_GetPointer(dying, capsule_name));
    }));
    std::ignore = kept.release();
    return capsule;
  }
};

void acknowledge(completion_queue_object& /*self*/, PyObject* receipt) {
  const auto* const failed =
      static_cast<failed_wait*>(PyCapsule_GetPointer(receipt, failed_wait::capsule_name));
  if (!failed) throw python_error{};
  const intrusive_ptr<job>& queued = failed->over.receipt.queued;
  if (queued) return queued->acknowledge(!failed->over.is_transfer);
  failed_work::note_raised(failed->problem);
}

ref peek(completion_queue_object& self) {
  self.peeked.clear();
  ref finished = steal(PyList_New(0));
  for (const auto& [key, problem] : buffer_of(self).peek()) {
    self.peeked.push_back(key);
    const auto over = self.waits.find(key);
    if (over == self.waits.end()) continue;
    const completion_queue_object::wait& wait = over->second;
    wait.on->retire_completed(wait.receipt, problem);
    ref receipt = problem ? failed_wait{wait, problem}.to_capsule() : none();
    ref outcome = problem ? exception_from(*self.module, wait.operation, problem) : none();
    check(PyList_Append(
        finished.get(),
        tuple_of(key, std::move(outcome), is_fatal(problem), std::move(receipt)).get()));
  }
  return finished;
}

void drop(completion_queue_object& self) {
  const std::vector<std::size_t> keys = std::exchange(self.peeked, {});
  for (const std::size_t key : keys) self.waits.erase(key);
  buffer_of(self).drop(keys.size());
}

}  // namespace

void completion_queue_object::cancel(std::size_t key) {
  const object_guard guard(object());
  const auto found = waits.find(key);
  if (found == waits.end() || !found->second.receipt.queued) return;
  without_gil([queued = found->second.receipt.queued](cancel_token&) { queued->cancel(); });
}

intrusive_ptr<completion_handler> completion_queue_object::handler_for(std::size_t key) const {
  buffer_of(*this).expect(waits.size() + 1);
  return intrusive_ptr<notice>::make(buffer_of(*this), key);
}

void add_completion_queue_type(PyObject* module) {
  static PyMethodDef methods[] = {
      def<"CompletionQueue.fileno($self, /)", fileno,
          "Readable until every wait that has ended is dropped.">(),
      def<"CompletionQueue.watch($self, /, key, event_or_stream)", watch,
          "True if the work is over; otherwise peek() will report the key.">(),
      def<"CompletionQueue.cancel($self, /, key)", cancel_wait,
          "Makes sure that a transfer leaves its pageable memory alone.">(),
      def<"CompletionQueue.peek($self, /)", peek,
          "For the first few waits that have ended: the key, the exception or None, whether that\n"
          "is a device fault, and a receipt for acknowledge().">(),
      def<"CompletionQueue.drop($self, /)", drop, "Forgets the waits that peek() last gave.">(),
      def<"CompletionQueue.acknowledge($self, /, obj)", acknowledge,
          "Takes a receipt whose failure a Future now has, or an await is raising.">(),
      {}};
  add_type<completion_queue_object>(
      module, "devbuf._native.CompletionQueue",
      init<"CompletionQueue()", new_completion_queue, "Tells one event loop of finished work.">(),
      {slot(Py_tp_methods, methods)});
}

}  // namespace devbuf::python
