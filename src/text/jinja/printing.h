#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace strait::jinja {

// Appends Python's str(value), or nothing for an undefined value.
void print(const Value& value, MarkedText& out);
Value to_string(const Value& value);

// The options of Python's json.dumps.
struct JsonStyle {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

Value to_json(const Value& value, const JsonStyle& style);

}  // namespace strait::jinja
