#include "core/stream/failed_work.hpp"

#include <algorithm>
#include <cstdio>
#include <mutex>

#include "core/backend/open_file.hpp"
#include "core/base/error.hpp"

namespace devbuf {
namespace {

// Says in the message that the failure is not that of the call which raises it.
std::exception_ptr as_earlier(const std::exception_ptr& problem, const char* operation) noexcept {
  try {
    try {
      std::rethrow_exception(problem);
    } catch (const error& original) {
      error cause = original;
      cause.prefix(concat("an earlier ", operation, " failed in the background"));
      return std::make_exception_ptr(cause);
    }
  } catch (const std::exception&) {
    return problem;
  }
}

// The end of a message, which lists the files that the request writes. It is empty if there is no
// memory for it.
std::string paths_written_by(const request& work) noexcept {
  try {
    std::string text;
    for (const open_file* file : work.files) {
      const auto within = [&](const region& dst) { return file->addresses().overlaps(dst.span); };
      if (std::ranges::any_of(work.dsts, within))
        text += concat(text.empty() ? "; incomplete: '" : ", '", file->path(), "'");
    }
    return text;
  } catch (const std::bad_alloc&) {
    return {};
  }
}

bool any_overlaps(const region_list& regions, extent bytes) noexcept {
  return std::ranges::any_of(regions, [&](const region& it) { return it.span.overlaps(bytes); });
}

address file_start(extent in_file) noexcept {
  return in_file.low - file_address_range::offset_of(in_file.low);
}

}  // namespace

failed_work::failed_work(const request& work) {
  unwritten_.reserve(work.dsts.size());
  bool own = false;
  for (const region& dst : work.dsts) {
    if (dst.span.size() == 0) continue;
    if (!dst.at.follows) own = dst.owner && dst.owner->allocated_on(dst.at.ordinal);
    const bool file = dst.at.kind == memory_kind::file;
    unwritten_.push_back({dst.span, file  ? place::file
                                    : own ? place::own_memory
                                          : place::other_memory});
    if (file && first_file_ == 0) first_file_ = file_start(dst.span);
  }
}

// Calls `change` on each listed failure, then prints and drops those that nothing can raise now.
template <class Change>
void failed_work::update(const char* during, Change change) noexcept {
  if (!any()) return;
  const std::scoped_lock guard(lock_);
  for (failed_work& each : list_) change(each);
  list_.remove_if([&](failed_work& each) {
    if (!each.from_.recipient && !each.has_file_part()) each.print(during);
    if (!each.reported_ || !each.unwritten_.empty()) return false;
    delete &each;
    return true;
  });
}

template <class Test>
void failed_work::drop_parts(Test test) noexcept {
  unwritten_.resize(unwritten_.size() - std::ranges::remove_if(unwritten_, test).size());
}

bool failed_work::has_file_part() const noexcept {
  return std::ranges::find(unwritten_, place::file, &part::in) != unwritten_.end();
}

// A full disk fails every write that was queued. One report stands for all those to the same files,
// or for all those to memory on the same stream.
void failed_work::mark_reported() noexcept {
  if (reported_) return;
  for (failed_work& each : list_) {
    const bool alike = each.first_file_ == first_file_ && each.paths_ == paths_ &&
                       (first_file_ != 0 || each.from_.stream == from_.stream);
    each.reported_ = each.reported_ || alike;
  }
}

void failed_work::print(const char* during) noexcept {
  if (reported_) return;
  mark_reported();
  try {
    std::rethrow_exception(problem_);
  } catch (const std::exception& cause) {
    std::fprintf(stderr, "devbuf: while %s: %s%s\n", during, cause.what(), paths_.c_str());
  }
}

std::exception_ptr failed_work::add(std::unique_ptr<failed_work> failed, const request& work,
                                    const std::exception_ptr& cause, origin from) noexcept {
  std::exception_ptr named = as_earlier(cause, work.name);
  // After a device fault every use of memory fails by itself, though closing a file does not.
  if (is_fatal(cause)) {
    if (!work.writes_file) return named;
    failed->drop_parts([](const part& each) { return each.in != place::file; });
  }
  failed->paths_ = paths_written_by(work);
  failed->from_ = from;
  failed->cause_ = cause;
  failed->problem_ = named;
  const std::scoped_lock guard(lock_);
  list_.push_back(*failed.release());
  return named;
}

void failed_work::raise_for_use(const extent_set& bytes) {
  std::exception_ptr first;
  address raised_file = 0;
  update("using a file", [&](failed_work& each) {
    if (each.reported_ && each.acknowledged_) return;
    each.drop_parts([&](const part& lost) {
      if (!bytes.overlaps(lost.bytes)) return false;
      const address file = lost.in == place::file ? file_start(lost.bytes) : 0;
      if (!first) {
        first = each.problem_;
        raised_file = file;
      }
      if (file != 0 && file != raised_file) return false;  // that file raises its own next time
      if (file != 0 || each.first_file_ == 0) each.mark_reported();
      return true;
    });
  });
  if (first) std::rethrow_exception(first);
}

void failed_work::raise_for_file(extent bytes) {
  std::exception_ptr first;
  update("closing a file", [&](failed_work& each) {
    each.drop_parts([&](const part& lost) {
      if (!bytes.overlaps(lost.bytes)) return false;
      if (!first) first = each.problem_;
      each.mark_reported();
      return true;
    });
  });
  if (first) std::rethrow_exception(first);
}

std::exception_ptr failed_work::in_sources(const request& work, const void* stream) noexcept {
  if (!any()) return nullptr;
  const std::scoped_lock guard(lock_);
  for (const failed_work& each : list_) {
    if (!each.from_.recipient || each.from_.stream != stream) continue;
    for (const part& lost : each.unwritten_) {
      if (any_overlaps(work.srcs, lost.bytes)) return each.cause_;
    }
  }
  return nullptr;
}

void failed_work::note_raised(const std::exception_ptr& problem) noexcept {
  update("waiting", [&](failed_work& each) {
    if (each.problem_ == problem) each.mark_reported();
  });
}

void failed_work::acknowledge(const void* recipient, std::uint64_t upto) noexcept {
  update("dropping a file", [&](failed_work& each) {
    if (each.from_.recipient != recipient || each.from_.number > upto) return;
    each.from_.recipient = nullptr;
    each.acknowledged_ = true;
    each.reported_ = each.reported_ || each.first_file_ == 0;
    each.drop_parts([](const part& lost) { return lost.in != place::file; });
  });
}

void failed_work::hand_over(const void* recipient) noexcept {
  update("waiting", [&](failed_work& each) {
    if (each.from_.recipient != recipient) return;
    each.reported_ = true;
    each.unwritten_.clear();
  });
}

void failed_work::disown(const void* recipient, const char* during) noexcept {
  update(during, [&](failed_work& each) {
    if (each.from_.recipient != recipient) return;
    each.from_.recipient = nullptr;
    each.drop_parts([](const part& lost) { return lost.in == place::other_memory; });
  });
}

void failed_work::note_rewrite(const request& work) noexcept {
  update("writing a file", [&](failed_work& each) {
    if (!each.reported_ || !each.acknowledged_) return;
    each.drop_parts([&](const part& lost) { return any_overlaps(work.dsts, lost.bytes); });
  });
}

void failed_work::forget_listed(extent bytes) noexcept {
  update("dropping a file", [&](failed_work& each) {
    each.drop_parts([&](const part& lost) { return bytes.overlaps(lost.bytes); });
  });
}

void failed_work::print_unreported() noexcept {
  update("exiting", [](failed_work& each) { each.print("exiting"); });
}

}  // namespace devbuf
