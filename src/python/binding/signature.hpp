// Reads a function's parameters from its text signature at compile time, so that each signature is
// written once: the parser of arguments and help() both use it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <string_view>

#include "python/binding/state.hpp"

namespace devbuf::python {

// A string literal as a template argument.
template <std::size_t Size>
struct literal {
  char chars[Size]{};
  consteval literal(const char (&text)[Size]) { std::copy_n(text, Size, chars); }
  constexpr std::string_view view() const { return {chars, Size - 1}; }
};

// Parameters past `positional` are keyword-only. Those past `required` are None if they are not
// given, whatever default the text shows.
template <std::size_t Count>
struct signature {
  const char* name;  // starts each error message
  std::array<word, Count> parameters{};
  std::size_t required = 0;
  std::size_t positional = Count;
};

// Like string_view::find, which GCC 12 cannot evaluate at compile time under UBSan. A character
// that is absent gives the text's size.
constexpr std::size_t position_of(char wanted, std::string_view text) {
  return static_cast<std::size_t>(std::ranges::find(text, wanted) - text.begin());
}

// Calls `visit(item)` for each item between the parentheses, apart from "$self" and "/".
template <class Visit>
constexpr void for_each_parameter(std::string_view text, Visit visit) {
  for (std::size_t at = position_of('(', text) + 1; at < text.size() - 1;) {
    const std::size_t end = std::min(at + position_of(',', text.substr(at)), text.size() - 1);
    if (text[at] != '$' && text[at] != '/') visit(text.substr(at, end - at));
    at = end + 2;
  }
}

consteval std::size_t count_parameters(std::string_view text) {
  std::size_t count = 0;
  for_each_parameter(text, [&](std::string_view item) { count += item == "*" ? 0 : 1; });
  return count;
}

// A name that DEVBUF_WORDS lacks stops the compilation here.
constexpr word word_named(std::string_view name) {
#define DEVBUF_WORD(spelling) #spelling,
  constexpr std::string_view spellings[] = {DEVBUF_WORDS(DEVBUF_WORD)};
#undef DEVBUF_WORD
  std::size_t i = 0;
  while (spellings[i] != name) ++i;
  return static_cast<word>(i);
}

// Joins strings into a null-terminated array, which has room for `Size` characters.
template <std::size_t Size>
consteval std::array<char, Size + 1> join_text(std::initializer_list<std::string_view> parts) {
  std::array<char, Size + 1> text{};
  auto next = text.begin();
  for (const std::string_view part : parts) next = std::copy(part.begin(), part.end(), next);
  return text;
}

// In the templates below, Text is like "Buffer.fill($self, /, value, *, stream=None)".

// The function's name, such as "Buffer.fill".
template <literal Text>
inline constexpr auto name_in = join_text<position_of('(', Text.view())>(
    {Text.view().substr(0, position_of('(', Text.view()))});

// The docstring, in the form from which inspect.signature() reads the signature.
template <literal Text, literal Doc>
inline constexpr auto docstring = join_text<sizeof Text + sizeof Doc + 3>(
    {Text.view().substr(Text.view().rfind('.', position_of('(', Text.view())) + 1), "\n--\n\n",
     Doc.view()});

template <literal Text>
inline constexpr auto signature_in = [] {
  signature<count_parameters(Text.view())> parsed{name_in<Text>.data()};
  std::size_t count = 0;
  for_each_parameter(Text.view(), [&](std::string_view item) {
    if (item == "*") {
      parsed.positional = count;
      return;
    }
    parsed.parameters[count++] = word_named(item.substr(0, position_of('=', item)));
    if (position_of('=', item) == item.size()) parsed.required = count;
  });
  return parsed;
}();

}  // namespace devbuf::python
