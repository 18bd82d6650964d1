// The process's list of background work that has failed, with the bytes that it should have
// written. The list lets a file or a Buffer raise its own failure, whatever has become of the
// stream or the Future. docs/reference/promises.md has the rules.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>

#include "core/base/extent_set.hpp"
#include "core/base/intrusive_list.hpp"
#include "core/base/process.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// One job's failure. The job makes it in advance, so that listing it needs no memory. Its
// *recipient* is the stream, or else the job's Future or callback. A failure that is never reported
// to the user is printed once it has no recipient, and no open file could raise it.
//
// Any thread may call the static functions, with or without the GIL. `lock_` guards the failures.
class failed_work : public list_node<failed_work>, immovable {
 public:
  explicit failed_work(const request& work);

  struct origin {
    const void* stream = nullptr;
    const void* recipient = nullptr;  // `stream` again, or the job
    std::uint64_t number = 0;         // among the stream's failures, if the stream is the recipient
  };

  // Lists the failure, and returns it reworded for a later call. The request must hold its files.
  static std::exception_ptr add(std::unique_ptr<failed_work> failed, const request& work,
                                const std::exception_ptr& cause, origin from) noexcept;

  static bool any() noexcept { return !list_.empty(); }

  // For a call that is about to use the bytes: throws, once, if failed work left any unwritten.
  static void raise_for_use(const extent_set& bytes);

  // Like raise_for_use(), for flush() and close(), which repeat what a wait on the stream raised.
  static void raise_for_file(extent bytes);

  // The cause of an unacknowledged failure on `stream` that left a source unwritten, or else null.
  static std::exception_ptr in_sources(const request& work, const void* stream) noexcept;

  // Marks the problem as reported to the user, so that it is not printed.
  static void note_raised(const std::exception_ptr& problem) noexcept;

  // Records that a wait has raised the recipient's failures up to that number, or that its Future
  // was cancelled. Only files go on raising them, since one error cannot name every file.
  static void acknowledge(const void* recipient, std::uint64_t upto = 0) noexcept;

  // Drops a job's failure, which its Future or callback now has.
  static void hand_over(const void* recipient) noexcept;

  // Records that the recipient is gone. `during` is for the message, if a failure is printed.
  static void disown(const void* recipient, const char* during) noexcept;

  // Drops the raised failures whose bytes the request has written again, and so repaired.
  static void note_rewrite(const request& work) noexcept;

  // Drops the failures at these addresses. Call it as memory or a file is released, and as memory
  // is allocated too, since a job can release pageable memory just before its failure is listed.
  static void forget(extent bytes) noexcept {
    if (any()) [[unlikely]]
      forget_listed(bytes);
  }

  // For the end of the process: prints every failure that nobody has been told of.
  static void print_unreported() noexcept;

  // In a forked child: empties the list, since those failures are the parent's to report.
  static void after_fork() noexcept { list_.clear(); }

 private:
  // Nobody says when another library's memory is freed, so its addresses are trusted only while the
  // failure has a recipient.
  enum class place : std::uint8_t { file, own_memory, other_memory };

  struct part {
    extent bytes;
    place in;
  };

  template <class Change>
  static void update(const char* during, Change change) noexcept;
  static void forget_listed(extent bytes) noexcept;
  template <class Test>
  void drop_parts(Test test) noexcept;
  bool has_file_part() const noexcept;
  void mark_reported() noexcept;
  void print(const char* during) noexcept;

  small_vector<part, 1> unwritten_;
  address first_file_ = 0;  // the address range of the first destination that is a file
  std::string paths_;       // of all such destinations
  origin from_;
  std::exception_ptr cause_;
  std::exception_ptr problem_;
  bool reported_ = false;
  bool acknowledged_ = false;

  static constinit inline spin_lock lock_;
  static constinit inline intrusive_list<failed_work> list_;
};

}  // namespace devbuf
