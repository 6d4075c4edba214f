#include "text/grammar/ebnf.h"

#include <cctype>
#include <charconv>

#include "base/error.h"
#include "text/unicode.h"

namespace strait::grammar {
namespace {

constexpr int64_t kMaxElements = 20'000;
constexpr int64_t kMaxRepetitions = 100'000;

bool is_name_character(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '-' || c == '.';
}

// Macros such as Regex() would get round the limits.
void check_name(std::string_view name) {
  for (const std::string_view macro :
       {"Regex", "Substring", "TagDispatch", "Token", "ExcludeToken", "TokenTagDispatch"}) {
    if (name == macro) fail("the name {} is reserved; write plain EBNF", name);
  }
}

}  // namespace

void SizeBudget::spend(int64_t elements) {
  spent_ += elements;
  if (spent_ > kMaxElements) {
    fail("the grammar has over {} elements with its repetitions written out; make it smaller",
         kMaxElements);
  }
}

std::string literal(std::string_view text) {
  require_utf8(text, "the text");
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '\0') fail("a NUL character is not supported; remove it");
    const bool plain = static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\';
    quoted += plain ? std::string(1, c) : fmt::format("\\u{:04x}", static_cast<int>(c));
  }
  return quoted + '"';
}

Repetition read_repetition(std::string_view text) {
  const auto skip = [&] {
    text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n", 1), text.size()));
  };
  const auto count = [&](int64_t value) {
    skip();
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc::result_out_of_range || value > kMaxRepetitions) {
      fail("a repetition count is over {}; use * or +", kMaxRepetitions);
    }
    text.remove_prefix(end - text.data());
    text.remove_prefix(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
    return value;
  };
  const int64_t min = count(0);
  return {min, text.starts_with(',') ? count(-1) : min};
}

size_t delimited_length(std::string_view text, char close) {
  size_t length = 1;
  while (length < text.size() && text[length] != close) length += text[length] == '\\' ? 2 : 1;
  return std::min(length + 1, text.size());
}

void check_nesting(size_t depth) {
  if (depth > kMaxNesting) fail("groups nest more than {} deep; flatten them", kMaxNesting);
}

void check_grammar(std::string_view ebnf) {
  require_utf8(ebnf, "the grammar");
  if (ebnf.find('\0') != std::string_view::npos) fail("it holds a NUL character; remove it");
  if (ebnf.find("::=") == std::string_view::npos) {
    fail("it has no EBNF rule, and Lark is not supported; write rules as root ::= ...");
  }
  SizeBudget budget;
  size_t depth = 0;
  char previous = '\0';  // the first byte of the last item that is not blank
  for (std::string_view rest = ebnf; !rest.empty();) {
    const char first = rest[0];
    size_t length = 1;
    if (first == '#') {
      length = std::min(rest.find_first_of("\r\n"), rest.size());
    } else if (first == '"' || first == '[') {
      length = delimited_length(rest, first == '[' ? ']' : '"');
      budget.spend(1 + static_cast<int64_t>(length) / 32);
    } else if (first == '{') {
      budget.spend(std::min(read_repetition(rest).copies(), kMaxCopies));
    } else if (first == '(') {
      check_nesting(++depth);
    } else if (first == ')' && depth > 0) {
      --depth;
    } else if (rest.starts_with("::=") && previous == '[') {
      fail("options of rules are not supported; write plain EBNF");
    } else if (is_name_character(first)) {
      length = std::ranges::find_if_not(rest, is_name_character) - rest.begin();
      check_name(rest.substr(0, length));
      budget.spend(1);
    }
    if (first != '#' && std::isspace(static_cast<unsigned char>(first)) == 0) previous = first;
    rest.remove_prefix(length);
  }
}

}  // namespace strait::grammar
