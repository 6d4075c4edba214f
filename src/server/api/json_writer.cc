#include "server/api/json_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "text/unicode.h"

namespace strait::server {
namespace {

bool is_plain(char byte) {
  const auto code = static_cast<unsigned char>(byte);
  return code >= ' ' && code < 0x80 && byte != '"' && byte != '\\';
}

// Some clients split a stream into lines at these too.
bool breaks_lines(int32_t code) { return code == 0x85 || code == 0x2028 || code == 0x2029; }

void append_escaped(std::string& out, std::string_view text) {
  while (true) {
    const size_t plain = std::ranges::find_if_not(text, is_plain) - text.begin();
    out += text.substr(0, plain);
    if (plain == text.size()) return;
    const auto [code, length] = code_point_at(text, plain);
    if (code < 0) {
      out += "\uFFFD";
    } else if (code == '\n') {
      out += "\\n";
    } else if (code == '"' || code == '\\') {
      out.append(1, '\\') += text[plain];
    } else if (code < ' ' || breaks_lines(code)) {
      fmt::format_to(std::back_inserter(out), "\\u{:04x}", code);
    } else {
      out += text.substr(plain, length);
    }
    text.remove_prefix(plain + length);
  }
}

}  // namespace

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  out_ += ':';
  first_ = true;
  return *this;
}

void JsonWriter::value(std::string_view text) {
  separate();
  out_ += '"';
  append_escaped(out_, text);
  out_ += '"';
}

void JsonWriter::value(float number) {
  separate();
  fmt::format_to(std::back_inserter(out_), "{}", number);
}

void JsonWriter::value(std::span<const int32_t> numbers) {
  array([&] {
    for (const int32_t number : numbers) integer(number);
  });
}

void JsonWriter::raw(std::string_view json) {
  separate();
  out_ += json;
}

void JsonWriter::integer(int64_t number) {
  const fmt::format_int digits(number);
  raw({digits.data(), digits.size()});
}

}  // namespace strait::server
