#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "plan/sampling.h"
#include "text/reply_piece.h"

// The one stream that every API and command reads. Each choice has a Started, any PromptTokens,
// then ReplyTokens, each followed by the ReplyPieces that it completes, and last a Finished.
// The events of different choices interleave.
namespace strait::event {

struct Started {
  std::shared_ptr<const std::vector<int32_t>> prompt;
  std::string prompt_text;  // if the query asks for it
  int cached_tokens = 0;
  std::chrono::steady_clock::time_point time;  // when its first step began
};

// Log-probabilities are the model's own, before biases, penalties, temperature and filters.
struct Token {
  int32_t id = 0;
  float logprob = 0;
  int rank = 0;                   // from 1; 0 unless `top` was asked for
  std::vector<TokenLogprob> top;  // likeliest first
};
struct PromptToken : Token {};  // each after the prompt's first
struct ReplyToken : Token {};   // the end token too

struct Finished {
  enum class Reason : uint8_t {
    kStop,       // an end token or a stop string
    kToolCalls,  // the same, after at least one whole call and no broken one
    kMaxTokens,
    kContextFull,
    kLoop,
  };

  Reason reason = Reason::kStop;
  std::optional<std::string> stop_string;
  std::optional<int32_t> stop_token;  // if it is one of the query's own
  int reply_tokens = 0;
  int reasoning_tokens = 0;  // among them
};

}  // namespace strait::event

namespace strait {

struct Event {
  int choice = 0;
  std::variant<event::Started, event::PromptToken, event::ReplyToken, ReplyPiece, event::Finished>
      what;
};

}  // namespace strait
