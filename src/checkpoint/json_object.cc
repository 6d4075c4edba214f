#include "checkpoint/json_object.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/input_file.h"

namespace strait {
namespace {

using nlohmann::json;

// The largest real files are indexes of about 40 MB.
constexpr int64_t kMaxFileBytes = 100 << 20;
constexpr int kMaxJsonDepth = 128;

// Copying a document recurses, and each open bracket would take some 70 bytes.
void check_depth(std::string_view text, const std::string& file) {
  int depth = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\\') ++at;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (depth > kMaxJsonDepth) {
      fail("{} nests more than {} levels deep; download it again", file, kMaxJsonDepth);
    }
  }
}

json parse(const std::string& text, const std::string& file,
           const json::parser_callback_t& callback) {
  try {
    json root = json::parse(text, callback);
    if (!root.is_object()) fail("{} holds no JSON object; download it again", file);
    return root;
  } catch (const json::parse_error& error) {
    if (error.byte > text.size()) fail("{} is cut off; download it again", file);
    constexpr size_t kShownBytes = 40;
    const auto read = std::string_view(text).substr(0, error.byte);
    fail("{} stops being UTF-8 JSON on line {}, at the end of {}; correct it or download it again",
         file, std::count(read.begin(), read.end() - 1, '\n') + 1,
         quote(read.substr(read.size() - std::min(read.size(), kShownBytes))));
  } catch (const json::out_of_range&) {
    fail("{} holds a number too large for JSON; correct it or download it again", file);
  }
}

// Python writes a whole number as 4096.0 once it has been through a division.
std::optional<int64_t> whole_number(const json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (std::abs(number) >= 0x1p53 || number != std::floor(number)) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::span<const json> elements(const json& value) {
  if (value.is_array()) return value.get_ref<const json::array_t&>();
  return {&value, 1};
}

}  // namespace

JsonObject JsonObject::read(const std::filesystem::path& path) {
  const InputFile file(path);
  if (file.size() > kMaxFileBytes) {
    fail("{} is over {} MiB, too large for a model's JSON file; check the path", file.name(),
         kMaxFileBytes >> 20);
  }
  const std::string text = file.read_text(0, file.size());
  check_depth(text, file.name());
  const auto root = std::make_shared<const json>(parse(text, file.name(), nullptr));
  return {std::make_shared<const Document>(file.name(), root), *root};
}

JsonObject JsonObject::edited(std::string file, const std::function<void(json&)>& edit) const {
  const auto root = std::make_shared<json>(*object_);
  edit(*root);
  return {std::make_shared<const Document>(std::move(file), root), *root};
}

void JsonObject::visit(const std::string& text, const std::string& file, const Visitor& visitor) {
  using Event = json::parse_event_t;
  const auto document = std::make_shared<const Document>(file, nullptr);
  std::string key;
  parse(text, file, [&](int depth, Event event, json& value) {
    if ((event == Event::object_start && depth > 1) ||
        (event == Event::array_start && depth != 2)) {
      fail("{} has a malformed header; download it again", file);
    }
    if (depth != 1) return true;
    if (event == Event::key) key = value.get<std::string>();
    if (event == Event::object_end) visitor(key, JsonObject(document, value));
    return event != Event::object_end;
  });
}

const json* JsonObject::find(std::string_view key) const {
  const auto found = object_->find(key);
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool JsonObject::contains(std::string_view key) const { return object_->contains(key); }

bool JsonObject::is_flag(std::string_view key) const {
  const json* value = find(key);
  return value && value->is_boolean();
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : object_->get_ref<const json::object_t&>()) keys.push_back(key);
  return keys;
}

std::optional<JsonObject> JsonObject::object(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_object()) reject(key, "an object");
  return JsonObject(document_, *value);
}

std::optional<bool> JsonObject::flag(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_boolean()) reject(key, "true or false");
  return value->get<bool>();
}

std::optional<double> JsonObject::number(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_number()) reject(key, "a number");
  return value->get<double>();
}

std::optional<int> JsonObject::integer(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  const auto number = whole_number(*value);
  if (!number || !std::in_range<int>(*number)) reject(key, "a whole number below 2^31");
  return static_cast<int>(*number);
}

std::optional<std::string> JsonObject::text(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  if (!value->is_string()) reject(key, "a string");
  return value->get<std::string>();
}

std::optional<std::vector<int64_t>> JsonObject::integers(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const json& element : elements(*value)) {
    const auto number = whole_number(element);
    if (!number) reject(key, "whole numbers below 2^53");
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<std::vector<std::string>> JsonObject::texts(std::string_view key) const {
  const json* value = find(key);
  if (!value) return std::nullopt;
  std::vector<std::string> texts;
  for (const json& element : elements(*value)) {
    if (!element.is_string()) reject(key, "a list of strings");
    texts.push_back(element.get<std::string>());
  }
  return texts;
}

void JsonObject::reject(std::string_view key, std::string_view expected) const {
  std::string found;
  if (const json* value = find(key); value && value->is_number()) {
    found = fmt::format(", not {}", value->get<double>());
  } else if (value && value->is_string()) {
    found = ", not " + quote(value->get_ref<const std::string&>());
  }
  fail("{} in {} must be {}{}; correct the file or download it again", quote(key), file(), expected,
       found);
}

}  // namespace strait
