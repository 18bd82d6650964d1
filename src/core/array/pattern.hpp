// The bytes that a fill repeats.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

namespace devbuf {

// A value of 1 to 256 bytes, stored inline so that a fill allocates nothing.
class pattern {
 public:
  static constexpr std::size_t widest = 256;

  // Not defaulted: value-initialisation would then clear all the bytes.
  pattern() noexcept {}  // NOLINT(modernize-use-equals-default)

  std::size_t width() const noexcept { return width_; }
  const std::byte* data() const noexcept { return bytes_.data(); }

  // Sets the width, at most `widest`, and gives the bytes to write.
  std::byte* reset(std::size_t width) noexcept {
    width_ = width;
    return bytes_.data();
  }

  template <class T>
  void assign(const T& value) noexcept {
    std::memcpy(reset(sizeof value), &value, sizeof value);
  }

  // Cuts the pattern to its shortest period, so that eight zero bytes become a plain memset.
  void shorten() noexcept {
    for (std::size_t period = 1; period <= width_ / 2; ++period) {
      if (bytes_[period] == bytes_[0] && width_ % period == 0 &&
          std::memcmp(data(), data() + period, width_ - period) == 0) {
        width_ = period;
        return;
      }
    }
  }

  // Whether one of the driver's 8, 16 and 32-bit memsets can repeat the pattern over the range.
  bool is_word_for(std::size_t start, std::size_t size) const noexcept {
    return width_ <= 4 && width_ != 3 && ((start | size) & (width_ - 1)) == 0;
  }

  // The pattern that continues this one from byte `offset` of a fill.
  pattern from(std::size_t offset) const noexcept {
    pattern rotated;
    std::rotate_copy(data(), data() + offset % width_, data() + width_, rotated.reset(width_));
    return rotated;
  }

 private:
  std::size_t width_ = 0;
  std::array<std::byte, widest> bytes_;
};

}  // namespace devbuf
