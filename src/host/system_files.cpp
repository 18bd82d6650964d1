#include "host/system_files.hpp"

#include <cstdio>
#include <memory>

namespace devbuf::host {

// This uses stdio, because iostreams would double the size of the wheel.
std::vector<std::string> lines_in(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "re"));
  std::vector<std::string> lines;
  if (!file) return lines;
  std::string line;
  for (int next = std::getc(file.get()); next != EOF; next = std::getc(file.get())) {
    if (next != '\n') {
      line += static_cast<char>(next);
    } else {
      lines.push_back(line);
      line.clear();
    }
  }
  return lines;
}

std::optional<std::string> field_in(const std::string& path, std::string_view name) {
  for (const std::string& line : lines_in(path)) {
    if (!line.starts_with(name)) continue;
    const std::size_t value = line.find_first_not_of(": \t", name.size());
    if (value != std::string::npos) return line.substr(value);
  }
  return {};
}

}  // namespace devbuf::host
