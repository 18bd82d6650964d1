// Converts elements in host memory, on the calling thread.
#pragma once

#include <cfenv>
#include <cstddef>
#include <optional>

#include "core/array/item_conversion.hpp"
#include "core/base/ref_counted.hpp"
#include "core/host_copy/host_bytes.hpp"

namespace devbuf {

// Other libraries may have set this thread to flush subnormals to zero, or to round another way. A
// converter uses the default floating-point modes from its first conversion until it is destroyed.
class host_converter : immovable {
 public:
  host_converter() = default;
  ~host_converter() {
    if (saved_) std::fesetenv(&*saved_);
  }

  // The two sides must not overlap, and may have any alignment.
  void convert(address dst, address src, std::size_t count, conversion cast, stores how) noexcept;

  // Converts the elements from `first` up to `last` of two layouts.
  void convert(const strided_layout& dst, const strided_layout& src, std::size_t first,
               std::size_t last, conversion cast, stores how) noexcept;

 private:
  std::optional<std::fenv_t> saved_;
};

}  // namespace devbuf
