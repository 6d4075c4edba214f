#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "text/detokenizer.h"
#include "text/reasoning_splitter.h"
#include "text/stop_matcher.h"

namespace strait {

// Turns the events of one request into reasoning and answer. Stop strings end only the answer, so
// that one which comes up while the model thinks does not cost the user the reply.
class Reply {
 public:
  // Without a splitter all text is answer.
  Reply(Tokenizer tokenizer, const std::vector<std::string>& stops,
        std::optional<ReasoningSplitter> splitter)
      : detokenizer_(std::move(tokenizer)), splitter_(std::move(splitter)), stops_(stops) {}

  ReplyText push(const TokenEvent& event);
  // What was held back, however the reply ended.
  ReplyText finish();

  // Whether a stop string was met. The caller then cancels the request.
  bool stopped() const { return stops_.stopped(); }

 private:
  ReplyText split(std::string text);

  Detokenizer detokenizer_;
  std::optional<ReasoningSplitter> splitter_;
  StopMatcher stops_;
};

}  // namespace strait
