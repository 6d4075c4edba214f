// Rewrites a JSON schema into the plain form that schema_rules.h describes.

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "text/grammar/regex.h"
#include "text/grammar/schema_document.h"
#include "text/grammar/schema_rules.h"

namespace strait::grammar {
namespace {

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

}  // namespace

class SchemaSimplifier {
 public:
  SchemaSimplifier(SchemaRules& rules, const Json& root, SchemaRules::Unsupported unsupported)
      : rules_(rules),
        document_(root, unsupported == SchemaRules::Unsupported::kSkip, rules.budget_) {}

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
        document_.unsupported(at, key);
      }
    }
    if (schema.contains("$ref")) return of_reference(schema, at);
    if (schema.contains("allOf")) {
      Json merged = restrictions(schema, "allOf");
      const Json parts = get(schema, "allOf", Json::value_t::array, at);
      if (merged.empty() && parts.size() == 1) return simplify(parts[0], at + "/allOf/0");
      for (const Json& part : parts) document_.merge(merged, part, at);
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

  Json of_reference(const Json& schema, const std::string& at) {
    if (!restrictions(schema, "$ref").empty()) {
      Json merged = Json::object();
      document_.merge(merged, schema, at);
      return simplify(merged, at);
    }
    const std::optional<std::string> pointer = document_.target(schema, at);
    if (!pointer) return Json::object();
    if (!names_.contains(*pointer)) {
      const std::string name = names_[*pointer] = rules_.reserve_definition();
      rules_.definitions_[name] = simplify(document_.find(*pointer), *pointer);
      const Json reference = {{"$ref", std::string(SchemaRules::kDefinitions) + name}};
      if (rules_.alternatives(reference).empty()) {
        fail_at(at + "/$ref", "it leads only back to itself; give the schema a type");
      }
    }
    return {{"$ref", std::string(SchemaRules::kDefinitions) + names_[*pointer]}};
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
        document_.merge(option, common, place);
        document_.merge(option, options[i], place);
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
    if (!document_.skips()) fail_at(at + "/type", "it is not one of JSON Schema's types");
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
      if (!document_.skips() && (others == false || listed.contains(name))) {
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
      document_.unsupported(at, "patternProperties",
                            " with several patterns, or beside listed properties");
    } else if (!patterns.empty()) {
      const std::string place = child(at + "/patternProperties", patterns.begin().key());
      plain["propertyNames"] = of_string({{"pattern", patterns.begin().key()}}, place);
      plain["additionalProperties"] = simplify(patterns.front(), place);
    }
    if (!schema.contains("propertyNames")) return;
    Json names = {{"type", "string"}};
    document_.merge(names, schema["propertyNames"], at + "/propertyNames");
    if (names.size() == 1) return;
    if (lists_properties || !patterns.empty() || plain["additionalProperties"] == false) {
      document_.unsupported(at, "propertyNames", " beside other limits on the names");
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
    if (document_.skips() && limits.min_length > kMaxSoftMinLength) limits.min_length = 0;
    if (document_.skips() && limits.max_length > kMaxSoftMaxLength) limits.max_length = -1;
    const bool has_length = limits.min_length > 0 || limits.max_length >= 0;

    const std::string format = get(schema, "format", Json::value_t::string, at);
    const std::string pattern = get(schema, "pattern", Json::value_t::string, at);
    if (!pattern.empty()) {
      document_.enforce(at + "/pattern", [&] {
        limits.expression = regex_expression(
            pattern, document_.skips() ? RegexUse::kHint : RegexUse::kSchema, rules_.budget_);
      });
      if (has_length) document_.unsupported(at, "pattern", " beside minLength or maxLength");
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
      document_.enforce(child(at, key), [&] {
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
  SchemaDocument document_;
  int depth_ = 0;
  std::map<std::string, std::string> names_;  // of the definitions, by the pointer to their source
};

Json SchemaRules::simplify(const Json& schema, Unsupported unsupported) {
  return SchemaSimplifier(*this, schema, unsupported).simplify(schema, "");
}

}  // namespace strait::grammar
