// Copies and fills that are checked once and run many times.
#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "core/ops/stream_choice.hpp"
#include "core/stream/prepared_plan.hpp"

namespace devbuf {

// Another library's stream, and the device of the operands that it may have work pending on.
struct batch_producer {
  stream_handle handle;
  int ordinal;

  friend bool operator==(const batch_producer&, const batch_producer&) = default;
};

// Python's Batch and C's devbuf_batch are each a prepared_batch. If one GPU can reach all its
// memory, a run on that GPU replays a prepared plan. Any other run plans copies of its requests
// anew, since what is pinned or cached, and so the route, can change between runs.
//
// One thread builds and prepares a batch. From then on it never changes, and any thread may run it.
class prepared_batch final : public ref_counted {
 public:
  static constexpr const char* name = "Batch.run";

  // The pairs in `copies` must have been checked.
  explicit prepared_batch(request copies);

  // The destination and the value must have been checked. `owner` is as in request::add.
  void add_fill(const view& dst, memory_owner* owner, const pattern& value);

  // prepare() and run() need the GIL released.
  void prepare(cancel_token& stop);
  void run(const stream_choice& choice, std::span<const batch_producer> producers,
           cancel_token& stop) const;

  std::size_t size() const noexcept { return size_; }
  std::size_t nbytes() const noexcept { return nbytes_; }

 private:
  struct short_fill {
    region dst;
    std::string value;
  };

  void turn_fills_into_copies(cancel_token& stop);
  void prepare_plan(cancel_token& stop);
  bool plan_still_holds() const;
  void check_can_run(const stream_choice& on) const;
  bool try_plan(const stream_choice& choice, std::span<const batch_producer> producers,
                cancel_token& stop) const;
  void run_requests(const stream_choice& choice, std::span<const batch_producer> producers,
                    cancel_token& stop) const;

  std::size_t size_ = 0;
  std::size_t nbytes_ = 0;
  std::vector<short_fill> short_fills_;  // emptied by prepare()
  std::deque<request> requests_;         // the copies, and then each long or strided fill

  intrusive_ptr<prepared_plan> plan_;
  int ordinal_ = cpu_ordinal;  // of the first GPU among the operands
  bool one_home_ = true;       // every operand, pinned ones too, belongs to that GPU
  std::vector<extent> bytes_;  // of the operands, in order
  std::vector<const memory_owner*> resizable_;
  // Ranges that only the driver knew to be within the GPU's reach, such as another library's pin.
  std::vector<std::pair<extent, memory_kind>> borrowed_;
};

}  // namespace devbuf
