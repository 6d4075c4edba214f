#include <fmt/format.h>

#include <array>
#include <utility>

#include "base/quote.h"
#include "engine/text_model.h"
#include "server/api/anthropic_writer.h"
#include "server/api/common_fields.h"
#include "server/api/history.h"
#include "server/api/json_writer.h"

// Reads the requests of Anthropic's Messages API.
namespace strait::server {
namespace {

// Claude Code starts its system prompt with this line and changes it on every request, which would
// defeat the prefix cache.
constexpr std::string_view kBillingHeader = "x-anthropic-billing-header:";

std::string without_billing_header(std::string text) {
  if (!text.starts_with(kBillingHeader)) return text;
  const size_t end = text.find('\n');
  return end == std::string::npos ? "" : text.substr(end + 1);
}

// A string reads as one block.
std::vector<Field> blocks_of(const Field& content) {
  if (content.is_string()) return {content};
  if (content && !content.is_list()) content.expect("a string or a list of blocks");
  return content.items();
}

std::string_view type_of(const Field& block, std::initializer_list<std::string_view> allowed) {
  if (block.is_string()) return "text";
  refuse_media(block);
  return *block["type"].required().one_of(allowed);
}

std::string text_of(const Field& block) {
  return *(block.is_string() ? block : block["text"].required()).take_string();
}

void read_system(const Field& content, History& history) {
  std::string text;
  for (const Field& block : blocks_of(content)) {
    type_of(block, {"text"});
    text += without_billing_header(text_of(block));
  }
  if (!text.empty()) history.add_message("system", std::move(text));
}

std::string read_result(const Field& result) {
  std::string text;
  for (const Field& block : blocks_of(result["content"])) {
    if (!text.empty()) text += '\n';
    const bool is_text = type_of(block, {"text", "tool_reference"}) == "text";
    text += is_text ? text_of(block) : *block["tool_name"].required().take_string();
  }
  // Templates have no place for the flag.
  if (result["is_error"].flag().value_or(false) && !text.starts_with("Error")) {
    text.insert(0, "Error: ");
  }
  return text;
}

// Results belong right after their calls, so the message's text follows them all.
void read_user(const Field& content, History& history) {
  std::string text;
  bool has_results = false;
  for (const Field& block : blocks_of(content)) {
    if (type_of(block, {"text", "tool_result"}) == "text") {
      text += text_of(block);
    } else {
      const std::string_view id = *block["tool_use_id"].required().view();
      history.add_result(id, read_result(block));
      has_results = true;
    }
  }
  if (!has_results || !text.empty()) history.add_message("user", std::move(text));
}

void read_assistant(const Field& content, History& history) {
  for (const Field& block : blocks_of(content)) {
    const std::string_view type =
        type_of(block, {"text", "thinking", "redacted_thinking", "tool_use"});
    if (type == "text") {
      history.add_answer(text_of(block));
    } else if (type == "thinking") {
      history.add_reasoning(*block["thinking"].required().view());
    } else if (type == "tool_use") {
      history.add_call(*block["id"].required().view(), *block["name"].required().take_string(),
                       block["input"].take_object().value_or(Json::object()));
    }
  }
}

Json read_messages(Body& body) {
  History history;
  read_system(body["system"], history);
  const Field list = body["messages"].required();
  const std::vector<Field> messages = list.items();
  if (messages.empty()) list.expect("at least one message");
  for (const Field& message : messages) {
    const std::string_view role =
        *message["role"].required().one_of({"user", "assistant", "system"});
    const Field content = message["content"].required();
    if (role == "user") {
      read_user(content, history);
    } else if (role == "assistant") {
      read_assistant(content, history);
    } else {
      read_system(content, history);
    }
  }
  return std::move(history).take_messages();
}

// The reply goes on from a final assistant message. One without text is as good as none.
void read_prefill(Body& body, Conversation& conversation) {
  Json& messages = conversation.messages;
  if (messages.empty() || messages.back()["role"] != "assistant") return;
  if (body["add_generation_prompt"] || body["continue_final_message"]) return;
  if (messages.back().contains("tool_calls")) {
    body["messages"].refuse("ends with a tool_use block; add a user message with its tool_result");
  }
  const auto& text = messages.back()["content"].get_ref<const std::string&>();
  if (text.empty()) return messages.erase(messages.size() - 1);
  conversation.continue_final_message = true;
  conversation.add_generation_prompt = false;
}

ToolUse read_tools(Body& body) {
  ToolUse use;
  for (const Field& tool : body["tools"].items()) {
    const std::string_view type = tool["type"].view().value_or("custom");
    if (type != "custom") {
      body.context().notice(
          fmt::format("skipping a tool of type {}, which only Anthropic defines", quote(type)));
      continue;
    }
    use.tools.push_back(
        function_tool(*tool["name"].required().take_string(), tool["description"].take_string(),
                      tool["input_schema"].required().take_object(), tool["strict"].flag()));
  }

  const Field choice = body["tool_choice"];
  if (!choice) return use;
  const std::string_view type = *choice["type"].required().one_of({"auto", "any", "tool", "none"});
  if (type == "any") use.choice = ToolUse::Choice::kRequired;
  if (type == "none") use.choice = ToolUse::Choice::kNone;
  if (type == "tool") {
    use.choice = ToolUse::Choice::kNamed;
    use.name = *choice["name"].required().take_string();
  }
  use.parallel = !choice["disable_parallel_tool_use"].flag().value_or(false);
  return use;
}

void read_thinking(const Field& thinking, Conversation& conversation, Constraints& constraints) {
  if (!thinking) return;
  const std::string_view type =
      *thinking["type"].required().one_of({"enabled", "adaptive", "between_tools", "disabled"});
  conversation.thinking = type != "disabled";
  if (type != "enabled") return;
  constraints.thinking_budget = thinking["budget_tokens"].required().integer(0);
}

void read_output_format(const Field& format, Query& query) {
  if (!format) return;
  format["type"].required().one_of({"json_schema"});
  set_schema(format["schema"].required(), query);
}

// All but the limit on tokens, which a count does not have.
Query read_query(Body& body) {
  Query query;
  read_sampling(body, query);
  if (const Field stops = body["stop_sequences"]) query.stops = read_stops(stops);
  read_output_format(body["output_config"]["format"], query);
  read_output_format(body["output_format"], query);  // its name in the beta

  Conversation conversation;
  conversation.messages = read_messages(body);
  conversation.tool_use = read_tools(body);
  conversation.effort = read_effort(body["output_config"]["effort"]);
  read_thinking(body["thinking"], conversation, query.constraints);
  read_template_options(body, conversation);
  read_prefill(body, conversation);
  query.prompts.emplace_back(std::move(conversation));

  body["container"].unsupported();
  body["mcp_servers"].unsupported("run their tools in the client");
  body.ignore({"cache_control", "context_management", "diagnostics", "inference_geo", "metadata",
               "service_tier", "speed"});
  return query;
}

// Claude Code asks for Anthropic's models by name, for side requests even when it is set to
// another. There is only one model here, so those names can mean no other.
Body open_body(Json json, const ApiContext& context) {
  if (Field(&json, "")["model"].view().value_or("").starts_with("claude-")) json["model"] = nullptr;
  return {std::move(json), context};
}

Outcome create_message(ApiRequest request, const ApiContext& context) {
  Body body = open_body(std::move(request.body), context);
  Query query = read_query(body);
  query.generation.max_new_tokens = body["max_tokens"].required().integer(0);
  const bool stream = body["stream"].flag().value_or(false);
  body.note_unknown_fields();
  return Exchange{std::move(query), stream, make_anthropic_writer(context, stream)};
}

Outcome count_tokens(ApiRequest request, const ApiContext& context) {
  Body body = open_body(std::move(request.body), context);
  const Query query = read_query(body);
  body.ignore({"max_tokens", "stream"});
  body.note_unknown_fields();
  const size_t count = context.model.encode(query.prompts.front()).ids.size();
  return json_object([&](JsonWriter& json) { json.field("input_tokens", count); });
}

constexpr std::array kMessagesRoutes{
    Route{"POST", "/v1/messages", create_message, anthropic_error_body},
    Route{"POST", "/v1/messages/count_tokens", count_tokens, anthropic_error_body},
};

}  // namespace

std::span<const Route> anthropic_routes() { return kMessagesRoutes; }

}  // namespace strait::server
