#pragma once

#include <string>
#include <vector>

#include "engine/event.h"
#include "engine/loop_detector.h"
#include "engine/request.h"
#include "text/detokenizer.h"
#include "text/reply_parser.h"
#include "text/stop_matcher.h"

namespace strait {

// The fields of a Query that bear on reading its replies.
struct ReadingRules {
  std::vector<std::string> stops;
  std::vector<int32_t> stop_tokens;
  bool include_stop = false;
  int min_tokens = 0;
  bool skip_special_tokens = true;
  LoopDetection loop_detection;
};

// Turns the tokens of one reply into its events. Stop strings end only the answer, so that one
// which comes up in reasoning or in a call's arguments does not cost the user the reply.
class Reply {
 public:
  // `rules` outlives it.
  Reply(int choice, Tokenizer tokenizer, ReplyParser parser, const ReadingRules& rules);

  // Appends the token, the pieces that it completes and, if the reply ends with it, the Finished.
  // It may end before the engine says so. Nothing may be pushed afterwards.
  void push(event::Token token, Finish finish, std::vector<Event>& events);
  bool finished() const { return finished_; }

 private:
  void take(std::vector<ReplyPiece> pieces, std::vector<Event>& events);
  std::string match_stops(std::string_view answer);
  void add_answer(std::string text, std::vector<Event>& events) const;
  void end(event::Finished::Reason reason, std::vector<Event>& events);

  int choice_;
  const ReadingRules& rules_;
  Detokenizer detokenizer_;
  ReplyParser parser_;
  StopMatcher stops_;
  LoopDetector loops_;
  int calls_begun_ = 0;
  int calls_ended_ = 0;
  event::Finished outcome_;
  bool finished_ = false;
};

}  // namespace strait
