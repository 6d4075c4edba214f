#include "text/grammar/schema_document.h"

#include "text/percent_decode.h"

namespace strait::grammar {
namespace {

bool forbids_properties_of(const Json& schema, const Json& other) {
  if (schema.value("additionalProperties", Json(true)) == true) return false;
  const Json known = schema.value("properties", Json::object());
  const Json added = other.value("properties", Json::object());
  for (const auto& property : added.items()) {
    if (!known.contains(property.key())) return true;
  }
  return false;
}

}  // namespace

void SchemaDocument::unsupported(const std::string& at, const std::string& key,
                                 std::string_view when) const {
  if (skips_) return;
  fail_at(child(at, key), fmt::format("{} is not supported{}; remove it", key, when));
}

std::optional<std::string> SchemaDocument::target(const Json& schema, const std::string& at) const {
  const std::string reference = get(schema, "$ref", Json::value_t::string, at);
  std::optional<std::string> pointer;
  enforce(at + "/$ref", [&] {
    try {
      const std::string decoded = percent_decode(reference);  // it is a URI's fragment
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

void SchemaDocument::merge(Json& merged, const Json& part, const std::string& at, int depth) {
  if (part == true) return;
  if (!part.is_object()) fail_at(at, "only objects can be combined with other schemas");
  if (depth > kMaxNesting) fail_at(at, "the schema is combined with itself; remove the cycle");
  const Json own = restrictions(part, "$ref");
  budget_.spend(kElementsOfSchema + static_cast<int64_t>(own.dump().size()) / 256);
  if (part.contains("$ref")) {
    if (const std::optional<std::string> pointer = target(part, at)) {
      merge(merged, find(*pointer), at, depth + 1);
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

void SchemaDocument::merge_keyword(const std::string& key, Json& merged, const Json& value,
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

}  // namespace strait::grammar
