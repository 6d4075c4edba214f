#include "server/api/choices_writer.h"

#include <utility>

#include "engine/text_model.h"
#include "server/api/stamps.h"

namespace strait::server {
namespace {

using Reason = event::Finished::Reason;

constexpr std::string_view kLastEvent = "data: [DONE]\n\n";

std::string_view finish_reason(Reason reason) {
  switch (reason) {
    case Reason::kStop:
      return "stop";
    case Reason::kToolCalls:
      return "tool_calls";
    case Reason::kLoop:
      return "repetition";
    case Reason::kMaxTokens:
    case Reason::kContextFull:
      break;
  }
  return "length";
}

void write_ending(JsonWriter& json, const event::Finished& finished) {
  json.field("finish_reason", finish_reason(finished.reason));
  json.key("stop_reason");
  if (finished.reason == Reason::kLoop) {
    json.value("repetition_detected");
  } else if (finished.stop_string) {
    json.value(*finished.stop_string);
  } else {
    json.value(finished.stop_token);
  }
}

bool has_output(const Transcript& run) {
  return !run.tokens.empty() || !run.parts.empty() || run.finished;
}

}  // namespace

ChoicesWriter::ChoicesWriter(std::string_view object, ReplyShape shape, const Query& query,
                             const ApiContext& context)
    : shape_(std::move(shape)),
      tokenizer_(context.model.tokenizer()),
      replies_each_(query.replies_each) {
  JsonWriter json(head_);
  json.field("id", shape_.id);
  json.field("object", object);
  json.field("created", unix_seconds());
  json.field("model", context.model_names.front());
}

// A choice's opening chunk waits for its first token, since clients time that by it.
bool ChoicesWriter::starts_chunk(const Choice& choice, const Event& event) {
  if (!has_output(choice.unsent)) {
    return choice.unsent.started && !std::holds_alternative<event::PromptToken>(event.what);
  }
  const auto* piece = std::get_if<ReplyPiece>(&event.what);
  return piece && piece->kind != choice.last_piece && !choice.unsent.parts.empty();
}

void ChoicesWriter::add(Choice& choice, const Event& event) {
  choice.unsent.add(event);
  if (const auto* piece = std::get_if<ReplyPiece>(&event.what)) {
    choice.last_piece = piece->kind;
  } else if (std::holds_alternative<event::ReplyToken>(event.what)) {
    ++choice.usage.reply;
  } else if (const auto* started = std::get_if<event::Started>(&event.what)) {
    choice.usage.prompt = std::ssize(*started->prompt);
    choice.usage.cached = started->cached_tokens;
  } else if (const auto* finished = std::get_if<event::Finished>(&event.what)) {
    choice.usage.reasoning = finished->reasoning_tokens;
  }
}

void ChoicesWriter::take(std::span<const Event> events, std::string& out) {
  for (const Event& event : events) {
    // The list grows only now, when the service has accepted the number of choices.
    while (std::ssize(choices_) <= event.choice) {
      choices_.push_back({.index = static_cast<int>(choices_.size())});
    }
    Choice& choice = choices_[event.choice];
    if (shape_.stream && starts_chunk(choice, event)) send_chunk(choice, out);
    add(choice, event);
  }
  if (!shape_.stream) return;
  for (const Event& event : events) {
    if (Choice& choice = choices_[event.choice]; has_output(choice.unsent)) send_chunk(choice, out);
  }
}

void ChoicesWriter::send_chunk(Choice& choice, std::string& out) const {
  Transcript& unsent = choice.unsent;
  const bool reports_tokens = !unsent.tokens.empty() && (shape_.logprobs || shape_.token_ids);
  if (!unsent.finished && !reports_tokens && !has_news(unsent)) return;
  append_event(out, "", [&](JsonWriter& json) {
    json.raw(head_);
    json.key("choices").array([&] { write_choice(json, choice); });
    if (unsent.started) write_opening(json, unsent);
    if (shape_.running_usage) write_usage(json, choice.usage);
  });
  unsent = {};
}

void ChoicesWriter::write_choice(JsonWriter& json, Choice& choice) const {
  const Transcript& unsent = choice.unsent;
  json.object([&] {
    json.field("index", choice.index);
    write_text(json, choice);
    if (unsent.finished) {
      write_ending(json, *unsent.finished);
    } else {
      json.raw(R"("finish_reason":null)");
    }
    if (!shape_.token_ids) return;
    json.key("token_ids").array([&] {
      for (const event::Token& token : unsent.tokens) json.value(token.id);
    });
  });
}

void ChoicesWriter::write_prompt(JsonWriter& json, const Transcript& first) const {
  if (shape_.token_ids) json.field("prompt_token_ids", *first.started->prompt);
  if (shape_.prompt_logprobs) {
    logprob_writer(*shape_.prompt_logprobs)
        .write_maps(json.key("prompt_logprobs"), first.prompt_tokens);
  }
}

// A prompt counts once, however many replies it has.
ChoicesWriter::Usage ChoicesWriter::total_usage() const {
  Usage total;
  for (const Choice& choice : choices_) {
    total.reply += choice.usage.reply;
    total.reasoning += choice.usage.reasoning;
    if (choice.index % replies_each_ != 0) continue;
    total.prompt += choice.usage.prompt;
    total.cached += choice.usage.cached;
  }
  return total;
}

void ChoicesWriter::write_usage(JsonWriter& json, const Usage& usage) {
  json.key("usage").object([&] {
    json.field("prompt_tokens", usage.prompt);
    json.field("completion_tokens", usage.reply);
    json.field("total_tokens", usage.prompt + usage.reply);
    json.key("prompt_tokens_details").object([&] { json.field("cached_tokens", usage.cached); });
    json.key("completion_tokens_details").object([&] {
      json.field("reasoning_tokens", usage.reasoning);
    });
  });
}

void ChoicesWriter::finish(std::string& out) {
  if (shape_.stream) {
    if (shape_.final_usage) {
      append_event(out, "", [&](JsonWriter& json) {
        json.raw(head_);
        json.raw(R"("choices":[])");
        write_usage(json, total_usage());
      });
    }
    out += kLastEvent;
    return;
  }
  append_object(out, [&](JsonWriter& json) {
    json.raw(head_);
    json.key("choices").array([&] {
      for (Choice& choice : choices_) write_choice(json, choice);
    });
    write_usage(json, total_usage());
    write_opening(json, choices_.front().unsent);
  });
}

void ChoicesWriter::keep_alive(std::string& out) { out += kKeepAliveEvent; }

void ChoicesWriter::fail(const Refusal& refusal, std::string& out) {
  out.append("data: ").append(openai_error_body(refusal)).append("\n\n").append(kLastEvent);
}

}  // namespace strait::server
