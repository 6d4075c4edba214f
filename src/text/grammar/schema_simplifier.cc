// Rewrites a JSON schema into the plain form that schema_rules.h describes.

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/grammar/schema_rules.h"

namespace strait::grammar {
namespace {

using Keywords = std::span<const char* const>;

constexpr std::array kUnsupported = {"not",          "if",
                                     "dependencies", "dependentRequired",
                                     "contains",     "dependentSchemas",
                                     "uniqueItems",  "$dynamicRef",
                                     "$recursiveRef"};
constexpr std::array kGeneral = {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "type"};
constexpr std::array kOfObjects = {"properties",    "required",          "additionalProperties",
                                   "propertyNames", "patternProperties", "unevaluatedProperties",
                                   "minProperties", "maxProperties"};
constexpr std::array kOfArrays = {"items",    "prefixItems", "additionalItems",
                                  "minItems", "maxItems",    "unevaluatedItems"};
constexpr std::array kOfStrings = {"pattern", "format", "minLength", "maxLength"};
constexpr std::array kOfNumbers = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
                                   "multipleOf"};
constexpr std::array kFormats = {"date",          "time",
                                 "date-time",     "duration",
                                 "email",         "hostname",
                                 "ipv4",          "ipv6",
                                 "uuid",          "uri",
                                 "uri-reference", "uri-template",
                                 "json-pointer",  "relative-json-pointer"};

// A string with a length cannot hold an escape, which in a tool's long text is worse than going
// over the limit.
constexpr int64_t kMaxSoftMinLength = 16;
constexpr int64_t kMaxSoftMaxLength = 256;
constexpr int64_t kMaxCount = 1'000'000;
constexpr double kMaxBound = 1e19;  // past any 64-bit integer
// What a schema counts for in the size budget: about the rules that it becomes.
constexpr int kElementsOfSchema = 4;

bool is_one_of(std::string_view word, Keywords words) {
  return std::ranges::find(words, word) != words.end();
}

bool has_any(const Json& schema, Keywords keywords) {
  return std::ranges::any_of(keywords, [&](const char* key) { return schema.contains(key); });
}

// Any other keyword is an annotation.
bool restricts(std::string_view key) {
  return std::ranges::any_of(std::array<Keywords, 6>{kUnsupported, kGeneral, kOfObjects, kOfArrays,
                                                     kOfStrings, kOfNumbers},
                             [&](Keywords keywords) { return is_one_of(key, keywords); });
}

Json restrictions(const Json& schema, std::string_view except = {}) {
  Json kept = Json::object();
  for (const auto& [key, value] : schema.items()) {
    if (key != except && restricts(key)) kept[key] = value;
  }
  return kept;
}

Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

bool list_has(const Json& list, const Json& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

bool has_type(const Json& value, const Json& types) {
  const bool whole = value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
  return list_has(types, value.type_name()) || (whole && list_has(types, "integer"));
}

std::string child(const std::string& pointer, const std::string& key) {
  return pointer + (Json::json_pointer() / key).to_string();
}

// A reference is a URI's fragment.
std::string percent_decoded(const std::string& text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool escape = text[i] == '%' && i + 2 < text.size() &&
                        std::isxdigit(static_cast<unsigned char>(text[i + 1])) != 0 &&
                        std::isxdigit(static_cast<unsigned char>(text[i + 2])) != 0;
    decoded += escape ? static_cast<char>(std::stoi(text.substr(i + 1, 2), nullptr, 16)) : text[i];
    if (escape) i += 2;
  }
  return decoded;
}

[[noreturn]] void fail_at(const std::string& pointer, std::string_view cause) {
  fail("at #{}: {}", pointer, cause);
}

}  // namespace

class SchemaSimplifier {
 public:
  SchemaSimplifier(SchemaRules& rules, const Json& root, SchemaRules::Unsupported unsupported)
      : rules_(rules), root_(root), skips_(unsupported == SchemaRules::Unsupported::kSkip) {}

  Json simplify(const Json& schema, const std::string& at) {
    if (++depth_ > kMaxNesting) {
      fail_at(at, fmt::format("schemas nest more than {} deep; flatten them", kMaxNesting));
    }
    rules_.budget_.spend(kElementsOfSchema);
    if (schema == false) fail_at(at, "no value matches the schema false; remove it");
    if (schema != true && !schema.is_object()) fail_at(at, "a schema must be an object");
    Json plain = schema == true ? Json::object() : of_keywords(schema, at);
    --depth_;
    return plain;
  }

