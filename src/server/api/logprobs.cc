#include "server/api/logprobs.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "text/unicode.h"

namespace strait::server {
namespace {

// JSON has no infinity; this is what OpenAI sends in its place.
constexpr float kLeastLogprob = -9999;

float finite(float logprob) { return logprob > kLeastLogprob ? logprob : kLeastLogprob; }

std::span<const TokenLogprob> likeliest(const event::Token& token, size_t count) {
  return std::span(token.top).first(std::min(count, token.top.size()));
}

std::string id_name(int32_t id) { return fmt::format("token_id:{}", id); }

bool is_utf8(std::string_view text) {
  for (size_t offset = 0; offset < text.size();) {
    const CodePoint point = code_point_at(text, offset);
    if (point.value < 0) return false;
    offset += point.length;
  }
  return true;
}

// These names are keys of a map, so two tokens may not share one.
std::string distinct_name(const LogprobWriter& style, int32_t id) {
  const std::string_view bytes = style.tokenizer.token_bytes(id);
  if (style.as_ids || bytes.empty()) return id_name(id);
  if (is_utf8(bytes)) return std::string(bytes);
  std::string name = "bytes:";
  for (const unsigned char byte : bytes)
    fmt::format_to(std::back_inserter(name), "\\x{:02x}", byte);
  return name;
}

void write_token(JsonWriter& json, const LogprobWriter& style, int32_t id, float logprob) {
  const std::string_view bytes = style.tokenizer.token_bytes(id);
  style.as_ids ? json.field("token", id_name(id)) : json.field("token", bytes);
  json.field("logprob", finite(logprob));
  json.key("bytes").array([&] {
    for (const unsigned char byte : bytes) json.value(byte);
  });
}

void write_named_top(JsonWriter& json, const LogprobWriter& style, const event::Token& token) {
  json.object([&] {
    json.field(distinct_name(style, token.id), finite(token.logprob));
    for (const TokenLogprob& other : likeliest(token, style.top)) {
      if (other.token != token.id) {
        json.field(distinct_name(style, other.token), finite(other.logprob));
      }
    }
  });
}

}  // namespace

void LogprobWriter::write_list(JsonWriter& json, std::span<const event::Token> tokens) const {
  json.array([&] {
    for (const event::Token& token : tokens) {
      json.object([&] {
        write_token(json, *this, token.id, token.logprob);
        json.key("top_logprobs").array([&] {
          for (const TokenLogprob& other : likeliest(token, top)) {
            json.object([&] { write_token(json, *this, other.token, other.logprob); });
          }
        });
      });
    }
  });
}

void LogprobWriter::write_columns(JsonWriter& json, std::optional<int32_t> first,
                                  std::span<const event::Token> echoed,
                                  std::span<const event::Token> tokens, bool skip_special,
                                  int64_t& offset) const {
  const auto write_offset = [&](int32_t id, bool in_text) {
    json.value(offset);
    const std::string_view bytes = tokenizer.token_bytes(id);
    if (in_text) offset += std::ssize(bytes) - std::ranges::count_if(bytes, is_continuation_byte);
  };
  const auto write_column = [&](std::string_view name, const auto& head, const auto& write) {
    json.key(name).array([&] {
      if (first) json.value(head);
      std::ranges::for_each(echoed, write);
      std::ranges::for_each(tokens, write);
    });
  };
  json.object([&] {
    write_column("tokens", first ? distinct_name(*this, *first) : "",
                 [&](const event::Token& token) { json.value(distinct_name(*this, token.id)); });
    write_column("token_logprobs", nullptr,
                 [&](const event::Token& token) { json.value(finite(token.logprob)); });
    write_column("top_logprobs", nullptr,
                 [&](const event::Token& token) { write_named_top(json, *this, token); });
    json.key("text_offset").array([&] {
      if (first) write_offset(*first, true);
      for (const event::Token& token : echoed) write_offset(token.id, true);
      for (const event::Token& token : tokens) {
        write_offset(token.id, !skip_special || !tokenizer.is_special(token.id));
      }
    });
  });
}

void LogprobWriter::write_maps(JsonWriter& json, std::span<const event::Token> tokens) const {
  const auto write_entry = [&](int32_t id, float logprob, int rank) {
    json.key(fmt::format_int(id).c_str()).object([&] {
      json.field("logprob", finite(logprob));
      json.field("rank", rank);
      json.field("decoded_token", tokenizer.token_bytes(id));
    });
  };
  json.array([&] {
    json.value(nullptr);
    for (const event::Token& token : tokens) {
      json.object([&] {
        write_entry(token.id, token.logprob, token.rank);
        int rank = 0;
        for (const TokenLogprob& other : likeliest(token, top)) {
          ++rank;
          if (other.token != token.id) write_entry(other.token, other.logprob, rank);
        }
      });
    }
  });
}

}  // namespace strait::server
