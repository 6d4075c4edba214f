// The table of routes, and the handlers that need no generation.

#include <fmt/format.h>

#include <array>
#include <utility>

#include "engine/text_model.h"
#include "server/api/chat_messages.h"
#include "server/api/completions.h"
#include "server/api/json_writer.h"
#include "server/api/stamps.h"

namespace strait::server {
namespace {

void write_model(JsonWriter& json, std::string_view name, const ApiContext& context) {
  static const int64_t created = unix_seconds();
  json.field("id", name);
  json.field("object", "model");
  json.field("created", created);
  json.field("owned_by", "strait");
  json.field("root", context.model_names.front());
  json.field("parent", nullptr);
  json.field("max_model_len", context.context);
}

// NOLINTBEGIN(performance-unnecessary-value-param): a route's handler has this signature.
Outcome list_models(ApiRequest /*request*/, const ApiContext& context) {
  return json_object([&](JsonWriter& json) {
    json.field("object", "list");
    json.key("data").array([&] {
      for (const std::string& name : context.model_names) {
        json.object([&] { write_model(json, name, context); });
      }
    });
  });
}

Outcome show_model(ApiRequest request, const ApiContext& context) {
  if (request.rest.empty()) return list_models({}, context);
  check_model_name(request.rest, context);
  return json_object([&](JsonWriter& json) { write_model(json, request.rest, context); });
}
// NOLINTEND(performance-unnecessary-value-param)

Prompt read_prompt(Body& body) {
  const Field prompt = body["prompt"];
  if (body["messages"]) {
    if (prompt) prompt.refuse("and messages are both given; keep one");
    return read_chat(body);
  }
  if (!prompt) prompt.expect("a prompt or messages");
  return TextPrompt{*prompt.take_string(), body["add_special_tokens"].flag().value_or(true)};
}

Outcome tokenize(ApiRequest request, const ApiContext& context) {
  Body body(std::move(request.body), context);
  const bool with_strings = body["return_token_strs"].flag().value_or(false);
  const std::vector<int32_t> ids = context.model.encode(read_prompt(body)).ids;
  body.note_unknown_fields();
  return json_object([&](JsonWriter& json) {
    json.field("count", ids.size());
    json.field("max_model_len", context.context);
    json.field("tokens", ids);
    json.key("token_strs");
    if (!with_strings) return json.value(nullptr);
    json.array([&] {
      for (const int32_t id : ids) json.value(context.model.tokenizer().token_name(id));
    });
  });
}

Outcome detokenize(ApiRequest request, const ApiContext& context) {
  Body body(std::move(request.body), context);
  const Tokenizer& tokenizer = context.model.tokenizer();
  const Field tokens = body["tokens"].required();
  const std::vector<int32_t> ids = tokens.token_ids();
  for (const int32_t id : ids) {
    if (id >= tokenizer.size()) {
      tokens.refuse(fmt::format("has {}, which is not in the vocabulary; use ids from 0 to {}", id,
                                tokenizer.size() - 1));
    }
  }
  body.note_unknown_fields();
  return json_object([&](JsonWriter& json) {
    json.field("prompt", tokenizer.decode(ids, /*skip_special=*/false));
  });
}

constexpr std::array kRoutes{
    Route{"POST", "/v1/chat/completions", handle_chat, openai_error_body},
    Route{"POST", "/v1/completions", handle_completion, openai_error_body},
    Route{"GET", "/v1/models", list_models, openai_error_body},
    Route{"GET", "/v1/models/", show_model, openai_error_body},
    Route{"POST", "/tokenize", tokenize, openai_error_body},
    Route{"POST", "/detokenize", detokenize, openai_error_body},
};

}  // namespace

std::span<const Route> openai_routes() { return kRoutes; }

}  // namespace strait::server
