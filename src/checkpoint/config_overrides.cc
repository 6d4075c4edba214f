#include "checkpoint/config_overrides.h"

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace strait {
namespace {

using nlohmann::json;

json take(json& object, const char* key) {
  json value = std::move(object[key]);
  object.erase(key);
  return value;
}

// Left apart, a new rope_scaling would hide the theta in rope_parameters, and a new theta or `type`
// would be hidden by those there.
void merge_rope(json& model, json& changes) {
  json rope = take(model, "rope_parameters");
  if (json older = take(model, "rope_scaling"); !older.empty()) rope = std::move(older);
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    if (!changes.contains(key)) continue;
    json change = take(changes, key);
    if (change.is_null()) change["rope_type"] = "default";
    if (change.contains("type")) change.emplace("rope_type", take(change, "type"));
    rope.merge_patch(change);
  }
  for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
    if (changes.contains(key) && rope.contains(key)) rope[key] = changes[key];
  }
  model["rope_parameters"] = std::move(rope);
}

void merge_model(json& model, json changes) {
  merge_rope(model, changes);
  model.merge_patch(changes);
}

}  // namespace

JsonObject apply_overrides(const JsonObject& config, const std::string& overrides) {
  if (overrides.empty()) return config;
  json outer = json::parse(overrides, nullptr, /*allow_exceptions=*/false);
  const json inner = outer.is_object() ? take(outer, "text_config") : json();
  if (!outer.is_object() || !(inner.is_null() || inner.is_object())) {
    fail(R"(--hf-overrides is no JSON object of a config's keys; write it as '{{"key": value}}')");
  }
  if (outer.contains("eos_token_id") || inner.contains("eos_token_id")) {
    fail("--hf-overrides cannot change eos_token_id; change it in generation_config.json");
  }
  return config.edited(config.file() + " with --hf-overrides", [&](json& top) {
    const bool nested = config.object("text_config").has_value();
    if (nested) top.merge_patch(outer);
    json& text = nested ? top["text_config"] : top;
    merge_model(text, outer);
    if (inner.is_object()) merge_model(text, inner);
  });
}

}  // namespace strait
