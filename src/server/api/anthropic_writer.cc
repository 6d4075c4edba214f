#include "server/api/anthropic_writer.h"

#include <utility>

#include "server/api/json_writer.h"
#include "server/api/part_writer.h"
#include "server/api/stamps.h"

namespace strait::server {
namespace {

using Reason = event::Finished::Reason;

// Clients drop a thinking block that has no signature. Nothing checks it when it comes back.
constexpr std::string_view kSignature = "c3RyYWl0";

std::string_view error_type(Refusal::Kind kind) {
  switch (kind) {
    case Refusal::Kind::kUnauthorised:
      return "authentication_error";
    case Refusal::Kind::kForbidden:
      return "permission_error";
    case Refusal::Kind::kNotFound:
      return "not_found_error";
    case Refusal::Kind::kTooLarge:
      return "request_too_large";
    case Refusal::Kind::kQueueFull:
      return "rate_limit_error";
    case Refusal::Kind::kUnavailable:
      return "overloaded_error";
    case Refusal::Kind::kInternal:
      return "api_error";
    default:
      return "invalid_request_error";
  }
}

void write_error(JsonWriter& json, const Refusal& refusal) {
  json.key("error").object([&] {
    json.field("type", error_type(refusal.kind()));
    json.field("message", refusal.what());
  });
}

std::string_view stop_reason(const event::Finished& finished) {
  switch (finished.reason) {
    case Reason::kStop:
      return finished.stop_string ? "stop_sequence" : "end_turn";
    case Reason::kToolCalls:
      return "tool_use";
    case Reason::kContextFull:
      return "model_context_window_exceeded";
    case Reason::kMaxTokens:
    case Reason::kLoop:
      break;
  }
  return "max_tokens";
}

class AnthropicWriter final : public PartWriter {
 public:
  AnthropicWriter(const ApiContext& context, bool stream)
      : model_(context.model_names.front()), stream_(stream) {}

  void finish(std::string& out) override {
    const event::Finished& finished = *reply().finished;
    if (!stream_) {
      return append_object(out, [&](JsonWriter& json) { write_message(json, &finished); });
    }
    send(out, "message_delta", [&](JsonWriter& json) {
      json.key("delta").object([&] { write_stop(json, &finished); });
      write_usage(json, &finished);
    });
    send(out, "message_stop", [](JsonWriter&) {});
  }

  void keep_alive(std::string& out) override {
    send(out, "ping", [](JsonWriter&) {});
  }

  void fail(const Refusal& refusal, std::string& out) override {
    send(out, "error", [&](JsonWriter& json) { write_error(json, refusal); });
  }

 private:
  void begin(std::string& out) override {
    if (std::exchange(begun_, true)) return;
    send(out, "message_start", [&](JsonWriter& json) {
      json.key("message").object([&] { write_message(json, nullptr); });
    });
  }

  void open(size_t part, std::string& out) override {
    send(out, "content_block_start", [&](JsonWriter& json) {
      json.field("index", part);
      json.key("content_block").object([&] { write_block(json, reply().parts[part], false); });
    });
  }

  void extend(size_t part, std::string_view text, std::string& out) override {
    switch (reply().parts[part].kind) {
      case Part::Kind::kReasoning:
        return send_delta(out, part, "thinking_delta", "thinking", text);
      case Part::Kind::kAnswer:
        return send_delta(out, part, "text_delta", "text", text);
      case Part::Kind::kCall:
        return send_delta(out, part, "input_json_delta", "partial_json", text);
    }
  }

  void close(size_t part, std::string& out) override {
    if (reply().parts[part].kind == Part::Kind::kReasoning) {
      send_delta(out, part, "signature_delta", "signature", kSignature);
    }
    send(out, "content_block_stop", [&](JsonWriter& json) { json.field("index", part); });
  }

  void send(std::string& out, std::string_view type, auto&& write_members) const {
    if (!stream_) return;
    append_event(out, type, [&](JsonWriter& json) {
      json.field("type", type);
      write_members(json);
    });
  }

  void send_delta(std::string& out, size_t part, std::string_view type, std::string_view key,
                  std::string_view text) const {
    send(out, "content_block_delta", [&](JsonWriter& json) {
      json.field("index", part);
      json.key("delta").object([&] {
        json.field("type", type);
        json.field(key, text);
      });
    });
  }

  // In these, a null `finished` gives the message as a stream opens it.
  void write_message(JsonWriter& json, const event::Finished* finished) const {
    json.field("id", random_id("msg_"));
    json.field("type", "message");
    json.field("role", "assistant");
    json.field("model", model_);
    json.key("content").array([&] {
      if (!finished) return;
      for (const Part& part : reply().parts) {
        if (part.kind == Part::Kind::kCall && !part.ended) continue;
        json.object([&] { write_block(json, part, true); });
      }
    });
    write_stop(json, finished);
    write_usage(json, finished);
  }

  static void write_stop(JsonWriter& json, const event::Finished* finished) {
    json.field("stop_reason", finished ? std::optional(stop_reason(*finished)) : std::nullopt);
    const bool stopped = finished && finished->reason == Reason::kStop;
    json.field("stop_sequence", stopped ? finished->stop_string : std::nullopt);
  }

  void write_usage(JsonWriter& json, const event::Finished* finished) const {
    const event::Started& started = *reply().started;
    json.key("usage").object([&] {
      json.field("input_tokens", started.prompt->size() - started.cached_tokens);
      json.field("cache_creation_input_tokens", 0);
      json.field("cache_read_input_tokens", started.cached_tokens);
      json.field("output_tokens", finished ? finished->reply_tokens : 0);
      if (!finished) return;
      json.key("output_tokens_details").object([&] {
        json.field("thinking_tokens", finished->reasoning_tokens);
      });
    });
  }

  static void write_block(JsonWriter& json, const Part& part, bool filled) {
    const std::string_view text = filled ? std::string_view(part.text) : "";
    switch (part.kind) {
      case Part::Kind::kReasoning:
        json.field("type", "thinking");
        json.field("thinking", text);
        json.field("signature", filled ? kSignature : "");
        break;
      case Part::Kind::kAnswer:
        json.field("type", "text");
        json.field("text", text);
        break;
      case Part::Kind::kCall:
        json.field("type", "tool_use");
        json.field("id", random_id("toolu_"));
        json.field("name", part.name);
        json.key("input").raw(filled ? text : "{}");
        break;
    }
  }

  std::string_view model_;
  bool stream_;
  bool begun_ = false;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_anthropic_writer(const ApiContext& context, bool stream) {
  return std::make_unique<AnthropicWriter>(context, stream);
}

std::string anthropic_error_body(const Refusal& refusal) {
  return json_object([&](JsonWriter& json) {
    json.field("type", "error");
    write_error(json, refusal);
  });
}

}  // namespace strait::server
