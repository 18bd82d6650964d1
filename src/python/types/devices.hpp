// The Device class, and every `device=` argument.
#pragma once

#include "core/backend/platform.hpp"
#include "python/binding/binding.hpp"

namespace devbuf::python {

// A `device=` argument. It is read with the GIL, and resolved without, since that can start the
// driver.
class device_choice {
 public:
  // None reads DEVBUF_DEVICE.
  device_choice(state& module, PyObject* spec);

  // From the C interface's number, which needs no GIL.
  explicit device_choice(int number);

  bool given() const noexcept { return given_; }
  device& resolve() const;
  // The device on which to allocate. For pageable memory that is always the cpu, though naming a
  // GPU that does not exist is still an error.
  device& resolve_for(memory_kind kind) const;

 private:
  enum class wish : std::uint8_t { whatever_there_is, cpu, current_gpu, numbered_gpu };
  bool parse(std::string_view text) noexcept;
  void read_environment();

  bool given_;
  wish wish_ = wish::whatever_there_is;
  int ordinal_ = 0;
};

ref make_device(state& module, int ordinal);

}  // namespace devbuf::python
