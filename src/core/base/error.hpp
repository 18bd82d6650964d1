// The one error type of the C++ layers. The Python and C fronts each translate it in one place.
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace devbuf {

enum class failure : std::uint8_t {
  type,
  value,
  overflow,
  index,
  buffer,
  attribute,
  end_of_data,
  runtime,
  exiting,  // a RuntimeError too: the work came too late, as the interpreter was exiting
  cuda,
  memory,
  system  // an OSError
};

// What the CUDA driver said. `fatal` means that the context is dead and nothing more will run.
struct driver_status {
  int code = 0;
  const char* name = "";
  bool fatal = false;
};

// What the operating system said about a file.
struct file_status {
  int number = 0;  // errno
  std::string path;
};

// Returns a label such as "piece 3 of srcs". `list` may be null.
std::string piece_label(const char* list, std::size_t index);

// An error's kind picks the Python exception or the C status.
class error : public std::exception {
 public:
  error(failure kind, std::string message, driver_status status = {})
      : kind_(kind), status_(status), message_(std::move(message)) {}

  error(std::string message, file_status file)
      : kind_(failure::system), file_(std::move(file)), message_(std::move(message)) {}

  failure kind() const noexcept { return kind_; }
  const driver_status& status() const noexcept { return status_; }
  const file_status& file() const noexcept { return file_; }
  const char* what() const noexcept override { return message_.c_str(); }

  // Says where the error arose, such as the name of the operation.
  void prefix(const std::string& where) { message_.insert(0, where + ": "); }
  void prefix_piece(const char* list, std::size_t index) {
    prefix(piece_label(list, index));
    piece = index;
  }

  std::optional<std::size_t> piece;  // set if one piece of a batch caused the error

 private:
  failure kind_;
  driver_status status_;
  file_status file_;
  std::string message_;
};

// concat() prints a `hex` in hexadecimal.
struct hex {
  std::uintptr_t value;
};

void append_text(std::string& text, std::string_view part);
void append_text(std::string& text, hex part);
void append_text(std::string& text, std::integral auto part) { text += std::to_string(part); }

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(failure kind, const Parts&... parts) {
  throw error(kind, concat(parts...));
}

// Throws a ValueError whose message is the piece's label and then `rest`.
[[noreturn, gnu::cold]] void refuse_piece(const char* list, std::size_t index,
                                          std::string_view rest);

// Throws an OSError for the errno of a call that has just failed.
[[noreturn]] void refuse_system_call(const char* doing);

// Refuses a call that a CUDA graph cannot hold. The capture stays valid.
[[noreturn]] void refuse_capture(std::string_view what, std::string_view remedy);

// Whether the problem, which may be null, says that the context is dead.
bool is_fatal(const std::exception_ptr& problem) noexcept;

// Prints the exception being handled on stderr, for clean-up that has no caller to throw to.
void report_unraisable(const char* during) noexcept;

}  // namespace devbuf
