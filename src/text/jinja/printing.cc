#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <cmath>
#include <utility>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/unicode.h"

namespace strait::jinja {
namespace {

using Kind = Value::Kind;

std::string float_text(double value) {
  // fmt, like Python, prints the shortest digits and switches to an exponent at 1e16 and 1e-5.
  const std::string text = fmt::format("{}", value);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

// Empty if the character stands for itself.
std::string json_escape(int32_t point, bool ensure_ascii) {
  if (point == '\b') return "\\b";
  if (point == '\f') return "\\f";
  if (point >= 0x20 && (point < 0x7F || !ensure_ascii)) return {};
  if (point < 0x10000) return fmt::format("\\u{:04x}", point);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (point >> 10), 0xDC00 + (point & 0x3FF));
}

std::string python_escape(int32_t point) {
  const char group = utf8proc_category_string(point)[0];
  if (point == ' ' || (group != 'C' && group != 'Z')) return {};
  if (point < 0x100) return fmt::format("\\x{:02x}", point);
  return point < 0x10000 ? fmt::format("\\u{:04x}", point) : fmt::format("\\U{:08x}", point);
}

// Writes a value as JSON or, which differs only in details, as Python's repr.
class Writer {
 public:
  Writer(MarkedText& out, const JsonStyle& style, bool json)
      : out_(out), style_(style), json_(json) {}

  void write(const Value& value, size_t depth = 0) {
    check_text_size(out_.size());
    if (value.is_string()) return write_string(value.text());
    if (value.is_list()) return write_list(value, depth);
    if (value.is_dict()) return write_dict(value.dict(), depth);
    out_.append(scalar(value));
  }

 private:
  std::string scalar(const Value& value) const {
    switch (value.kind()) {
      case Kind::kNone:
        return json_ ? "null" : "None";
      case Kind::kBool:
        return value.truthy() ? (json_ ? "true" : "True") : (json_ ? "false" : "False");
      case Kind::kInt:
        return std::to_string(value.integer());
      case Kind::kFloat:
        if (!json_ || std::isfinite(value.number())) return float_text(value.number());
        return std::isnan(value.number()) ? "NaN" : value.number() > 0 ? "Infinity" : "-Infinity";
      default:
        if (!json_ && !value.is_defined()) return "Undefined";
        fail("cannot print {}", value.type_name());
    }
  }

  void write_string(const MarkedText& text) {
    const std::string_view bytes = text.str();
    const auto has = [&](char c) { return bytes.find(c) != std::string_view::npos; };
    const char quote = json_ || (has('\'') && !has('"')) ? '"' : '\'';
    std::string quoted(1, quote);
    for (size_t at = 0; at < bytes.size();) {
      if (const char c = bytes[at]; c >= ' ' && c < 0x7F && c != quote && c != '\\') {
        quoted += bytes[at++];
        continue;
      }
      const auto [point, length] = code_point_at(bytes, at);
      const std::string escaped = escape(point, quote);
      quoted += escaped.empty() ? bytes.substr(at, length) : escaped;
      at += length;
    }
    out_.append(quoted + quote, text.origin());
  }

  std::string escape(int32_t point, char quote) const {
    if (point == quote || point == '\\') return {'\\', static_cast<char>(point)};
    if (point == '\n') return "\\n";
    if (point == '\r') return "\\r";
    if (point == '\t') return "\\t";
    return json_ ? json_escape(point, style_.ensure_ascii) : python_escape(point);
  }

  void write_list(const Value& value, size_t depth) {
    const List& items = value.list();
    const bool as_tuple = !json_ && value.kind() == Kind::kTuple;
    out_.append(as_tuple ? "(" : "[");
    for (size_t at = 0; at < items.size(); ++at) {
      start_item(at, depth + 1);
      write(items[at], depth + 1);
    }
    if (!items.empty()) break_line(depth);
    out_.append(!as_tuple ? "]" : items.size() == 1 ? ",)" : ")");
  }

  void write_dict(const Dict& dict, size_t depth) {
    List items = dict.items();
    if (style_.sort_keys) sort_by(items, [](const Value& item) { return item.list()[0]; });
    out_.append("{");
    for (size_t at = 0; at < items.size(); ++at) {
      start_item(at, depth + 1);
      const Value& key = items[at].list()[0];
      write(json_ && !key.is_string() ? Value::of_string(scalar(key)) : key);
      out_.append(style_.key_separator);
      write(items[at].list()[1], depth + 1);
    }
    if (!items.empty()) break_line(depth);
    out_.append("}");
  }

  void start_item(size_t index, size_t depth) {
    if (index > 0) out_.append(style_.item_separator);
    break_line(depth);
  }

  void break_line(size_t depth) {
    if (!style_.indent) return;
    check_text_size(out_.size() + depth * style_.indent->size());
    out_.append("\n");
    for (size_t level = 0; level < depth; ++level) out_.append(*style_.indent);
  }

  MarkedText& out_;
  const JsonStyle& style_;
  bool json_;
};

}  // namespace

void print(const Value& value, MarkedText& out) {
  if (value.is_string()) {
    out.append(value.text());
  } else if (value.is_defined()) {
    Writer(out, JsonStyle(), false).write(value);
  }
  check_text_size(out.size());
}

Value to_string(const Value& value) {
  if (value.is_string()) return value;
  MarkedText text;
  print(value, text);
  return Value::of_text(std::move(text));
}

Value to_json(const Value& value, const JsonStyle& style) {
  MarkedText text;
  Writer(text, style, true).write(value);
  return Value::of_text(std::move(text));
}

}  // namespace strait::jinja
