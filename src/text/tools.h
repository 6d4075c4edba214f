#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

namespace strait {

using Json = nlohmann::ordered_json;

// How a template writes a call between <tool_call> and </tool_call>.
enum class ToolFormat : uint8_t {
  kNone,  // it does not offer tools
  kXml,   // <function=NAME>, then <parameter=KEY> for each argument
  kJson,  // {"name": NAME, "arguments": {...}}
};

struct ToolUse {
  enum class Choice : uint8_t { kAuto, kNone, kRequired, kNamed };

  // As the template gets them: {"type": "function", "function": {"name", "description",
  // "parameters"}}, with keys in the caller's order.
  Json tools = Json::array();
  Choice choice = Choice::kAuto;
  std::string name;      // for kNamed
  bool parallel = true;  // whether a reply may hold more than one call
};

}  // namespace strait
