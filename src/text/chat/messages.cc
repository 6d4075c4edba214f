#include "text/chat/messages.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>

#include "base/refusal.h"
#include "text/calls/json_stream.h"
#include "text/jinja/from_json.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace strait {
namespace {

using jinja::Dict;
using jinja::Value;

// These marks have the template's origin, so no text of a caller's can pass for one.
// Stands in for a late system message. Qwen's templates take a user message in these tags for a
// tool's result, so the query before it stays the last one and its replies keep their reasoning.
constexpr std::string_view kLateSystemMark = "<tool_response>LATE_SYSTEM</tool_response>";
// Ends a message that is to be continued. The space shows whether the template trims.
constexpr std::string_view kContinueMark = "CONTINUE_FINAL_MESSAGE ";

[[noreturn]] void refuse(size_t index, std::string_view problem) {
  const std::string field = fmt::format("messages[{}]", index);
  throw Refusal(Refusal::Kind::kInvalid, fmt::format("{} {}", field, problem), field);
}

std::string_view trimmed(std::string_view text) { return jinja::strip(text, jinja::Ends::kBoth); }

// The role has the template's origin: some spell a control token from it, as in '<|' + role + '|>'.
Value message_of(std::string_view role, Value content, Dict fields = {}) {
  fields.set("role", Value::of_string(role));
  fields.set("content", std::move(content));
  return Value::of_dict(std::move(fields));
}

// An agent sends back what it gathered from a stream, even if the call was cut off. Refusing that
// would refuse every later turn of its conversation too.
std::optional<Value> parse_arguments(std::string_view text) {
  if (auto whole = jinja::parse_json(text, Origin::kUser)) return whole;
  JsonStream stream;
  std::string closed;
  if (!text.starts_with('{') ||
      !std::ranges::all_of(text, [&](char c) { return stream.push(c, closed); })) {
    return std::nullopt;
  }
  stream.close(closed);
  return jinja::parse_json(closed, Origin::kUser);
}

Value arguments_of(const Value& given, size_t index) {
  if (given.is_dict()) return given;
  if (!given.truthy() || (given.is_string() && trimmed(given.str()).empty())) {
    return Value::of_dict({});
  }
  const auto parsed = given.is_string() ? parse_arguments(trimmed(given.str())) : given;
  if (parsed && parsed->is_none()) return Value::of_dict({});
  if (!parsed || !parsed->is_dict()) {
    refuse(index, "has a tool call whose arguments are not a JSON object; repair or drop the call");
  }
  return *parsed;
}

Value calls_of(const Value& given, size_t index) {
  if (!given.is_list()) refuse(index, "has tool_calls that are not a list; give a list");
  jinja::List calls;
  for (const Value& call : given.list()) {
    const Value function = call.is_dict() ? call.dict().get("function") : Value();
    if (!function.is_dict() || !function.dict().get("name").is_string()) {
      refuse(index, "has a tool call without a name; give each one function.name");
    }
    Dict function_fields = function.dict();
    function_fields.set("arguments", arguments_of(function_fields.get("arguments"), index));
    Dict call_fields = call.dict();
    call_fields.set("function", Value::of_dict(std::move(function_fields)));
    calls.push_back(Value::of_dict(std::move(call_fields)));
  }
  return Value::of_list(std::move(calls));
}

// For a template that would leave them out. Its model would imitate markup, so these are sentences.
Dict with_calls_as_text(const Dict& message) {
  MarkedText text = message.get("content").text();
  const Value calls = message.get("tool_calls");
  for (const Value& call : calls.list()) {
    const Value function = call.dict().get("function");
    text.append(text.size() == 0 ? "I called the tool " : "\nI called the tool ");
    text.append(function.dict().get("name").str(), Origin::kUser);
    text.append(" with ");
    text.append(jinja::to_json(function.dict().get("arguments"), {}).str(), Origin::kUser);
    text.append(".");
  }
  Dict fields;
  for (const auto& [key, value] : message.entries()) {
    if (key.str() != "tool_calls") fields.set(key, value);
  }
  fields.set("content", Value::of_text(std::move(text)));
  return fields;
}

std::string_view content_of(const Dict& fields, size_t index) {
  const Value content = fields.get("content");
  if (content.is_string()) return content.str();
  if (content.truthy()) refuse(index, "has content that is not text; give a string");
  return {};
}

// As transformers does for continue_final_message.
MarkedText cut_at_continue_mark(const MarkedText& rendered) {
  const size_t mark = rendered.rfind(trimmed(kContinueMark), Origin::kTemplate);
  if (mark == kNpos) {
    fail("the chat template leaves out the last message's text; turn continue_final_message off");
  }
  const std::string_view text = rendered.str();
  const bool trims = !text.substr(mark).starts_with(kContinueMark);
  return rendered.substr(
      0, trims ? jinja::strip(text.substr(0, mark), jinja::Ends::kRight).size() : mark);
}

}  // namespace

