#pragma once

#include <optional>
#include <string>

#include "text/tools.h"

namespace strait {

// A chat as any API states it, before it is bent to what a template accepts.
struct Conversation {
  // Objects with:
  //   role               system, developer, user, assistant or tool, in any order
  //   content            a string
  //   reasoning_content  a string; optional
  //   tool_calls         [{"id", "type": "function", "function": {"name", "arguments"}}]; optional.
  //                      The arguments are an object, or its JSON text
  //   tool_call_id, name strings; optional
  Json messages = Json::array();
  ToolUse tool_use;

  std::optional<bool> thinking;
  std::optional<std::string> effort;  // none, minimal, low, medium, high, xhigh or max
  Json variables = Json::object();    // the caller's own, for the template; they win over those two

  bool add_generation_prompt = true;
  bool continue_final_message = false;
};

}  // namespace strait
