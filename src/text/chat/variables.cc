#include "text/chat/variables.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "text/jinja/from_json.h"
#include "text/jinja/functions.h"

namespace strait {
namespace {

using jinja::Value;

constexpr std::string_view kThinking = "enable_thinking";
constexpr std::string_view kEffort = "reasoning_effort";

bool is_reserved(const ChatTemplate& chat_template, const std::string& name) {
  constexpr std::string_view kReserved[] = {"messages",
                                            "conversation",
                                            "tools",
                                            "chat_template",
                                            "bos_token",
                                            "eos_token",
                                            "pad_token",
                                            "unk_token",
                                            "sep_token",
                                            "cls_token",
                                            "mask_token",
                                            "additional_special_tokens",
                                            "add_generation_prompt",
                                            "continue_final_message"};
  return std::ranges::count(kReserved, name) > 0 || chat_template.named_tokens().contains(name) ||
         jinja::is_builtin(name);
}

// False if `name` is not one of the APIs' names for an effort.
bool set_effort(const ChatTemplate& chat_template, std::string_view name, jinja::Dict& variables) {
  std::string_view level = name;
  if (name == "minimal") {
    level = "low";
  } else if (name == "high" || name == "xhigh" || name == "max") {
    level = chat_template.mentions("xhigh") ? "xhigh" : "high";
  } else if (name != "none" && name != "low" && name != "medium") {
    return false;
  }
  variables.set(kThinking, Value::of_bool(name != "none"));
  if (name != "none") variables.set(kEffort, Value::of_string(level));
  return true;
}

void apply(const ChatTemplate& chat_template, const Json& given, std::optional<bool> thinking,
           jinja::Dict& variables) {
  if (!given.is_object() && !given.is_null()) {
    fail("the template's variables have no names; give them as an object");
  }
  for (const auto& [name, value] : given.items()) {
    if (is_reserved(chat_template, name)) {
      fail("the template variable {:?} would replace what Strait gives the template; leave it out",
           name);
    }
    const bool is_switch = name == kThinking || name == "preserve_thinking";
    // Templates tell null from unset, and clients mean unset.
    if (value.is_null() && (is_switch || name == kEffort)) continue;
    if (is_switch && !value.is_boolean()) {
      fail("the template variable {:?} is not a boolean; give true or false, without quotes", name);
    }
    if (name == kThinking) {
      thinking = value.get<bool>();
    } else if (name != kEffort || !value.is_string() ||
               !set_effort(chat_template, value.get_ref<const std::string&>(), variables)) {
      variables.set(name, jinja::from_json(value, Origin::kUser));
    }
  }
  // Last, since the switch wins over what an effort implies.
  if (thinking) variables.set(kThinking, Value::of_bool(*thinking));
}

}  // namespace

void add_variables(const ChatTemplate& chat_template, const Json& given, jinja::Dict& variables) {
  apply(chat_template, given, std::nullopt, variables);
}

void add_conversation_variables(const ChatTemplate& chat_template, const Conversation& conversation,
                                jinja::Dict& variables) {
  if (conversation.effort && !set_effort(chat_template, *conversation.effort, variables)) {
    fail("the reasoning effort {:?} is unknown; use none, minimal, low, medium, high, xhigh or max",
         conversation.effort->substr(0, 64));
  }
  apply(chat_template, conversation.variables, conversation.thinking, variables);
}

}  // namespace strait