TemplateMessages::TemplateMessages(const Conversation& conversation, const TemplateTraits& traits)
    : traits_(traits) {
  if (!conversation.messages.is_array() || conversation.messages.empty()) {
    throw Refusal(Refusal::Kind::kInvalid, "there are no messages; give a list of at least one",
                  "messages");
  }
  size_t index = 0;
  for (const Json& json : conversation.messages) {
    const Value message = jinja::from_json(json, Origin::kUser);
    const Value role = message.is_dict() ? message.dict().get("role") : Value();
    const std::string_view name = role.is_string() ? role.str() : std::string_view();
    if (name == "system" || name == "developer") {
      add_system(content_of(message.dict(), index));
    } else if (name == "user" || name == "assistant" || name == "tool") {
      add_turn(message.dict(), name, index);
    } else {
      refuse(index, "has no known role; use system, developer, user, assistant or tool");
    }
    ++index;
  }
  if (!system_text_.empty() && messages_.front().dict().get("role").str() == "system") {
    messages_.front() = message_of("system", jinja::from_text(system_text_, Origin::kUser));
  }
  if (conversation.continue_final_message) mark_final_message();
}

void TemplateMessages::add_system(std::string_view text) {
  if (in_leading_system_) {
    if (!system_text_.empty() && !text.empty()) system_text_ += "\n\n";
    system_text_ += text;
    if (messages_.empty()) messages_.push_back(message_of("system", Value::of_string("")));
  } else if (traits_.takes_late_system) {
    messages_.push_back(message_of("system", Value::of_string(text, Origin::kUser)));
  } else if (!trimmed(text).empty()) {
    late_systems_.emplace_back(trimmed(text));
    messages_.push_back(message_of("user", Value::of_string(kLateSystemMark)));
  }
}

void TemplateMessages::add_turn(const Dict& given, std::string_view role, size_t index) {
  in_leading_system_ = false;
  ends_with_tool_result_ = role == "tool";
  const std::string_view content = content_of(given, index);
  Dict fields = given;
  if (content.empty()) fields.set("content", Value::of_string(""));
  if (role == "assistant") {
    // The model's own words may hold its tags, and must come back as the tokens that it chose.
    fields.set("content", Value::of_string(content, Origin::kAssistant));
    if (const Value reasoning = given.get("reasoning_content"); reasoning.is_string()) {
      fields.set("reasoning_content", Value::of_string(reasoning.str(), Origin::kAssistant));
    }
    if (const Value calls = given.get("tool_calls"); calls.truthy()) {
      fields.set("tool_calls", calls_of(calls, index));
      if (traits_.drops_calls) fields = with_calls_as_text(fields);
    }
    ++replies_since_query_;
  } else if (role == "tool" && traits_.drops_results) {
    role = "user";
    fields.set("content",
               Value::of_string(fmt::format("The tool returned:\n{}", content), Origin::kUser));
  } else if (role == "user") {
    const std::string_view text = trimmed(content);
    ends_with_tool_result_ =
        text.starts_with("<tool_response>") && text.ends_with("</tool_response>");
    if (!ends_with_tool_result_) replies_since_query_ = 0;
  }
  Value text = fields.get("content");
  messages_.push_back(message_of(role, std::move(text), std::move(fields)));
}

void TemplateMessages::mark_final_message() {
  Dict fields = messages_.back().dict();
  MarkedText content = fields.get("content").text();
  if (content.find(kLateSystemMark, Origin::kTemplate) != kNpos) {
    fail("a system message cannot be continued; end with an assistant message");
  }
  content.append(kContinueMark);
  fields.set("content", Value::of_text(std::move(content)));
  messages_.back() = Value::of_dict(std::move(fields));
  continues_ = true;
}

MarkedText TemplateMessages::complete(MarkedText rendered) const {
  if (continues_) rendered = cut_at_continue_mark(rendered);
  if (!late_systems_.empty()) rendered = insert_late_systems(rendered);
  return rendered;
}

MarkedText TemplateMessages::insert_late_systems(const MarkedText& rendered) const {
  // Where the header does not name the role, the text stays in a user's turn.
  const std::string& user_header = traits_.user_header;
  std::string system_header = user_header;
  if (const size_t role = user_header.rfind("user"); role != kNpos) {
    system_header.replace(role, 4, "system");
  }
  MarkedText prompt;
  size_t copied = 0;
  for (const std::string& text : late_systems_) {
    const size_t mark = rendered.find(kLateSystemMark, Origin::kTemplate, copied);
    if (mark == kNpos) {
      fail("the chat template has no place for a late system message; put it first");
    }
    const std::string_view before = std::string_view(rendered.str()).substr(copied, mark - copied);
    const bool has_header = before.ends_with(user_header);
    prompt.append(rendered, copied, before.size() - (has_header ? user_header.size() : 0));
    if (has_header) prompt.append(system_header);
    prompt.append(text, Origin::kUser);
    copied = mark + kLateSystemMark.size();
  }
  prompt.append(rendered, copied);
  return prompt;
}

}  // namespace strait
