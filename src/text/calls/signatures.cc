#include "text/calls/signatures.h"

#include <algorithm>
#include <charconv>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "text/calls/json_stream.h"
#include "text/tools.h"

namespace strait {
namespace {

using enum ArgumentType::Bit;

// Of references and combinations, one inside another.
constexpr int kMaxDepth = 64;
constexpr size_t kMaxStringWords = 32;
constexpr size_t kMaxStringWordBytes = 32;

const Json& member(const Json& object, std::string_view key) {
  static const Json kAbsent;
  const auto found = object.find(key);
  return found == object.end() ? kAbsent : *found;
}

std::span<const Json> items_of(const Json& list) {
  return list.is_array() ? list.get_ref<const Json::array_t&>() : std::span<const Json>();
}

std::string_view text_of(const Json& text) {
  return text.is_string() ? text.get_ref<const std::string&>() : std::string_view();
}

uint8_t bits_of_name(std::string_view name) {
  // The second name in each pair is Python's, which hand-written schemas often have.
  if (name == "string" || name == "str") return kString;
  if (name == "integer" || name == "int") return kInteger;
  if (name == "number" || name == "float") return kInteger | kFraction;
  if (name == "boolean" || name == "bool") return kBoolean;
  if (name == "object" || name == "dict") return kObject;
  if (name == "array" || name == "list") return kArray;
  return name == "null" ? kNull : kAny;
}

void add_words(ArgumentType& type, const ArgumentType& other) {
  for (const std::string& word : other.string_words) {
    if (type.string_words.size() < kMaxStringWords) type.string_words.push_back(word);
  }
}

void unite(ArgumentType& type, const ArgumentType& other) {
  type.bits |= other.bits;
  add_words(type, other);
}

void intersect(ArgumentType& type, const ArgumentType& other) {
  type.bits &= other.bits;
  add_words(type, other);
}

ArgumentType type_of_value(const Json& value) {
  if (value.is_number_integer()) return {kInteger};
  ArgumentType type{bits_of_name(value.type_name())};
  const std::string_view text = text_of(value);
  if (text.size() <= kMaxStringWordBytes && !json_word(text).empty()) {
    type.string_words.emplace_back(text);
  }
  return type;
}

// A step of a JSON pointer in a URI fragment, without its escapes.
std::string unescape(std::string_view step) {
  std::string key;
  for (size_t at = 0; at < step.size(); ++at) {
    const std::string_view rest = step.substr(at);
    uint8_t byte = 0;
    if (rest.starts_with("~0") || rest.starts_with("~1")) {
      key += step[++at] == '0' ? '~' : '/';
    } else if (rest.size() > 2 && rest[0] == '%' &&
               std::from_chars(&rest[1], &rest[2] + 1, byte, 16).ptr == &rest[2] + 1) {
      key += static_cast<char>(byte);
      at += 2;
    } else {
      key += rest[0];
    }
  }
  return key;
}

// Reads each part of one tool's schema once, however its references loop or fan out.
class SchemaReader {
 public:
  explicit SchemaReader(const Json& root) : root_(root) {}

  ToolSignature read() {
    add_parameters(root_, 0);
    return std::move(signature_);
  }

 private:
  void add_parameters(const Json& schema, int depth) {
    if (!schema.is_object() || depth > kMaxDepth || !visited_.insert(&schema).second) return;
    if (const Json& properties = member(schema, "properties"); properties.is_object()) {
      for (const auto& [name, property] : properties.get_ref<const Json::object_t&>()) {
        add_alternative(signature_.declared[name], property);
      }
    }
    add_alternative(signature_.others, member(schema, "additionalProperties"));
    if (const Json* target = referent(schema)) add_parameters(*target, depth + 1);
    for (const char* keyword : {"allOf", "anyOf", "oneOf"}) {
      for (const Json& part : items_of(member(schema, keyword))) add_parameters(part, depth + 1);
    }
  }

  // Several branches may declare one parameter. Those that say nothing of its type do not count.
  void add_alternative(ArgumentType& type, const Json& schema) {
    const ArgumentType stated = type_of(schema, 0);
    if (stated.bits == 0 || stated.bits == kAny) return;
    if (type.bits == kAny) type.bits = 0;
    unite(type, stated);
  }

  ArgumentType type_of(const Json& schema, int depth) {
    if (!schema.is_object() || depth > kMaxDepth) return {};
    // While it is being read a schema allows nothing, so a loop adds nothing to a union.
    const auto [known, is_new] = types_.try_emplace(&schema, ArgumentType{0});
    ArgumentType& remembered = known->second;
    if (!is_new) return remembered;

    ArgumentType type{stated_bits(schema)};
    const auto intersect_union = [&](const char* keyword, const auto& type_of_item) {
      const std::span<const Json> items = items_of(member(schema, keyword));
      ArgumentType any{0};
      for (const Json& item : items) unite(any, type_of_item(item));
      if (!items.empty()) intersect(type, any);
    };
    const auto type_of_part = [&](const Json& part) { return type_of(part, depth + 1); };
    intersect_union("anyOf", type_of_part);
    intersect_union("oneOf", type_of_part);
    intersect_union("enum", type_of_value);
    if (schema.contains("const")) intersect(type, type_of_value(member(schema, "const")));
    for (const Json& part : items_of(member(schema, "allOf"))) intersect(type, type_of_part(part));
    if (const Json* target = referent(schema)) intersect(type, type_of_part(*target));
    if (const Json& nullable = member(schema, "nullable"); nullable.is_boolean() && nullable) {
      type.bits |= kNull;
    }
    return remembered = type;
  }

  static uint8_t stated_bits(const Json& schema) {
    const Json& stated = member(schema, "type");
    if (items_of(stated).empty()) return bits_of_name(text_of(stated));
    uint8_t bits = 0;
    for (const Json& name : items_of(stated)) bits |= bits_of_name(text_of(name));
    return bits;
  }

  // Null unless the schema has a $ref to a part of the same document.
  const Json* referent(const Json& schema) {
    std::string_view path = text_of(member(schema, "$ref"));
    if (path != "#" && !path.starts_with("#/")) return nullptr;
    const Json* target = &root_;
    for (path.remove_prefix(1); target && !path.empty();) {
      const size_t end = std::min(path.find('/', 1), path.size());
      target = child(*target, unescape(path.substr(1, end - 1)));
      path.remove_prefix(end);
    }
    return target;
  }

  // Through an index, because an ordered object is searched from its start.
  const Json* child(const Json& parent, const std::string& key) {
    const auto [entry, is_new] = children_.try_emplace(&parent);
    auto& index = entry->second;
    if (is_new) {
      for (const auto& item : parent.items()) index[item.key()] = &item.value();
    }
    const auto found = index.find(key);
    return found == index.end() ? nullptr : found->second;
  }

  const Json& root_;
  ToolSignature signature_;
  std::unordered_set<const Json*> visited_;
  std::unordered_map<const Json*, ArgumentType> types_;
  std::unordered_map<const Json*, std::unordered_map<std::string, const Json*>> children_;
};

}  // namespace

ToolSignatures read_signatures(const Json& tools) {
  ToolSignatures signatures;
  for (const Json& tool : items_of(tools)) {
    const Json& function = member(tool, "function");
    const std::string_view name = text_of(member(function, "name"));
    if (!name.empty())
      signatures.emplace(name, SchemaReader(member(function, "parameters")).read());
  }
  return signatures;
}

}  // namespace strait
