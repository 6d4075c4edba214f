#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace strait::jinja {

struct Token {
  enum class Kind { kText, kName, kNumber, kString, kSymbol, kEnd };

  Kind kind;
  std::string text;  // a string's is unescaped; {{, }}, {% and %} are symbols
  int line;
};

// Cuts a template into tokens, ending in kEnd. Whitespace around tags is handled here, with
// trim_blocks and lstrip_blocks on.
std::vector<Token> lex(std::string_view source);

[[noreturn]] void fail_syntax(int line, std::string_view problem);

}  // namespace strait::jinja
