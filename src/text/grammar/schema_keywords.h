#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <string>

#include "base/error.h"
#include "text/tools.h"

// JSON Schema's keywords, and the reading of their values. `at` is a schema's JSON pointer.
namespace strait::grammar {

using Keywords = std::span<const char* const>;

inline constexpr std::array kUnsupported = {"not",          "if",
                                            "dependencies", "dependentRequired",
                                            "contains",     "dependentSchemas",
                                            "uniqueItems",  "$dynamicRef",
                                            "$recursiveRef"};
inline constexpr std::array kGeneral = {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "type"};
inline constexpr std::array kOfObjects = {"properties",           "required",
                                          "additionalProperties", "propertyNames",
                                          "patternProperties",    "unevaluatedProperties",
                                          "minProperties",        "maxProperties"};
inline constexpr std::array kOfArrays = {"items",    "prefixItems", "additionalItems",
                                         "minItems", "maxItems",    "unevaluatedItems"};
inline constexpr std::array kOfStrings = {"pattern", "format", "minLength", "maxLength"};
inline constexpr std::array kOfNumbers = {"minimum", "maximum", "exclusiveMinimum",
                                          "exclusiveMaximum", "multipleOf"};

inline bool is_one_of(std::string_view word, Keywords words) {
  return std::ranges::find(words, word) != words.end();
}

inline bool has_any(const Json& schema, Keywords keywords) {
  return std::ranges::any_of(keywords, [&](const char* key) { return schema.contains(key); });
}

// Any other keyword is an annotation.
inline bool restricts(std::string_view key) {
  return std::ranges::any_of(std::array<Keywords, 6>{kUnsupported, kGeneral, kOfObjects, kOfArrays,
                                                     kOfStrings, kOfNumbers},
                             [&](Keywords keywords) { return is_one_of(key, keywords); });
}

inline Json restrictions(const Json& schema, std::string_view except = {}) {
  Json kept = Json::object();
  for (const auto& [key, value] : schema.items()) {
    if (key != except && restricts(key)) kept[key] = value;
  }
  return kept;
}

inline Json as_list(const Json& value) { return value.is_array() ? value : Json::array({value}); }

inline bool list_has(const Json& list, const Json& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

inline bool has_type(const Json& value, const Json& types) {
  const bool whole = value.is_number() && std::trunc(value.get<double>()) == value.get<double>();
  return list_has(types, value.type_name()) || (whole && list_has(types, "integer"));
}

inline std::string child(const std::string& pointer, const std::string& key) {
  return pointer + (Json::json_pointer() / key).to_string();
}

[[noreturn]] inline void fail_at(const std::string& pointer, std::string_view cause) {
  fail("at #{}: {}", pointer, cause);
}

// The keyword's value, or an empty one of its kind.
inline Json get(const Json& schema, const std::string& key, Json::value_t kind,
                const std::string& at) {
  Json empty(kind);
  if (!schema.contains(key) || schema[key].is_null()) return empty;
  if (schema[key].type() != kind) {
    fail_at(child(at, key), fmt::format("it must be a JSON {}", empty.type_name()));
  }
  return schema[key];
}

}  // namespace strait::grammar
