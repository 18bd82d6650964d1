#include "core/base/error.hpp"

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdio>
#include <system_error>

namespace devbuf {

void append_text(std::string& text, std::string_view part) { text += part; }

void append_text(std::string& text, hex part) {
  std::array<char, 16> digits{};
  auto* const end = std::to_chars(digits.begin(), digits.end(), part.value, 16).ptr;
  text.append("0x").append(digits.begin(), end);
}

std::string piece_label(const char* list, std::size_t index) {
  return list ? concat("piece ", index, " of ", list) : concat("piece ", index);
}

void refuse_piece(const char* list, std::size_t index, std::string_view rest) {
  error problem(failure::value, concat(piece_label(list, index), rest));
  problem.piece = index;
  throw std::move(problem);
}

void refuse_system_call(const char* doing) {
  const int number = errno;
  throw error(concat(doing, ": ", std::generic_category().message(number)), {number, ""});
}

void refuse_capture(std::string_view what, std::string_view remedy) {
  throw error(failure::cuda, concat(what, " during a CUDA graph capture; ", remedy),
              {.code = 900, .name = "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED"});
}

bool is_fatal(const std::exception_ptr& problem) noexcept {
  try {
    if (problem) std::rethrow_exception(problem);
  } catch (const error& cause) {
    return cause.status().fatal;
  } catch (const std::exception&) {
    return false;
  }
  return false;
}

void report_unraisable(const char* during) noexcept {
  try {
    throw;
  } catch (const error& cause) {
    // Stay quiet about a dead context: every wait reports that, and its resources went with it.
    if (!cause.status().fatal) std::fprintf(stderr, "devbuf: while %s: %s\n", during, cause.what());
  } catch (const std::exception& cause) {
    std::fprintf(stderr, "devbuf: while %s: %s\n", during, cause.what());
  }
}

}  // namespace devbuf
