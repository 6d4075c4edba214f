#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/generation_config.h"
#include "engine/loop_detector.h"
#include "plan/sampling.h"
#include "text/constraints.h"
#include "text/conversation.h"

namespace strait {

// Text to continue as it stands. Control tokens in it count.
struct TextPrompt {
  std::string text;
  bool add_special_tokens = true;
};

using Prompt = std::variant<Conversation, TextPrompt, std::vector<int32_t>>;

// Of one query. Past them it is refused.
inline constexpr int kMaxRepliesEach = 256;
inline constexpr int kMaxReplies = 4096;                      // to all its prompts together
inline constexpr int64_t kMaxQueryTokens = int64_t{1} << 26;  // a prompt counts for each reply
inline constexpr size_t kMaxStops = 64;
inline constexpr size_t kMaxStopBytes = 1024;
inline constexpr size_t kMaxStopTokens = 256;
inline constexpr size_t kMaxQueryBiases = 1024;
inline constexpr int kMaxLoopPattern = 1024;
inline constexpr int64_t kMaxPromptLogprobs = int64_t{1} << 23;  // the likeliest tokens' included

// The one request that every API and command makes. The model's defaults fill in what it leaves
// out.
struct Query {
  std::vector<Prompt> prompts;
  int replies_each = 1;                       // reply r to prompt p is choice p * replies_each + r
  std::optional<int> truncate_prompt_tokens;  // keeps the last so many; -1 is as many as fit

  GenerationConfig generation;  // its stop_tokens add to the model's; max_new_tokens may be 0
  std::optional<uint64_t> seed;
  std::vector<TokenBias> biases;
  Constraints constraints;

  std::vector<std::string> stops;
  bool include_stop = false;  // in the answer
  int min_tokens = 0;
  bool ignore_eos = false;
  bool skip_special_tokens = true;
  LoopDetection loop_detection;

  // How many of the likeliest tokens come with each token of the reply, and of the prompt. The
  // prompt's tokens are reported only if the second is set.
  int top_logprobs = 0;
  std::optional<int> prompt_logprobs;
  bool report_prompt_text = false;

  int priority = 0;  // lower runs sooner
  std::string cache_salt;
};

// Whether preparing it involves a grammar, which may take seconds to compile.
bool needs_grammar(const Query& query);

}  // namespace strait