 private:
  // Runs `work`, whose failure means that the keyword at `at` cannot be enforced.
  template <class Work>
  void enforce(const std::string& at, const Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      if (!skips_) fail_at(at, error.what());
    }
  }

  void unsupported(const std::string& at, const std::string& key,
                   std::string_view when = {}) const {
    if (skips_) return;
    fail_at(child(at, key), fmt::format("{} is not supported{}; remove it", key, when));
  }

  // The keyword's value, or an empty one of its kind.
  static Json get(const Json& schema, const std::string& key, Json::value_t kind,
                  const std::string& at) {
    Json empty(kind);
    if (!schema.contains(key) || schema[key].is_null()) return empty;
    if (schema[key].type() != kind) {
      fail_at(child(at, key), fmt::format("it must be a JSON {}", empty.type_name()));
    }
    return schema[key];
  }

  // A limit on a length or a count, or `absent`. No reply reaches a maximum past kMaxCount.
  static int64_t count(const Json& schema, const std::string& key, int64_t absent,
                       const std::string& at) {
    if (!schema.contains(key)) return absent;
    const Json& value = schema[key];
    if (!has_type(value, {"integer"}) || value < 0) {
      fail_at(child(at, key), "it must be a whole number, 0 or more");
    }
    if (value <= kMaxCount) return value.get<int64_t>();
    if (absent >= 0) fail_at(child(at, key), fmt::format("it must be at most {}", kMaxCount));
    return absent;
  }

  // Copies the limits on the number of `what`, of which `most` can be had (-1 if any number).
  void copy_counts(const Json& schema, const std::string& what, int64_t least, int64_t most,
                   Json& plain, const std::string& at) {
    const int64_t min = count(schema, "min" + what, 0, at);
    const int64_t max = count(schema, "max" + what, -1, at);
    if ((max >= 0 && std::max(min, least) > max) || (most >= 0 && min > most)) {
      fail_at(at, fmt::format("no value has min{0} and max{0} with the other keywords", what));
    }
    if (min > 0) plain["min" + what] = min;
    if (max >= 0) plain["max" + what] = max;
    rules_.budget_.spend(std::min<int64_t>(std::max(min, max), 128));
  }

  Json of_keywords(const Json& schema, const std::string& at) {
    for (const char* key : kUnsupported) {
      if (schema.contains(key) &&
          (schema[key] != false || key != std::string_view("uniqueItems"))) {
        unsupported(at, key);
      }
    }
    if (schema.contains("$ref")) return of_reference(schema, at);
    if (schema.contains("allOf")) {
      Json merged = restrictions(schema, "allOf");
      const Json parts = get(schema, "allOf", Json::value_t::array, at);
      if (merged.empty() && parts.size() == 1) return simplify(parts[0], at + "/allOf/0");
      for (const Json& part : parts) merge(merged, part, at, 0);
      return simplify(merged, at);
    }
    for (const char* key : {"anyOf", "oneOf"}) {
      if (schema.contains(key)) return of_options(schema, key, at);
    }
    if (schema.contains("const") || schema.contains("enum")) return of_values(schema, at);
    if (schema.contains("type") && schema["type"].is_array()) {
      Json options = Json::array();
      for (const Json& type : schema["type"]) {
        rules_.budget_.spend(kElementsOfSchema);
        options.push_back(of_type(schema, type, at));
      }
      if (options.empty()) fail_at(at + "/type", "it leaves no type that a value can have");
      return {{"anyOf", options}};
    }
    if (schema.contains("type")) return of_type(schema, schema["type"], at);
    if (has_any(schema, kOfObjects)) return of_object(schema, at);
    if (has_any(schema, kOfArrays)) return of_array(schema, at);
    if (has_any(schema, kOfStrings)) return of_string(schema, at);
    if (has_any(schema, kOfNumbers)) return of_number(schema, "number", at);
    return Json::object();
  }

  // The pointer that the schema's $ref names, unless it is skipped.
  std::optional<std::string> target(const Json& schema, const std::string& at) const {
    const std::string reference = get(schema, "$ref", Json::value_t::string, at);
    std::optional<std::string> pointer;
    enforce(at + "/$ref", [&] {
      try {
        const std::string decoded = percent_decoded(reference);
        if (decoded.starts_with('#') && root_.contains(Json::json_pointer(decoded.substr(1)))) {
          pointer = decoded.substr(1);
        }
      } catch (const Json::exception&) {
        pointer.reset();
      }
      if (!pointer) fail("it names no part of this schema; write it as #/$defs/NAME");
    });
    return pointer;
  }

  Json of_reference(const Json& schema, const std::string& at) {
    if (!restrictions(schema, "$ref").empty()) {
      Json merged = Json::object();
      merge(merged, schema, at, 0);
      return simplify(merged, at);
    }
    const std::optional<std::string> pointer = target(schema, at);
    if (!pointer) return Json::object();
    if (!names_.contains(*pointer)) {
      const std::string name = names_[*pointer] = rules_.reserve_definition();
      rules_.definitions_[name] = simplify(root_.at(Json::json_pointer(*pointer)), *pointer);
      const Json reference = {{"$ref", std::string(SchemaRules::kDefinitions) + name}};
      if (rules_.alternatives(reference).empty()) {
        fail_at(at + "/$ref", "it leads only back to itself; give the schema a type");
      }
    }
    return {{"$ref", std::string(SchemaRules::kDefinitions) + names_[*pointer]}};
  }

  // Adds the demands of `part` to `merged`.
  void merge(Json& merged, const Json& part, const std::string& at, int depth) {
    if (part == true) return;
    if (!part.is_object()) fail_at(at, "only objects can be combined with other schemas");
    if (depth > kMaxNesting) fail_at(at, "the schema is combined with itself; remove the cycle");
    const Json own = restrictions(part, "$ref");
    rules_.budget_.spend(kElementsOfSchema + static_cast<int64_t>(own.dump().size()) / 256);
    if (part.contains("$ref")) {
      if (const std::optional<std::string> pointer = target(part, at)) {
        merge(merged, root_.at(Json::json_pointer(*pointer)), at, depth + 1);
      }
    }
    if (forbids_properties_of(merged, own) || forbids_properties_of(own, merged)) {
      unsupported(at, "additionalProperties", " in a schema that is combined with more properties");
    }
    if (merged.contains("prefixItems") != own.contains("prefixItems") &&
        (own.contains("prefixItems") ? merged : own).contains("items")) {
      unsupported(at, "prefixItems", " in a schema that is combined with one that has items");
    }
    for (const auto& [key, value] : own.items()) {
      if (merged.contains(key)) {
        merge_keyword(key, merged[key], value, at);
      } else {
        merged[key] = value;
      }
    }
  }

  static bool forbids_properties_of(const Json& schema, const Json& other) {
    if (schema.value("additionalProperties", Json(true)) == true) return false;
    const Json known = schema.value("properties", Json::object());
    const Json added = other.value("properties", Json::object());
    for (const auto& property : added.items()) {
      if (!known.contains(property.key())) return true;
    }
    return false;
  }

  void merge_keyword(const std::string& key, Json& merged, const Json& value,
                     const std::string& at) const {
    if (merged == value) return;
    if (key == "properties" && merged.is_object() && value.is_object()) {
      for (const auto& [name, schema] : value.items()) {
        merged[name] =
            merged.contains(name) ? Json{{"allOf", Json::array({merged[name], schema})}} : schema;
      }
    } else if ((key == "required" || key == "allOf") && merged.is_array() && value.is_array()) {
      merged.insert(merged.end(), value.begin(), value.end());
    } else if (key == "type" || key == "enum") {
      Json common = Json::array();
      const Json first = as_list(merged);
      for (const Json& item : as_list(value)) {
        if (list_has(first, item)) {
          common.push_back(item);
        } else if (key == "type" && ((item == "integer" && list_has(first, "number")) ||
                                     (item == "number" && list_has(first, "integer")))) {
          common.push_back("integer");
        }
      }
      merged = common;
    } else if (key.starts_with("min") || key == "exclusiveMinimum") {
      merged = std::max(merged, value);
    } else if (key.starts_with("max") || key == "exclusiveMaximum") {
      merged = std::min(merged, value);
    } else {
      unsupported(at, key, " with different values in schemas that are combined");
    }
  }

  Json of_options(const Json& schema, const std::string& key, const std::string& at) {
    const Json common = restrictions(schema, key);
    const Json options = get(schema, key, Json::value_t::array, at);
    Json plain = Json::array();
    for (size_t i = 0; i < options.size(); ++i) {
      if (options[i] == false) continue;
      const std::string place = fmt::format("{}/{}/{}", at, key, i);
      Json option = options[i];
      if (!common.empty()) {
        option = Json::object();
        merge(option, common, place, 0);
        merge(option, options[i], place, 0);
      }
      plain.push_back(simplify(option, place));
    }
    if (plain.empty()) fail_at(child(at, key), "it lists no schema");
    return {{"anyOf", plain}};
  }

  Json of_values(const Json& schema, const std::string& at) {
    const Json listed = schema.contains("enum") ? get(schema, "enum", Json::value_t::array, at)
                                                : Json::array({schema["const"]});
    Json values = Json::array();
    for (const Json& value : listed) {
      rules_.budget_.spend(1 + static_cast<int64_t>(value.dump().size()) / 32);
      if (schema.contains("const") && value != schema["const"]) continue;
      if (!schema.contains("type") || has_type(value, as_list(schema["type"]))) {
        values.push_back(value);
      }
    }
    if (values.empty()) fail_at(at, "it lists no value that its other keywords allow");
    return {{"enum", values}};
  }

  Json of_type(const Json& schema, const Json& type, const std::string& at) {
    if (type == "object") return of_object(schema, at);
    if (type == "array") return of_array(schema, at);
    if (type == "string") return of_string(schema, at);
    if (type == "integer" || type == "number") return of_number(schema, type, at);
    if (type == "boolean" || type == "null") return {{"type", type}};
    if (!skips_) fail_at(at + "/type", "it is not one of JSON Schema's types");
    return Json::object();
  }

  // The schema of the properties or items that are not listed: the first of `keys`, or `absent`.
  Json of_others(const Json& schema, std::initializer_list<const char*> keys, bool absent,
                 const std::string& at) {
    for (const char* key : keys) {
      if (!schema.contains(key) || schema[key].is_array()) continue;
      return schema[key] == false ? Json(false) : simplify(schema[key], child(at, key));
    }
    return absent ? Json::object() : Json(false);
  }

  Json of_object(const Json& schema, const std::string& at) {
    const Json listed = get(schema, "properties", Json::value_t::object, at);
    Json properties = Json::object();
    for (const auto& [name, property] : listed.items()) {
      if (property == false) continue;
      rules_.budget_.spend(static_cast<int64_t>(name.size()) / 32);
      properties[name] = simplify(property, child(at + "/properties", name));
    }
    // Properties that were not asked for are valid, but of no use to a caller that listed some.
    const Json others =
        of_others(schema, {"additionalProperties", "unevaluatedProperties"}, true, at);
    const bool open = listed.empty() || schema.contains("additionalProperties");
    std::set<std::string> required;
    for (const Json& name : get(schema, "required", Json::value_t::array, at)) {
      if (!name.is_string()) fail_at(at + "/required", "it must list strings");
      required.insert(name.get<std::string>());
      if (properties.contains(name)) continue;
      if (!skips_ && (others == false || listed.contains(name))) {
        fail_at(at + "/required", fmt::format("{} is not an allowed property", name.dump()));
      }
      rules_.budget_.spend(kElementsOfSchema + static_cast<int64_t>(name.dump().size()) / 32);
      properties[name.get<std::string>()] =
          others == false ? Json::object() : Json{{"$ref", rules_.define(others)}};
    }
    Json plain = {{"type", "object"},
                  {"properties", properties},
                  {"required", required},
                  {"additionalProperties", open ? others : Json(false)}};
    limit_names(schema, plain, at);

    const auto size = static_cast<int64_t>(properties.size());
    const bool closed = plain["additionalProperties"] == false;
    copy_counts(schema, "Properties", static_cast<int64_t>(required.size()), closed ? size : -1,
                plain, at);
    // These give a rule for each property and count, and the unlisted names a trie.
    if (plain.contains("minProperties") || plain.contains("maxProperties")) {
      rules_.budget_.spend(size * size / 2);
    }
    if (!closed) {
      for (const auto& property : properties.items()) {
        rules_.budget_.spend(static_cast<int64_t>(property.key().size() * property.key().size()) /
                             64);
      }
    }
    return plain;
  }

  // xgrammar applies a limit on the names to the unlisted properties only.
  void limit_names(const Json& schema, Json& plain, const std::string& at) {
    const Json patterns = get(schema, "patternProperties", Json::value_t::object, at);
    const bool lists_properties = !plain["properties"].empty();
    if (patterns.size() > 1 || (!patterns.empty() && lists_properties)) {
      unsupported(at, "patternProperties", " with several patterns, or beside listed properties");
    } else if (!patterns.empty()) {
      const std::string place = child(at + "/patternProperties", patterns.begin().key());
      plain["propertyNames"] = of_string({{"pattern", patterns.begin().key()}}, place);
      plain["additionalProperties"] = simplify(patterns.front(), place);
    }
    if (!schema.contains("propertyNames")) return;
    Json names = {{"type", "string"}};
    merge(names, schema["propertyNames"], at + "/propertyNames", 0);
    if (names.size() == 1) return;
    if (lists_properties || !patterns.empty() || plain["additionalProperties"] == false) {
      unsupported(at, "propertyNames", " beside other limits on the names");
    } else {
      plain["propertyNames"] = simplify(names, at + "/propertyNames");
    }
  }

  Json of_array(const Json& schema, const std::string& at) {
    // Before the 2020 draft, a list under "items" was the prefix.
    const bool old_form = schema.contains("items") && schema["items"].is_array();
    const std::string key = old_form ? "items" : "prefixItems";
    Json prefix = Json::array();
    for (const Json& item : get(schema, key, Json::value_t::array, at)) {
      prefix.push_back(simplify(item, fmt::format("{}/{}/{}", at, key, prefix.size())));
    }
    const Json others =
        of_others(schema, {old_form ? "additionalItems" : "items", "unevaluatedItems"},
                  prefix.empty() || schema.contains("minItems"), at);
    Json plain = {{"type", "array"}, {"prefixItems", prefix}, {"items", others}};
    const auto size = static_cast<int64_t>(prefix.size());
    copy_counts(schema, "Items", size, others == false ? size : -1, plain, at);
    return plain;
  }

  Json of_string(const Json& schema, const std::string& at) {
    SchemaRules::StringLimits limits{.min_length = count(schema, "minLength", 0, at),
                                     .max_length = count(schema, "maxLength", -1, at)};
    if (limits.max_length >= 0 && limits.min_length > limits.max_length) {
      fail_at(at, "minLength is over maxLength");
    }
    if (skips_ && limits.min_length > kMaxSoftMinLength) limits.min_length = 0;
    if (skips_ && limits.max_length > kMaxSoftMaxLength) limits.max_length = -1;
    const bool has_length = limits.min_length > 0 || limits.max_length >= 0;

    const std::string format = get(schema, "format", Json::value_t::string, at);
    const std::string pattern = get(schema, "pattern", Json::value_t::string, at);
    if (!pattern.empty()) {
      enforce(at + "/pattern", [&] {
        limits.expression =
            regex_expression(pattern, skips_ ? RegexUse::kHint : RegexUse::kSchema, rules_.budget_);
      });
      if (has_length) unsupported(at, "pattern", " beside minLength or maxLength");
    }
    if (limits.expression.empty() && is_one_of(format, kFormats)) {
      limits.expression = rules_.format_rule(format);
    }
    if (limits.expression.empty() && !has_length) return {{"type", "string"}};
    return rules_.limited_string(std::move(limits));
  }

  Json of_number(const Json& schema, const Json& type, const std::string& at) {
    Json plain = {{"type", type}};
    for (const char* key : kOfNumbers) {
      if (!schema.contains(key)) continue;
      enforce(child(at, key), [&] {
        if (!schema[key].is_number() || std::abs(schema[key].get<double>()) > kMaxBound) {
          fail("it must be a number of at most {:g}", kMaxBound);
        }
        Json limited = plain;
        limited[key] = schema[key];
        // Converting it alone shows which keyword xgrammar refuses, and how large it gets.
        const std::string ebnf = schema_to_ebnf(limited.dump(), Spacing::kTemplate);
        if (ebnf.find(R"(root_1 ::= (""))") != std::string::npos) {
          fail("no number in the range has at most 6 decimal places; widen it");
        }
        rules_.budget_.spend(static_cast<int64_t>(ebnf.size()) / 128);
        plain = limited;
      });
    }
    return plain;
  }

  SchemaRules& rules_;
  const Json& root_;
  bool skips_;
  int depth_ = 0;
  std::map<std::string, std::string> names_;  // of the definitions, by the pointer to their source
};

Json SchemaRules::simplify(const Json& schema, Unsupported unsupported) {
  return SchemaSimplifier(*this, schema, unsupported).simplify(schema, "");
}

}  // namespace strait::grammar
