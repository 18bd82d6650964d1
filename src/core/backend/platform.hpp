// How the core reaches the back ends, whose headers it cannot include.
#pragma once

#include "core/backend/device.hpp"
#include "core/backend/open_file.hpp"
#include "core/plan/request.hpp"

namespace devbuf {

// What the driver knows about a range of addresses.
struct pointer_info {
  memory_location at;
  extent range;                     // the allocation or registration around it; empty if pageable
  bool gpu_readonly = false;        // a GPU would fault on writing it
  intrusive_ptr<memory_owner> pin;  // the registration, if it is devbuf's own
  bool partly_pinned = false;
};

// What concerns all the GPUs together. Any thread may call, without the GIL.
class gpu_platform : immovable {
 public:
  virtual int count() = 0;
  virtual device& at(int ordinal) = 0;

  // The device of this thread's current context, else GPU 0.
  virtual device& current() = 0;

  // Host bytes count as pinned only if a single registration covers them all.
  virtual pointer_info locate(extent bytes) = 0;

  // Whether the driver would treat the bytes as pageable, and so read them during its call.
  virtual bool is_surely_pageable(extent bytes) = 0;

  // The stream object for a CUstream. The default handles name no device, so `home` supplies
  // it; null means the current one.
  virtual intrusive_ptr<stream> stream_for(stream_handle handle, device* home) = 0;

  // Page-locks the bytes, and holds `owner`, until the result is released.
  virtual intrusive_ptr<memory_owner> pin(extent bytes, bool readonly,
                                          intrusive_ptr<memory_owner> owner, device& home) = 0;

 protected:
  ~gpu_platform() = default;
};

// Filled in once, when the module is imported. The four ways to get the GPUs differ in what they do
// while devbuf has not started the driver.
struct back_end_table {
  // Gives the cpu device. The GIL may be held.
  device& (*cpu)();
  // Starts the driver, or throws the reason why it cannot.
  gpu_platform& (*gpus)();
  // Like `gpus`, but gives null where there is no driver or no GPU.
  gpu_platform* (*gpus_if_present)();
  // Gives null until devbuf has started the driver. The GIL may be held.
  gpu_platform* (*gpus_if_started)();
  // Gives null unless another library in this process has started the driver.
  gpu_platform* (*gpus_if_in_use)();

  intrusive_ptr<open_file> (*open)(const file_options&);
};
inline constinit back_end_table back_ends{};

inline device& device_at(int ordinal) {
  return ordinal == cpu_ordinal ? back_ends.cpu() : back_ends.gpus().at(ordinal);
}

// Allocates device memory on a GPU, and pageable memory on the cpu.
inline region allocate_temporary(std::size_t size, int ordinal, cancel_token& stop) {
  const memory_kind kind = ordinal == cpu_ordinal ? memory_kind::pageable : memory_kind::device;
  auto [start, owner] = device_at(ordinal).allocate(kind, size, stop);
  return {{start, start + size}, std::move(owner), 0, {static_cast<std::int16_t>(ordinal), kind}};
}

}  // namespace devbuf
