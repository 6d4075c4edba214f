#include "server/api/completions.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "server/api/chat_messages.h"
#include "server/api/common_fields.h"
#include "server/api/openai_writers.h"
#include "server/api/stamps.h"

namespace strait::server {
namespace {

constexpr int kDefaultCompletionTokens = 16;
constexpr size_t kMaxRequestIdBytes = 256;  // every chunk repeats it

void read_response_format(const Field& format, Query& query) {
  if (!format) return;
  const auto type = format["type"].required().one_of({"text", "json_object", "json_schema"});
  if (type == "json_schema") {
    set_schema(format["json_schema"].required()["schema"].required(), query);
  } else if (type == "json_object") {
    // llama.cpp's clients put a schema here.
    const Field schema = format["schema"];
    schema ? set_schema(schema, query) : set_format(format, AnswerFormat::Kind::kJsonObject, query);
  }
}

std::string read_id(const Field& field, std::string_view prefix) {
  const std::string_view id = field.view().value_or("");
  if (id.size() > kMaxRequestIdBytes) {
    field.refuse(fmt::format("is too long; give at most {} bytes", kMaxRequestIdBytes));
  }
  return id.empty() ? random_id(prefix) : fmt::format("{}{}", prefix, id);
}

// The fields that chats and completions share.
ReplyShape read_common(Body& body, std::string_view id_prefix, Query& query) {
  read_sampling(body, query);
  read_response_format(body["response_format"], query);
  query.replies_each = body["n"].integer(1).value_or(1);
  if (const Field best = body["best_of"]; best.integer(1) > query.replies_each) {
    best.refuse("is above n, and choosing among replies is not supported; leave it out");
  }
  body["prompt_embeds"].unsupported("send text or token ids");
  body.ignore({"user", "session_id", "stream_interval", "vllm_xargs"});

  ReplyShape shape;
  shape.id = read_id(body["request_id"], id_prefix);
  shape.stream = body["stream"].flag().value_or(false);
  const Field options = body["stream_options"];
  shape.final_usage = options["include_usage"].flag().value_or(false);
  shape.running_usage = options["continuous_usage_stats"].flag().value_or(false);
  shape.token_ids = body["return_token_ids"].flag().value_or(false);
  shape.tokens_as_ids = body["return_tokens_as_token_ids"].flag().value_or(false);
  shape.prompt_logprobs = body["prompt_logprobs"].integer(0, kMaxTopLogprobs);
  query.prompt_logprobs = shape.prompt_logprobs;
  return shape;
}

std::optional<int> read_chat_logprobs(Body& body) {
  const Field top = body["top_logprobs"];
  const int count = top.integer(0, kMaxTopLogprobs).value_or(0);
  if (body["logprobs"].flag().value_or(false)) return count;
  if (count > 0) top.refuse("has no effect alone; set logprobs to true");
  return std::nullopt;
}

void refuse_hosted_features(Body& body) {
  for (const Field& modality : body["modalities"].items()) modality.one_of({"text"});
  body["audio"].unsupported("ask for text only");
  for (const char* name : {"web_search_options", "moderation"}) {
    if (const Field field = body[name]) field.refuse("is not supported; leave it out");
  }
  if (const Field verbosity = body["verbosity"]; verbosity.view().value_or("medium") != "medium") {
    verbosity.unsupported("say in the prompt how long the answer should be");
  }
  body.ignore({"metadata", "prediction", "prompt_cache_key", "prompt_cache_options",
               "prompt_cache_retention", "safety_identifier", "service_tier", "store"});
}

std::vector<Prompt> read_prompts(Body& body) {
  const bool add_special_tokens = body["add_special_tokens"].flag().value_or(true);
  const Field field = body["prompt"].required();
  const bool several = field.is_list() && !field.json().empty() && !field.json()[0].is_number();
  std::vector<Prompt> prompts;
  for (const Field& prompt : several ? field.items() : std::vector{field}) {
    if (prompt.is_string()) {
      prompts.emplace_back(TextPrompt{*prompt.take_string(), add_special_tokens});
    } else if (prompt.is_list() && !prompt.json().empty()) {
      prompts.emplace_back(prompt.token_ids());
    } else {
      prompt.expect("a string or a list of token ids");
    }
  }
  return prompts;
}

}  // namespace

Outcome handle_chat(ApiRequest request, const ApiContext& context) {
  Body body(std::move(request.body), context);
  Query query;
  ReplyShape shape = read_common(body, "chatcmpl-", query);
  refuse_hosted_features(body);
  shape.logprobs = read_chat_logprobs(body);
  query.top_logprobs = shape.logprobs.value_or(0);
  query.report_prompt_text = body["return_prompt_text"].flag().value_or(false);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const auto limit = body[name].integer(1)) query.generation.max_new_tokens = limit;
  }

  Conversation conversation = read_chat(body);
  ChatShape chat{.reasoning = body["include_reasoning"].flag().value_or(true)};
  if (const Json& last = conversation.messages.back();
      body["echo"].flag().value_or(false) && last["role"] == "assistant") {
    chat.echo = last["content"];
  }
  query.prompts.emplace_back(std::move(conversation));
  body.note_unknown_fields();

  const bool stream = shape.stream;
  auto writer = make_chat_writer(std::move(shape), std::move(chat), query, context);
  return Exchange{std::move(query), stream, std::move(writer)};
}

Outcome handle_completion(ApiRequest request, const ApiContext& context) {
  Body body(std::move(request.body), context);
  Query query;
  ReplyShape shape = read_common(body, "cmpl-", query);
  body["suffix"].unsupported("put the model's fill-in-the-middle tokens in the prompt");
  query.prompts = read_prompts(body);
  query.generation.max_new_tokens =
      body["max_tokens"].integer(0).value_or(kDefaultCompletionTokens);
  shape.logprobs = body["logprobs"].integer(0, kMaxTopLogprobs);
  query.top_logprobs = shape.logprobs.value_or(0);

  const bool echo = body["echo"].flag().value_or(false);
  query.report_prompt_text = echo;
  if (echo) query.prompt_logprobs = std::max(query.prompt_logprobs, shape.logprobs);
  body.note_unknown_fields();

  const bool stream = shape.stream;
  auto writer = make_completion_writer(std::move(shape), echo, query, context);
  return Exchange{std::move(query), stream, std::move(writer)};
}

}  // namespace strait::server
