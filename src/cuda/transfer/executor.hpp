// Carries out a plan on a CUDA stream, by handing each of its lists to the route for that list.
#pragma once

#include "cuda/transfer/target.hpp"

namespace devbuf::cuda {

class gpu_executor final : public plan_executor {
 public:
  explicit gpu_executor(gpu_resources& gpu) noexcept : gpu_(gpu) {}

  bool execute(tracked_queue& on, const plan& work, const execution& how) const override;
  bool runs_promptly(const tracked_queue& on, request& work) const override;
  intrusive_ptr<ref_counted> record(tracked_queue& on, plan& work,
                                    cancel_token& stop) const override;
  void replay(const ref_counted& recorded, stream_handle on, const execution& how) const override;
  void expect_staging(std::size_t size) const override {
    gpu_.staging.pin_ahead(size, thread_pool::files);
  }
  allocation try_lease_staging(tracked_queue& on, std::size_t size) const override {
    return arena_client(gpu_.staging, on).try_lease_within_quota(size);
  }

 private:
  gpu_resources& gpu_;
};

}  // namespace devbuf::cuda
