#include "python/c_api/status.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>

namespace devbuf::python::c_api {
namespace {

// The kind of error for each status, starting with status 1. Other kinds come only from Python
// objects.
constexpr std::array failures{failure::type, failure::value,  failure::index, failure::runtime,
                              failure::cuda, failure::memory, failure::system};

devbuf_status report(const char* operation, failure kind, const char* message, driver_status driver,
                     devbuf_error* out) noexcept {
  const auto* const found = std::ranges::find(failures, kind);
  const devbuf_status status = found == failures.end()
                                   ? DEVBUF_RUNTIME_ERROR
                                   : static_cast<devbuf_status>(found - failures.begin() + 1);
  if (!out) return status;
  out->status = status;
  out->cuda_code = driver.code;
  std::snprintf(out->cuda_name, sizeof out->cuda_name, "%s", driver.name);
  std::snprintf(out->message, sizeof out->message, "%s: %s", operation, message);
  return status;
}

}  // namespace

devbuf_status report_current(const char* operation, devbuf_error* out) noexcept {
  try {
    throw;
  } catch (const error& problem) {
    const file_status& file = problem.file();
    if (problem.kind() != failure::system)
      return report(operation, problem.kind(), problem.what(), problem.status(), out);
    std::array<char, sizeof out->message> message{};
    std::snprintf(message.data(), message.size(), "%s: '%s'", problem.what(), file.path.c_str());
    return report(operation, failure::system, message.data(), {.code = file.number}, out);
  } catch (const std::bad_alloc&) {
    return report(operation, failure::memory, "out of host memory", {}, out);
  } catch (const std::exception& problem) {
    return report(operation, failure::runtime, problem.what(), {}, out);
  }
}

error to_error(const devbuf_error& given) {
  const auto index = static_cast<std::size_t>(given.status) - 1;
  if (index >= failures.size()) {
    fail(failure::value, "the error's status is ", given.status, ", which is not a failure");
  }
  const bool named = std::memchr(given.cuda_name, '\0', sizeof given.cuda_name) != nullptr;
  std::string message(given.message, strnlen(given.message, sizeof given.message));
  if (failures[index] == failure::system) return {std::move(message), {given.cuda_code, {}}};
  return {failures[index], std::move(message), {given.cuda_code, named ? given.cuda_name : ""}};
}

}  // namespace devbuf::python::c_api
