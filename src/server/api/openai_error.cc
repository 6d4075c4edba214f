#include "server/api.h"
#include "server/api/json_writer.h"

namespace strait::server {
namespace {

using Kind = Refusal::Kind;

std::string_view error_type(Kind kind) {
  if (kind == Kind::kUnauthorised) return "authentication_error";
  if (kind == Kind::kForbidden) return "permission_error";
  if (kind == Kind::kQueueFull) return "rate_limit_error";
  return http_status(kind) < 500 ? "invalid_request_error" : "server_error";
}

std::optional<std::string_view> error_code(const Refusal& refusal) {
  switch (refusal.kind()) {
    case Kind::kPromptTooLong:
      return "context_length_exceeded";
    case Kind::kUnauthorised:
      return "invalid_api_key";
    case Kind::kNotFound:
      return refusal.field() == "model" ? "model_not_found" : "not_found";
    case Kind::kTooLarge:
      return "request_too_large";
    case Kind::kQueueFull:
      return "rate_limit_exceeded";
    default:
      return std::nullopt;
  }
}

}  // namespace

std::string openai_error_body(const Refusal& refusal) {
  return json_object([&](JsonWriter& json) {
    json.key("error").object([&] {
      json.field("message", refusal.what());
      json.field("type", error_type(refusal.kind()));
      json.field("param", refusal.field().empty() ? std::nullopt : std::optional(refusal.field()));
      json.field("code", error_code(refusal));
    });
  });
}

}  // namespace strait::server
