#include "server/api/openai_writers.h"

#include <algorithm>
#include <utility>

#include "server/api/stamps.h"

namespace strait::server {
namespace {

using Part = Transcript::Part;

// vLLM's clients read the first name, and those of other servers the second.
void write_reasoning(JsonWriter& json, std::optional<std::string_view> text) {
  json.field("reasoning", text);
  json.field("reasoning_content", text);
}

// A call that goes on from an earlier chunk has only its arguments.
void write_call(JsonWriter& json, const Part& call) {
  if (!call.name.empty()) {
    json.field("id", random_id("call_"));
    json.field("type", "function");
  }
  json.key("function").object([&] {
    if (!call.name.empty()) json.field("name", call.name);
    json.field("arguments", call.text);
  });
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(std::string_view object, ReplyShape shape, ChatShape chat, const Query& query,
             const ApiContext& context)
      : ChoicesWriter(object, std::move(shape), query, context),
        chat_(std::move(chat)),
        prompt_text_(query.report_prompt_text) {}

 private:
  bool shows(const Part& part) const {
    if (part.kind == Part::Kind::kReasoning) return chat_.reasoning;
    return !part.text.empty() || !part.name.empty();
  }

  bool has_news(const Transcript& unsent) const override {
    return unsent.started ||
           std::ranges::any_of(unsent.parts, [&](const Part& part) { return shows(part); });
  }

  void write_text(JsonWriter& json, Choice& choice) const override {
    if (shape().stream) {
      json.key("delta").object([&] { write_delta(json, choice); });
    } else {
      json.key("message").object([&] { write_message(json, choice.unsent); });
    }
    json.key("logprobs");
    if (!shape().logprobs || choice.unsent.tokens.empty()) return json.value(nullptr);
    json.object([&] {
      logprob_writer(*shape().logprobs).write_list(json.key("content"), choice.unsent.tokens);
    });
  }

  void write_delta(JsonWriter& json, Choice& choice) const {
    if (choice.unsent.started) {
      json.field("role", "assistant");
      json.field("content", chat_.echo);
    }
    for (const Part& part : choice.unsent.parts) {
      if (!shows(part)) continue;
      if (part.kind == Part::Kind::kReasoning) {
        write_reasoning(json, part.text);
      } else if (part.kind == Part::Kind::kAnswer) {
        json.field("content", part.text);
      } else {
        if (!part.name.empty()) ++choice.calls_sent;
        json.key("tool_calls").array([&] {
          json.object([&] {
            json.field("index", choice.calls_sent - 1);
            write_call(json, part);
          });
        });
      }
    }
  }

  // A call that was cut off is left out, since many clients run whatever is listed.
  void write_message(JsonWriter& json, const Transcript& reply) const {
    const bool calls = std::ranges::any_of(reply.parts, &Part::ended);
    const std::string answer = chat_.echo + reply.text(Part::Kind::kAnswer);
    const std::string reasoning = chat_.reasoning ? reply.text(Part::Kind::kReasoning) : "";
    json.field("role", "assistant");
    calls&& answer.empty() ? json.field("content", nullptr) : json.field("content", answer);
    reasoning.empty() ? write_reasoning(json, std::nullopt) : write_reasoning(json, reasoning);
    if (!calls) return;
    json.key("tool_calls").array([&] {
      for (const Part& part : reply.parts) {
        if (part.ended) json.object([&] { write_call(json, part); });
      }
    });
  }

  void write_opening(JsonWriter& json, const Transcript& first) const override {
    write_prompt(json, first);
    if (prompt_text_) json.field("prompt_text", first.started->prompt_text);
  }

  ChatShape chat_;
  bool prompt_text_;
};

class CompletionWriter final : public ChoicesWriter {
 public:
  CompletionWriter(ReplyShape shape, bool echo, const Query& query, const ApiContext& context)
      : ChoicesWriter("text_completion", std::move(shape), query, context),
        echo_(echo),
        skip_special_(query.skip_special_tokens) {}

 private:
  // A token without text gets a chunk too, as load generators count them.
  bool has_news(const Transcript& unsent) const override {
    return !unsent.tokens.empty() || !unsent.parts.empty();
  }

  void write_text(JsonWriter& json, Choice& choice) const override {
    const Transcript& unsent = choice.unsent;
    const bool echo = echo_ && unsent.started;
    std::string text = unsent.text(Part::Kind::kAnswer);
    if (echo) text.insert(0, unsent.started->prompt_text);
    json.field("text", text);
    if (unsent.started) write_prompt(json, unsent);

    json.key("logprobs");
    if (!shape().logprobs) return json.value(nullptr);
    std::optional<int32_t> first;
    std::span<const event::Token> echoed;
    if (echo) {
      first = unsent.started->prompt->front();
      echoed = unsent.prompt_tokens;
    }
    logprob_writer(*shape().logprobs)
        .write_columns(json, first, echoed, unsent.tokens, skip_special_, choice.characters_sent);
  }

  bool echo_;
  bool skip_special_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_chat_writer(ReplyShape shape, ChatShape chat, const Query& query,
                                              const ApiContext& context) {
  const std::string_view object = shape.stream ? "chat.completion.chunk" : "chat.completion";
  return std::make_unique<ChatWriter>(object, std::move(shape), std::move(chat), query, context);
}

std::unique_ptr<ReplyWriter> make_completion_writer(ReplyShape shape, bool echo, const Query& query,
                                                    const ApiContext& context) {
  return std::make_unique<CompletionWriter>(std::move(shape), echo, query, context);
}

}  // namespace strait::server
