#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>

#include "text/jinja/value.h"

// A caller's data as a template's values. Each fails past the limits on size and nesting.
namespace strait::jinja {

Value from_text(std::string_view text, Origin origin);
Value from_json(const nlohmann::ordered_json& input, Origin origin);
// Keeps the order of keys, in linear time. Nothing if `text` is not JSON.
std::optional<Value> parse_json(std::string_view text, Origin origin);

}  // namespace strait::jinja
