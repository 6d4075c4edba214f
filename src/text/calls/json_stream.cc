#include "text/calls/json_stream.h"

#include <fmt/format.h>

#include <charconv>
#include <utility>

namespace strait {
namespace {

// Well inside what a conversation may hold, since clients send the call back.
constexpr size_t kMaxValueDepth = 64;
constexpr std::string_view kEscapedReplacement = "\\ufffd";

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_one_of(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }

bool is_json_number(std::string_view word) {
  // from_chars also takes "inf", "007", ".5" and "5.", which JSON does not.
  const std::string_view digits = word.substr(word.starts_with('-') ? 1 : 0);
  if (digits.empty() || !is_digit(digits[0])) return false;
  if (digits.size() > 1 && digits[0] == '0' && is_digit(digits[1])) return false;
  const size_t point = digits.find('.');
  if (point != std::string_view::npos &&
      (point + 1 == digits.size() || !is_digit(digits[point + 1]))) {
    return false;
  }
  double value = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), value);
  return end == word.end() && error == std::errc();
}

}  // namespace

void append_json_escaped(std::string_view text, std::string& out) {
  constexpr std::string_view kNamed = "\"\\\b\f\n\r\t";
  constexpr std::string_view kNames = "\"\\bfnrt";
  for (const char c : text) {
    if (static_cast<unsigned char>(c) >= ' ' && c != '"' && c != '\\') {
      out += c;
    } else if (is_one_of(c, kNamed)) {
      out += {'\\', kNames[kNamed.find(c)]};
    } else {
      out += fmt::format("\\u{:04x}", static_cast<int>(c));
    }
  }
}

bool is_word_character(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || is_one_of(c, "+-.");
}

std::string_view json_word(std::string_view word) {
  if (word == "true" || word == "True") return "true";
  if (word == "false" || word == "False") return "false";
  if (word == "null" || word == "None") return "null";
  return is_json_number(word) ? word : std::string_view();
}

bool JsonStream::push(char c, std::string& out) {
  if (quote_ != 0) {
    push_in_string(c, out);
    return true;
  }
  if (!word_.empty()) {
    if (is_word_character(c)) {
      word_ += c;
      return true;
    }
    const std::string_view word = json_word(word_);
    if (word.empty()) return false;
    repaired_ |= word != word_;
    out += word;
    word_.clear();
    expected_ = Expected::kSeparator;
  }
  if (is_json_space(c)) return true;
  switch (expected_) {
    case Expected::kValue:
      return begin_value(c, out);
    case Expected::kFirstItem:
    case Expected::kLaterItem:
      return end_container(c, out) || begin_item(c, out);
    case Expected::kColon:
      if (c != ':') return false;
      out += ": ";
      expected_ = Expected::kValue;
      return true;
    case Expected::kSeparator:
      if (done()) return false;
      if (c != ',') return end_container(c, out);
      expected_ = Expected::kLaterItem;
      return true;
  }
  return false;
}

void JsonStream::close(std::string& out) {
  if (quote_ != 0) out += '"';
  if (expected_ == Expected::kColon) out += ": null";
  if (expected_ == Expected::kValue) out += "null";
  out.append(closers_.rbegin(), closers_.rend());
}

bool JsonStream::begin_item(char c, std::string& out) {
  const bool is_key = closers_.back() == '}';
  if (is_key && !is_one_of(c, "\"'")) return false;
  if (expected_ == Expected::kLaterItem) out += ", ";
  if (!is_key) return begin_value(c, out);
  begin_string(c, Expected::kColon, out);
  return true;
}

bool JsonStream::begin_value(char c, std::string& out) {
  expected_ = Expected::kValue;
  if (is_one_of(c, "\"'")) {
    begin_string(c, Expected::kSeparator, out);
  } else if (is_one_of(c, "{[") && closers_.size() < kMaxValueDepth) {
    out += c;
    closers_ += c == '{' ? '}' : ']';
    expected_ = Expected::kFirstItem;
  } else if (is_word_character(c)) {
    word_ = c;
  } else {
    return false;
  }
  return true;
}

bool JsonStream::end_container(char c, std::string& out) {
  if (c != closers_.back()) return false;
  repaired_ |= expected_ == Expected::kLaterItem;
  out += c;
  closers_.pop_back();
  expected_ = Expected::kSeparator;
  return true;
}

void JsonStream::begin_string(char quote, Expected next, std::string& out) {
  repaired_ |= quote != '"';
  out += '"';
  quote_ = quote;
  expected_ = next;
}

void JsonStream::push_in_string(char c, std::string& out) {
  if (!escape_.empty()) return push_in_escape(c, out);
  if (c == '\\') {
    escape_ = c;
    return;
  }
  drop_lone_surrogate(out);
  if (c == quote_) {
    out += '"';
    quote_ = 0;
  } else {
    repaired_ |= static_cast<unsigned char>(c) < ' ';
    append_json_escaped({&c, 1}, out);
  }
}

void JsonStream::push_in_escape(char c, std::string& out) {
  const bool is_first = escape_.size() == 1;
  if (is_first ? c == 'u' : is_one_of(c, "0123456789abcdefABCDEF")) {
    escape_ += c;
    if (escape_.size() == 6) end_unicode_escape(out);
    return;
  }
  drop_lone_surrogate(out);
  const std::string escape = std::exchange(escape_, {});
  if (is_first && is_one_of(c, "\"\\/bfnrt")) {
    out += {'\\', c};
    return;
  }
  repaired_ = true;
  if (is_first && c == '\'') {
    out += c;
    return;
  }
  // As in Python, a backslash that escapes nothing stands for itself.
  append_json_escaped(escape, out);
  push_in_string(c, out);
}

void JsonStream::end_unicode_escape(std::string& out) {
  const std::string escape = std::exchange(escape_, {});
  unsigned unit = 0;
  std::from_chars(escape.data() + 2, escape.data() + escape.size(), unit, 16);
  const bool is_low = (unit & 0xFC00) == 0xDC00;
  if (is_low && !high_surrogate_.empty()) {
    out += std::exchange(high_surrogate_, {}) + escape;
    return;
  }
  drop_lone_surrogate(out);
  if ((unit & 0xFC00) == 0xD800) {
    high_surrogate_ = escape;
  } else {
    repaired_ |= is_low;
    out += is_low ? kEscapedReplacement : escape;
  }
}

// Many JSON readers refuse half of a pair.
void JsonStream::drop_lone_surrogate(std::string& out) {
  if (high_surrogate_.empty()) return;
  high_surrogate_.clear();
  repaired_ = true;
  out += kEscapedReplacement;
}

}  // namespace strait
