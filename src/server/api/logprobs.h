#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/event.h"
#include "server/api/json_writer.h"
#include "text/tokenizer.h"

namespace strait::server {

// Writes log-probabilities in the three shapes that clients know. Each function writes one value.
struct LogprobWriter {
  // [{"token", "logprob", "bytes", "top_logprobs"}], as chats have them.
  void write_list(JsonWriter& json, std::span<const event::Token> tokens) const;

  // A completion's four columns. `first` is the prompt's first token if it is echoed, which has no
  // probability; `echoed` are the rest. `offset` counts the characters of the text so far.
  void write_columns(JsonWriter& json, std::optional<int32_t> first,
                     std::span<const event::Token> echoed, std::span<const event::Token> tokens,
                     bool skip_special, int64_t& offset) const;

  // vLLM's prompt_logprobs: null, then a map from ids for each further token.
  void write_maps(JsonWriter& json, std::span<const event::Token> tokens) const;

  const Tokenizer& tokenizer;
  int top = 0;          // how many of the likeliest tokens to show
  bool as_ids = false;  // names tokens "token_id:N"
};

}  // namespace strait::server
