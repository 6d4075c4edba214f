#pragma once

#include <string>
#include <string_view>

#include "text/stop_matcher.h"

namespace strait {

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";

// New text of a reply. Where both are set, the reasoning came first.
struct ReplyText {
  std::string reasoning;
  std::string answer;
};

// Splits a streamed "<think>REASONING</think>ANSWER", dropping the tags and the newlines that pad
// them. Only a tag that begins the reply opens a block, so an answer may mention one.
class ReasoningSplitter {
 public:
  // `in_reasoning` says that the prompt opened the block: see ChatPrompt. An `exact_answer` may
  // begin with newlines of its own, so only the two that templates write are dropped.
  explicit ReasoningSplitter(bool in_reasoning, bool exact_answer = false)
      : state_(in_reasoning ? State::kBeforeReasoning : State::kUndecided),
        newlines_to_drop_(exact_answer ? 2 : std::string::npos) {}

  bool in_reasoning() const {
    return state_ == State::kBeforeReasoning || state_ == State::kReasoning;
  }

  ReplyText push(std::string_view text);
  // What was held back. A block that never closed is all reasoning.
  ReplyText finish();

 private:
  enum class State { kUndecided, kBeforeReasoning, kReasoning, kBeforeAnswer, kAnswer };

  std::string decide(std::string_view text);
  std::string hold_trailing_newlines(std::string_view text);

  State state_;
  size_t newlines_to_drop_;  // before the answer
  StopMatcher close_{{std::string(kThinkClose)}};
  std::string padding_;  // whitespace that is dropped if a tag follows it
  std::string opening_;  // the start of what may be the opening tag
};

}  // namespace strait
