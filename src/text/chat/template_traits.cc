#include "text/chat/template_traits.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "text/jinja/from_json.h"

namespace strait {
namespace {

using jinja::Value;

constexpr std::string_view kQuery = R"({"role": "user", "content": "@query"})";
constexpr std::string_view kReply = R"({"role": "assistant", "content": "@reply"})";
constexpr std::string_view kNextQuery = R"({"role": "user", "content": "@next"})";
constexpr std::string_view kSystem = R"({"role": "system", "content": "@system"})";
constexpr std::string_view kReasonedReply =
    R"({"role": "assistant", "content": "@reply", "reasoning_content": "@reasoning"})";
constexpr std::string_view kCall = R"({"role": "assistant", "content": "", "tool_calls": [
    {"id": "call00001", "type": "function",
     "function": {"name": "@tool", "arguments": {"key": "value"}}}]})";
constexpr std::string_view kResult =
    R"({"role": "tool", "content": "@result", "tool_call_id": "call00001"})";
constexpr std::string_view kTools = R"([{"type": "function", "function": {"name": "@tool",
    "description": "", "parameters": {"type": "object", "required": ["key"],
    "properties": {"key": {"type": "string", "description": ""}}}}}])";

Value parse(std::string_view json) { return *jinja::parse_json(json, Origin::kUser); }

// Empty if the template fails on these messages.
std::string try_render(const ChatTemplate& chat_template,
                       std::initializer_list<std::string_view> messages, jinja::Dict variables) {
  jinja::List list;
  for (const std::string_view message : messages) list.push_back(parse(message));
  variables.set("messages", Value::of_list(std::move(list)));
  variables.set("add_generation_prompt", Value::of_bool(false));
  try {
    return chat_template.render(variables).str();
  } catch (const Error&) {
    return {};
  }
}

// Up to the end of the text if `until` is not in it.
std::string_view between(std::string_view text, std::string_view after, std::string_view until) {
  const size_t begin = text.find(after);
  if (begin == kNpos) return {};
  text.remove_prefix(begin + after.size());
  return text.substr(0, text.find(until));
}

std::string_view common_prefix(std::string_view a, std::string_view b) {
  return {a.begin(), std::ranges::mismatch(a, b).in1};
}

ToolFormat probe_tool_format(const ChatTemplate& chat_template, jinja::Dict variables) {
  variables.set("tools", parse(kTools));
  const std::string offer = try_render(chat_template, {kQuery}, variables);
  if (offer.find("@tool") == kNpos) return ToolFormat::kNone;
  const std::string both = offer + try_render(chat_template, {kQuery, kCall}, variables);
  if (both.find("<tool_call>") == kNpos) return ToolFormat::kNone;
  return both.find("<function=") == kNpos ? ToolFormat::kJson : ToolFormat::kXml;
}

}  // namespace

TemplateTraits probe_template(const ChatTemplate& chat_template, const jinja::Dict& variables) {
  TemplateTraits traits;
  const std::string one_turn = try_render(chat_template, {kQuery}, variables);
  // A template that fails here may well run into a limit each time.
  if (one_turn.empty()) return traits;

  const std::string turns = try_render(chat_template, {kQuery, kReply, kNextQuery}, variables);
  const std::string_view before_reply = between(turns, "@query", "@reply");
  const std::string_view before_query = between(turns, "@reply", "@next");
  traits.turn_end =
      common_prefix(between(one_turn, "@query", "@"), common_prefix(before_reply, before_query));
  traits.user_header = before_query.substr(traits.turn_end.size());
  const std::string_view reply_opening = before_reply.substr(traits.turn_end.size());
  traits.assistant_header = reply_opening.substr(0, reply_opening.find("<think>"));

  // Some templates drop a late system message, or move it to the front, without raising.
  const std::string late =
      try_render(chat_template, {kQuery, kReply, kSystem, kNextQuery}, variables);
  traits.takes_late_system = between(late, "@reply", "@next").find("@system") != kNpos;
  traits.tool_format = probe_tool_format(chat_template, variables);
  if (traits.tool_format == ToolFormat::kNone && !before_reply.empty()) {
    const std::string loop = try_render(chat_template, {kQuery, kCall, kResult}, variables);
    traits.drops_calls = loop.find("@tool") == kNpos;
    traits.drops_results = loop.find("@result") == kNpos;
  }
  return traits;
}

bool preserves_reasoning(const ChatTemplate& chat_template, jinja::Dict variables) {
  variables.set("tools", Value::none());
  const std::string text =
      try_render(chat_template, {kQuery, kReasonedReply, kNextQuery}, std::move(variables));
  return text.find("@reasoning") != kNpos;
}

}  // namespace strait
