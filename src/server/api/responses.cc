#include <fmt/format.h>

#include <array>
#include <utility>

#include "base/quote.h"
#include "server/api/common_fields.h"
#include "server/api/history.h"
#include "server/api/json_writer.h"
#include "server/api/responses_writer.h"

// Reads the requests of OpenAI's Responses API.
namespace strait::server {
namespace {

constexpr std::string_view kStateless = "nothing is stored, so send the whole history as input";

std::string read_text(const Field& content, std::string_view separator = "") {
  if (content.is_string()) return *content.take_string();
  if (content && !content.is_list()) content.expect("a string or a list of parts");
  std::string text;
  for (const Field& part : content.items()) {
    refuse_media(part);
    const std::string_view type = *part["type"].required().one_of(
        {"input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"});
    if (!text.empty()) text += separator;
    text += *part[type == "refusal" ? "refusal" : "text"].required().view();
  }
  return text;
}

std::string_view type_of(const Field& item) {
  if (const auto type = item["type"].view()) return *type;
  return item["id"] && !item["role"] ? "item_reference" : "message";
}

void read_message(const Field& item, History& history) {
  const std::string_view role =
      *item["role"].required().one_of({"user", "assistant", "system", "developer"});
  std::string text = read_text(item["content"].required());
  if (role == "assistant") return history.add_answer(text);
  history.add_message(role, std::move(text));
}

void read_call(const Field& item, bool custom, const ResponsesTools& tools, History& history) {
  Json arguments;
  if (custom) {
    arguments[kCustomParameter] = *item["input"].required().take_string();
  } else {
    arguments = *item["arguments"].required().take_string();
  }
  // Its arguments may not be JSON, and no result follows it.
  if (item["status"].view() == "incomplete") return;
  history.add_call(*item["call_id"].required().view(), tools.function_name(item),
                   std::move(arguments));
}

void read_item(const Field& item, const ResponsesTools& tools, const ApiContext& context,
               History& history) {
  const std::string_view type = type_of(item);
  if (type == "message") {
    read_message(item, history);
  } else if (type == "reasoning") {
    const std::string summary = read_text(item["summary"], "\n\n");
    const std::string content = read_text(item["content"]);
    history.add_reasoning(content.empty() ? summary : content);
  } else if (type == "function_call" || type == "custom_tool_call") {
    read_call(item, type == "custom_tool_call", tools, history);
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    const std::string_view id = *item["call_id"].required().view();
    history.add_result(id, read_text(item["output"].required(), "\n"));
  } else if (type == "web_search_call" || type == "file_search_call") {
    context.notice(fmt::format("skipping the {} items of a history", type));
  } else if (type == "item_reference") {
    item.refuse(fmt::format("is an item_reference; {}", kStateless));
  } else if (type != "additional_tools") {
    item.refuse(fmt::format(
        "has the type {}, which is not supported; send messages, reasoning, and the calls and "
        "outputs of function and custom tools",
        quote(type)));
  }
}

Conversation read_conversation(Body& body, ResponsesTools& tools) {
  const Field input = body["input"].required();
  if (!input.is_string() && (!input.is_list() || input.json().empty())) {
    input.expect("a string or at least one item");
  }
  const std::vector<Field> items = input.is_list() ? input.items() : std::vector<Field>();
  tools.add(body["tools"], body.context());
  for (const Field& item : items) {
    if (type_of(item) == "additional_tools") tools.add(item["tools"], body.context());
  }

  History history;
  std::string instructions = body["instructions"].take_string().value_or("");
  if (!instructions.empty()) history.add_message("system", std::move(instructions));
  if (input.is_string()) history.add_message("user", *input.take_string());
  for (const Field& item : items) read_item(item, tools, body.context(), history);

  Conversation conversation;
  conversation.messages = std::move(history).take_messages();
  conversation.tool_use = tools.take_tool_use(body["tool_choice"]);
  conversation.tool_use.parallel = body["parallel_tool_calls"].flag().value_or(true);
  conversation.effort = read_effort(body["reasoning"]["effort"]);
  read_template_options(body, conversation);
  return conversation;
}

void read_format(const Field& format, Query& query) {
  if (!format) return;
  const std::string_view type =
      *format["type"].required().one_of({"text", "json_object", "json_schema"});
  if (type == "json_object") set_format(format, AnswerFormat::Kind::kJsonObject, query);
  if (type == "json_schema") set_schema(format["schema"].required(), query);
}

void read_logprobs(Body& body, Query& query, ResponseForm& form) {
  form.top_logprobs = query.top_logprobs = body["top_logprobs"].integer(0).value_or(0);
  form.logprobs = query.top_logprobs > 0;
  for (const Field& entry : body["include"].items()) {
    form.logprobs |= entry.view() == "message.output_text.logprobs";
  }
}

// It comes before the fields are read, since reading moves them out of the request.
std::string repeated_settings(Body& body) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 11> kDefaults{{
      {"instructions", "null"},
      {"max_output_tokens", "null"},
      {"metadata", "{}"},
      {"parallel_tool_calls", "true"},
      {"reasoning", "null"},
      {"temperature", "null"},
      {"text", R"({"format":{"type":"text"}})"},
      {"tool_choice", R"("auto")"},
      {"tools", "[]"},
      {"top_logprobs", "0"},
      {"top_p", "null"},
  }};
  std::string members;
  JsonWriter json(members);
  for (const auto& [name, absent] : kDefaults) {
    const Field field = body[name];
    // In ASCII, because some clients split a stream at Unicode's line separators too.
    json.key(name).raw(field ? field.json().dump(-1, ' ', true) : absent);
  }
  return members;
}

Outcome create_response(ApiRequest request, const ApiContext& context) {
  Body body(std::move(request.body), context);
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    body[name].unsupported(kStateless);
  }
  body["background"].unsupported("stream the response, or wait for it");

  ResponseForm form;
  form.settings = repeated_settings(body);
  form.stream = body["stream"].flag().value_or(false);
  form.summary = body["reasoning"]["summary"].view().value_or("none") != "none";

  Query query;
  read_sampling(body, query);
  query.generation.max_new_tokens = body["max_output_tokens"].integer(1);
  read_format(body["text"]["format"], query);
  read_logprobs(body, query, form);
  query.prompts.emplace_back(read_conversation(body, form.tools));

  body["store"].flag();
  body["metadata"].take_object();
  body["truncation"].one_of({"auto", "disabled"});
  body.ignore({"client_metadata", "max_tool_calls", "prompt_cache_key", "prompt_cache_options",
               "prompt_cache_retention", "safety_identifier", "service_tier", "stream_options",
               "user"});
  body.note_unknown_fields();
  const bool stream = form.stream;
  return Exchange{std::move(query), stream, make_responses_writer(context, std::move(form))};
}

constexpr std::array kResponsesRoutes{
    Route{"POST", "/v1/responses", create_response, openai_error_body}};

}  // namespace

std::span<const Route> responses_routes() { return kResponsesRoutes; }

}  // namespace strait::server
