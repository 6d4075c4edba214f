#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/refusal.h"
#include "engine/event.h"
#include "engine/query.h"

// What the HTTP server and the adapters know of each other. An adapter sees no socket, and the
// server no API's fields.
namespace strait {
class TextModel;
}

namespace strait::server {

// It outlives every request.
struct ApiContext {
  const TextModel& model;
  std::vector<std::string> model_names;  // the first is the one that replies name
  int context = 0;
  std::function<void(std::string_view)> notice;  // logs a line, once for each text; any thread
  bool refuses_unknown_fields = false;           // in place of a notice
};

// Writes one response from a query's events. Each function appends to `out`: server-sent events if
// the response is streamed, and otherwise nothing until finish() gives the JSON body.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // The events that one poll gave, which may share a chunk.
  virtual void take(std::span<const Event> events, std::string& out) = 0;
  virtual void finish(std::string& out) = 0;

  // These two are only for streams: a sign of life during a long wait, and an end in failure.
  virtual void keep_alive(std::string& out) = 0;
  virtual void fail(const Refusal& refusal, std::string& out) = 0;
};

struct Exchange {
  Query query;
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
};

// A JSON body, or a query whose replies make one.
using Outcome = std::variant<std::string, Exchange>;

struct ApiRequest {
  Json body;              // an object within the limits on size, depth and keys; null for a GET
  std::string_view rest;  // of the path, decoded, if the route ends in a slash
};

struct Route {
  std::string_view method;
  std::string_view path;
  // Runs on a worker thread, and throws to refuse.
  Outcome (*handle)(ApiRequest request, const ApiContext& context);
  std::string (*error_body)(const Refusal& refusal);
};

std::span<const Route> openai_routes();     // chat, completions, models, tokenize, detokenize
std::span<const Route> responses_routes();  // /v1/responses
std::span<const Route> anthropic_routes();  // /v1/messages and its token count

// Also for requests that match no route.
std::string openai_error_body(const Refusal& refusal);

constexpr int http_status(Refusal::Kind kind) {
  switch (kind) {
    case Refusal::Kind::kInvalid:
    case Refusal::Kind::kPromptTooLong:
      return 400;
    case Refusal::Kind::kUnauthorised:
      return 401;
    case Refusal::Kind::kForbidden:
      return 403;
    case Refusal::Kind::kNotFound:
      return 404;
    case Refusal::Kind::kWrongMethod:
      return 405;
    case Refusal::Kind::kTooLarge:
      return 413;
    case Refusal::Kind::kQueueFull:
      return 429;
    case Refusal::Kind::kUnavailable:
      return 503;
    case Refusal::Kind::kInternal:
      break;
  }
  return 500;
}

}  // namespace strait::server
