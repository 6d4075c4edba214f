#include "text/jinja/from_json.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/unicode.h"

namespace strait::jinja {
namespace {

using nlohmann::ordered_json;

// Leaves a template room to wrap what it is given.
constexpr size_t kMaxJsonDepth = 100;

void check_depth(size_t depth) {
  if (depth > kMaxJsonDepth)
    fail("the conversation nests deeper than {} levels; flatten it", kMaxJsonDepth);
}

Value from_unsigned(uint64_t number) {
  return number > INT64_MAX ? Value::of_float(static_cast<double>(number))
                            : Value::of_int(static_cast<int64_t>(number));
}

Value convert(const ordered_json& input, Origin origin, size_t depth) {
  check_depth(depth);
  if (input.is_string()) return from_text(input.get_ref<const std::string&>(), origin);
  if (input.is_boolean()) return Value::of_bool(input.get<bool>());
  if (input.is_number_unsigned()) return from_unsigned(input.get<uint64_t>());
  if (input.is_number_integer()) return Value::of_int(input.get<int64_t>());
  if (input.is_number()) return Value::of_float(input.get<double>());
  if (input.is_array()) {
    List items;
    items.reserve(input.size());
    for (const ordered_json& item : input) items.push_back(convert(item, origin, depth + 1));
    return Value::of_list(std::move(items));
  }
  if (!input.is_object()) return Value::none();
  Dict entries;
  for (const auto& [key, item] : input.get_ref<const ordered_json::object_t&>()) {
    entries.set(from_text(key, origin), convert(item, origin, depth + 1));
  }
  return Value::of_dict(std::move(entries));
}

// Receives the parser's events.
class ValueBuilder {
 public:
  explicit ValueBuilder(Origin origin) : origin_(origin) {}

  Value result() const { return open_.front().front(); }

  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::of_bool(value)); }
  bool number_integer(int64_t value) { return add(Value::of_int(value)); }
  bool number_unsigned(uint64_t value) { return add(from_unsigned(value)); }
  bool number_float(double value, const std::string&) { return add(Value::of_float(value)); }
  bool string(const std::string& text) { return add(Value::of_string(text, origin_)); }
  bool key(const std::string& text) { return string(text); }
  bool binary(const ordered_json::binary_t&) { return false; }
  bool parse_error(size_t, const std::string&, const ordered_json::exception&) { return false; }

  bool start_object(size_t) { return start_array(0); }
  bool start_array(size_t) {
    check_depth(open_.size());
    open_.emplace_back();
    return true;
  }
  bool end_array() { return add(Value::of_list(close())); }
  bool end_object() {
    List parts = close();
    Dict entries;
    for (size_t at = 0; at < parts.size(); at += 2) {
      entries.set(std::move(parts[at]), std::move(parts[at + 1]));
    }
    return add(Value::of_dict(std::move(entries)));
  }

 private:
  bool add(Value value) {
    open_.back().push_back(std::move(value));
    check_item_count(open_.back().size());
    return true;
  }

  List close() {
    List items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  Origin origin_;
  std::vector<List> open_{1};  // an object's keys and values alternate
};

}  // namespace

Value from_text(std::string_view text, Origin origin) {
  require_utf8(text, "the conversation's text");
  if (text.size() > kMaxTextBytes) {
    fail("a text in the conversation is larger than {} MiB; shorten it", kMaxTextBytes >> 20);
  }
  return Value::of_string(text, origin);
}

Value from_json(const ordered_json& input, Origin origin) { return convert(input, origin, 0); }

std::optional<Value> parse_json(std::string_view text, Origin origin) {
  ValueBuilder builder(origin);
  if (!ordered_json::sax_parse(text, &builder)) return std::nullopt;
  return builder.result();
}

}  // namespace strait::jinja
