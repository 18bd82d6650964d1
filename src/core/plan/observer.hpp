// Watches calls for DEVBUF_TRACE, profile() and NVTX. Every call path reports here, so being
// watched changes no route.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/intrusive_list.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

enum class route : std::uint8_t {
  memset,
  memcpy,
  pitched,
  peer,
  kernel,
  tiled,
  convert,
  scratch,
  staged,
  host,
  file,
  direct_io,
  crc
};
inline constexpr std::array route_names{"memset", "memcpy",  "memcpy2d", "peer",   "kernel",
                                        "tiled",  "convert", "scratch",  "staged", "host",
                                        "file",   "direct",  "crc"};

// Why a call took no quicker route. devbuf/_profile.py has the remedy for each.
enum class reason : std::uint8_t {
  pageable,
  partly_pinned,
  strided,
  producer,
  staging,
  no_kernels
};
inline constexpr std::array reason_names{
    "pageable",           "only partly pinned", "strided on the host", "waited for a producer",
    "waited for staging", "kernels not loaded"};

// What a profile keeps of one call. Each set has a bit for each value of its enum.
struct call_record {
  const char* operation = nullptr;
  std::size_t nbytes = 0;  // that the call writes, or takes the checksum of
  std::size_t pieces = 0;
  double seconds = 0;
  std::uint16_t routes = 0;
  std::uint8_t reasons = 0;
  std::uint8_t dst_kinds = 0;
  std::uint8_t src_kinds = 0;

  // add() takes a located request, another record's pieces, or one piece. A fill has no `src`.
  void add(const request& work) noexcept;
  void add(const call_record& other) noexcept;
  void add(memory_kind dst, std::optional<memory_kind> src, std::size_t size) noexcept;

  // The names of a set's members, with commas between.
  std::string route_text() const;
  std::string reason_text() const;
  static std::string kind_text(std::uint8_t kinds);
};

// What is learnt of one call while it runs. Only the thread that runs the call touches it.
class observation : immovable {
 public:
  // The observation of this thread's innermost call, or null. It costs one load if nothing watches.
  [[gnu::always_inline]] static observation* current() noexcept {
    return wanted() ? innermost() : nullptr;
  }
  [[gnu::always_inline]] static bool wanted() noexcept {
    return watchers_.load(std::memory_order_relaxed) != 0;
  }

  [[gnu::always_inline]] static void add_reason(reason why) noexcept {
    if (observation* const call = current()) [[unlikely]]
      call->record_.reasons |= static_cast<std::uint8_t>(1U << static_cast<unsigned>(why));
  }

  // Records a whole call that took the inline, asked or direct path.
  [[gnu::always_inline]] static void note(int ordinal, route taken, const view& dst,
                                          const view* src) noexcept {
    if (observation* const call = current()) [[unlikely]]
      call->note_single(ordinal, taken, dst, src);
  }

  // Hooks that open and close an NVTX range. They run on the thread of the call.
  struct range_hooks {
    void (*push)(const char* name) noexcept;
    void (*pop)() noexcept;
  };

  // Call this once, when the module is imported. The hooks may be null.
  static void configure(bool tracing, range_hooks ranges) noexcept;

  explicit observation(const char* operation) noexcept;
  ~observation();

  // Says that the call moves its bytes itself, on that device, rather than leaving them to a job.
  // Only such a call is reported.
  call_record& runs_on(int ordinal) noexcept {
    ordinal_ = ordinal;
    return record_;
  }

  void count(route taken, std::size_t bytes) noexcept;

 private:
  friend class recorder;
  struct total {
    std::size_t times;
    std::size_t bytes;
  };

  static observation*& innermost() noexcept;
  void note_single(int ordinal, route taken, const view& dst, const view* src) noexcept;
  void print() const;

  static constinit inline std::atomic<unsigned> watchers_{0};

  observation* const outer_;
  std::optional<int> ordinal_;
  call_record record_;
  std::array<total, route_names.size()> totals_;  // only those in record_.routes are set
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Each operation of either front, and each job, starts with an observed_call.
class observed_call : immovable {
 public:
  [[gnu::always_inline]] explicit observed_call(const char* operation) noexcept {
    if (observation::wanted()) [[unlikely]]
      seen_.emplace(operation);
  }

 private:
  std::optional<observation> seen_;
};

// Keeps the records of all threads' calls from start() to stop(). Any thread may call. One lock
// guards every recorder.
class recorder : public list_node<recorder>, immovable {
 public:
  static constexpr std::size_t most_records = 100'000;

  ~recorder() { stop(); }

  void start();
  void stop() noexcept;

  std::vector<call_record> records() const;
  std::size_t dropped() const noexcept { return dropped_; }

 private:
  friend class observation;
  static void add_to_all(const call_record& record) noexcept;

  bool started_ = false;
  std::vector<call_record> records_;
  std::atomic<std::size_t> dropped_{0};
};

}  // namespace devbuf
