#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/error.h"
#include "text/jinja/strings.h"
#include "text/unicode.h"

namespace strait::jinja {
namespace {

using TokenKind = Token::Kind;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_name_part(char c) {
  return is_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

// Jinja reads every kind of line ending as \n, and drops the template's last one.
std::string normalize_newlines(std::string_view source) {
  std::string text;
  for (size_t at = 0; at < source.size(); ++at) {
    if (source.substr(at, 2) != "\r\n") text += source[at] == '\r' ? '\n' : source[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      read_text();
      if (rest_.starts_with("{#")) {
        skip_comment();
      } else if (!rest_.empty()) {
        read_tag();
      }
    }
    emit(TokenKind::kEnd, "the end of the template");
    return std::move(tokens_);
  }

 private:
  char peek(size_t ahead = 0) const { return ahead < rest_.size() ? rest_[ahead] : '\0'; }

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    if (!taken.empty()) at_line_start_ = taken.back() == '\n';
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void emit(TokenKind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }
  void skip_spaces() { take(rest_.size() - strip(rest_, Ends::kLeft).size()); }

  void read_text() {
    size_t end = rest_.find('{');
    while (end != kNpos && std::string_view("{%#").find(peek(end + 1)) == kNpos) {
      end = rest_.find('{', end + 1);
    }
    const bool starts_line = at_line_start_;
    std::string_view text = take(end);
    if (peek(2) == '-') {
      text = strip(text, Ends::kRight);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip(text.substr(last_line), Ends::kLeft).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) emit(TokenKind::kText, text);
  }

  std::string_view take_opening() {
    return take(peek(2) == '-' || peek(2) == '+' ? 3 : 2).substr(0, 2);
  }

  // Takes `closing`, with or without a sign, and the whitespace that goes with it.
  bool take_closing(std::string_view closing) {
    const bool is_block = closing != "}}";
    const char sign = peek();
    const size_t signs = sign == '-' || (sign == '+' && is_block) ? 1 : 0;
    if (!rest_.substr(signs).starts_with(closing)) return false;
    take(signs + closing.size());
    if (sign == '-') skip_spaces();
    if (signs == 0 && is_block && peek() == '\n') take(1);
    return true;
  }

  void skip_comment() {
    const int opened = line_;
    take_opening();
    while (!take_closing("#}")) {
      if (take(1).empty()) fail_syntax(opened, "a comment is not closed");
    }
  }

  void read_tag() {
    const int opened = line_;
    const std::string_view opening = take_opening();
    const std::string_view closing = opening == "{{" ? "}}" : "%}";
    emit(TokenKind::kSymbol, opening);
    int open_braces = 0;
    for (skip_spaces(); open_braces > 0 || !take_closing(closing); skip_spaces()) {
      if (rest_.empty()) fail_syntax(opened, "a tag is not closed");
      open_braces += (peek() == '{') - (peek() == '}');
      read_token();
    }
    emit(TokenKind::kSymbol, closing);
  }

  void read_token() {
    if (peek() == '"' || peek() == '\'') return read_string();
    if (is_digit(peek())) return read_number();
    if (is_name_part(peek())) return emit(TokenKind::kName, take(span(0, is_name_part)));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return emit(TokenKind::kSymbol, take(2));
    }
    emit(TokenKind::kSymbol, take(code_point_at(rest_, 0).length));
  }

  size_t span(size_t from, bool (*accepts)(char)) const {
    while (accepts(peek(from))) ++from;
    return from;
  }

  void read_number() {
    size_t end = span(0, is_digit);
    const bool is_index = tokens_.back().text == ".";  // as in messages.0.role
    if (!is_index && peek(end) == '.' && is_digit(peek(end + 1))) end = span(end + 1, is_digit);
    if (peek(end) == 'e' || peek(end) == 'E') {
      const size_t exponent = end + (peek(end + 1) == '-' || peek(end + 1) == '+' ? 2 : 1);
      if (is_digit(peek(exponent))) end = span(exponent, is_digit);
    }
    emit(TokenKind::kNumber, take(end));
  }

  void read_string() {
    const int opened = line_;
    const char quote = take(1).front();
    std::string text;
    while (peek() != quote) {
      if (rest_.empty()) fail_syntax(opened, "a string is not closed");
      const char next = take(1).front();
      text += next == '\\' ? read_escape() : std::string(1, next);
    }
    take(1);
    emit(TokenKind::kString, text);
  }

  // Python's escapes. One that it does not know keeps its backslash.
  std::string read_escape() {
    constexpr std::string_view kLetters = "abfnrtv\\'\"\n";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    if (const size_t index = kLetters.find(peek()); index != kNpos) {
      take(1);
      return std::string(kMeanings.substr(index, 1));
    }
    const bool octal = peek() >= '0' && peek() <= '7';
    const size_t digits = octal ? 3 : peek() == 'x' ? 2 : peek() == 'u' ? 4 : peek() == 'U' ? 8 : 0;
    if (digits == 0) return "\\";
    if (!octal) take(1);
    const std::string_view number = rest_.substr(0, digits);
    uint32_t value = 0xFFFFFFFF;
    const size_t used =
        std::from_chars(number.begin(), number.end(), value, octal ? 8 : 16).ptr - number.begin();
    if ((!octal && used != digits) || value > 0x10FFFF || (value >= 0xD800 && value < 0xE000)) {
      fail_syntax(line_, "an escape names no character");
    }
    take(used);
    return to_utf8(static_cast<int32_t>(value));
  }

  std::string_view rest_;
  int line_ = 1;
  bool at_line_start_ = true;
  std::vector<Token> tokens_;
};

}  // namespace

void fail_syntax(int line, std::string_view problem) {
  fail("cannot read line {} of the chat template: {}; use the model's original template", line,
       problem);
}

std::vector<Token> lex(std::string_view source) { return Lexer(normalize_newlines(source)).run(); }

}  // namespace strait::jinja
