#include "server/api/chat_messages.h"

#include <algorithm>
#include <set>
#include <utility>

#include "engine/text_model.h"
#include "server/api/common_fields.h"

namespace strait::server {
namespace {

using Choice = ToolUse::Choice;

struct MessageText {
  std::string content;
  std::string reasoning;
};

void append(std::string& text, const Field& more) {
  std::string taken = *more.required().take_string();
  text = text.empty() ? std::move(taken) : std::move(text) + taken;
}

MessageText read_content(const Field& content, bool of_assistant) {
  MessageText text;
  if (content && !content.is_list() && !content.is_string()) {
    content.expect("a string or a list of parts");
  }
  for (const Field& part : content.is_string() ? std::vector{content} : content.items()) {
    if (part.is_string()) {
      append(text.content, part);
      continue;
    }
    refuse_media(part);
    const std::string_view type = part["type"].view().value_or("text");
    if (type == "text" || type == "input_text" || type == "output_text") {
      append(text.content, part["text"]);
    } else if (of_assistant && type == "refusal") {
      append(text.content, part["refusal"]);
    } else if (of_assistant && type == "thinking") {
      append(text.reasoning, part["thinking"]);
    } else {
      part["type"].expect("\"text\"");
    }
  }
  return text;
}

// The name in a tool, a call or a choice of tool, which all wrap it alike.
std::string_view function_name(const Field& wrapper) {
  wrapper["type"].one_of({"function"});
  const Field name = wrapper["function"].required()["name"].required();
  if (name.view()->empty()) name.expect("a name");
  return *name.view();
}

Json read_call(const Field& field) {
  Json call = Json::object();
  call["id"] = field["id"].take_string().value_or("");
  call["type"] = "function";
  Json& function = call["function"];
  function["name"] = function_name(field);
  const Field arguments = field["function"]["arguments"];
  if (arguments && !arguments.is_string() && !arguments.is_object()) {
    arguments.expect("the text of a JSON object");
  }
  function["arguments"] = arguments ? std::move(arguments.json()) : Json::object();
  return call;
}

void read_assistant_fields(const Field& field, std::string reasoning, Json& message) {
  // A reply that is sent back as it came has the same text under both names.
  for (const char* name : {"reasoning_content", "reasoning"}) {
    std::string text = field[name].take_string().value_or("");
    if (!text.empty()) reasoning = std::move(text);
  }
  if (!reasoning.empty()) message["reasoning_content"] = std::move(reasoning);
  for (const Field& call : field["tool_calls"].items()) {
    message["tool_calls"].push_back(read_call(call));
  }
  field["function_call"].unsupported("use tool_calls");
  field["audio"].unsupported("send text only");
}

Json read_message(const Field& field) {
  const std::string_view role =
      *field["role"].required().one_of({"system", "developer", "user", "assistant", "tool"});
  const bool of_assistant = role == "assistant";
  if (!of_assistant && role != "tool") field["content"].required();
  field["images"].unsupported("send text only");  // where Ollama's clients put them
  MessageText text = read_content(field["content"], of_assistant);

  Json message = Json::object();
  message["role"] = role;
  message["content"] = std::move(text.content);
  if (of_assistant) read_assistant_fields(field, std::move(text.reasoning), message);
  for (const char* name : {"name", "tool_call_id"}) {
    if (auto value = field[name].take_string()) message[name] = std::move(*value);
  }
  return message;
}

// Gives the tools that the choice narrows the list to, or none if it keeps them all.
std::vector<Field> read_tool_choice(const Field& field, ToolUse& use) {
  if (!field.is_object()) {
    const std::string_view mode = field.one_of({"auto", "none", "required"}).value_or("auto");
    if (mode != "auto") use.choice = mode == "none" ? Choice::kNone : Choice::kRequired;
    return {};
  }
  if (field["type"].one_of({"function", "allowed_tools"}) != "allowed_tools") {
    use.choice = Choice::kNamed;
    use.name = function_name(field);
    return {};
  }
  const Field allowed = field["allowed_tools"].required();
  if (allowed["mode"].one_of({"auto", "required"}) == "required") use.choice = Choice::kRequired;
  std::vector<Field> tools = allowed["tools"].items();
  if (tools.empty()) allowed["tools"].expect("at least one tool");
  return tools;
}

ToolUse read_tool_use(Body& body) {
  body["functions"].unsupported("use tools");
  body["function_call"].unsupported("use tool_choice");

  ToolUse use;
  use.parallel = body["parallel_tool_calls"].flag().value_or(true);
  std::set<std::string_view> allowed;
  for (const Field& tool : read_tool_choice(body["tool_choice"], use)) {
    allowed.insert(function_name(tool));
  }
  for (const Field& tool : body["tools"].items()) {
    const std::string_view name = function_name(tool);
    const Field function = tool["function"];
    function["description"].view();
    function["strict"].flag();
    if (const Field schema = function["parameters"]; schema && !schema.is_object()) {
      schema.expect("a JSON schema");
    }
    if (!allowed.empty() && !allowed.contains(name)) continue;
    Json wrapped = Json::object();
    wrapped["type"] = "function";
    wrapped["function"] = *function.take_object();
    use.tools.push_back(std::move(wrapped));
  }
  return use;
}

}  // namespace

Conversation read_chat(Body& body) {
  Conversation conversation;
  const Field messages = body["messages"].required();
  for (const Field& message : messages.items()) {
    conversation.messages.push_back(read_message(message));
  }
  if (conversation.messages.empty()) messages.expect("at least one message");
  conversation.tool_use = read_tool_use(body);

  conversation.effort = read_effort(body["reasoning_effort"]);
  conversation.thinking = body["enable_thinking"].flag();
  read_template_options(body, conversation);
  if (const Field documents = body["documents"]; !documents.items().empty()) {
    conversation.variables["documents"] = std::move(documents.json());
  }
  if (const Field add = body["add_special_tokens"];
      add.flag().value_or(false) && !body.context().model.tokenizer().encode("").empty()) {
    add.unsupported("the chat template writes this model's special tokens");
  }
  return conversation;
}

}  // namespace strait::server
