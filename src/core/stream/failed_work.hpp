// The process's list of background work that has failed, with the bytes that it should have
// written. It is what lets a file or a Buffer raise its own failure, whatever has become of the
// stream or the Future. docs/promises.md has the rules.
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

// One job's failure. The job makes it in advance, so that listing it needs no memory. It is printed
// once nothing is left that could raise it, unless somebody has been told.
//
// Any thread may call the static functions, with or without the GIL. `lock_` guards the list and
// all that is in it.
class failed_work : public list_node<failed_work>, immovable {
 public:
  explicit failed_work(const request& work);

  struct origin {
    const void* stream = nullptr;
    const void* owner = nullptr;  // the stream, or the job whose Future or callback is to be told
    std::uint64_t number = 0;     // among the stream's failures, if that is the owner
  };

  // Lists the failure, and returns it in words that fit a later call. Call it while the request
  // still holds its files.
  static std::exception_ptr add(std::unique_ptr<failed_work> failed, const request& work,
                                const std::exception_ptr& cause, origin from) noexcept;

  static bool any() noexcept { return !list_.empty(); }

  // For a call that is about to use the bytes: throws, once, if failed work should have written
  // any.
  static void raise_for_use(const extent_set& bytes);

  // The same for flush() and close(), which also raise what a wait on the stream has raised.
  static void raise_for_file(extent bytes);

  // The cause of a failure that has left a source of the request unwritten, if the stream's user
  // has yet to hear of it. Otherwise null.
  static std::exception_ptr in_sources(const request& work, const void* stream) noexcept;

  // Says that the user has been given this problem, so that it need not be printed.
  static void note_raised(const std::exception_ptr& problem) noexcept;

  // Says that the user knows not to trust the owner's work up to that number. Only files go on
  // raising, since one error cannot name them all.
  static void acknowledge(const void* owner, std::uint64_t upto = 0) noexcept;

  // Says that a Future or a callback has the job's failure, which ends the matter.
  static void hand_over(const void* owner) noexcept;

  // Says that the owner is gone. `during` is for the message.
  static void disown(const void* owner, const char* during) noexcept;

  // Says that the request is writing its destinations anew, which is how a user repairs a failure
  // that has been raised.
  static void note_rewrite(const request& work) noexcept;

  // Drops the failures at these addresses. Call it as memory or a file is released, and as memory
  // is allocated too, since a job can release its destination just before its failure is listed.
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
  // failure has an owner.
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
