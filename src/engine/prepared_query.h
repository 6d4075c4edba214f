#pragma once

#include <cstdint>
#include <vector>

#include "engine/event.h"
#include "engine/order.h"
#include "engine/query.h"
#include "engine/reply.h"
#include "engine/text_model.h"
#include "plan/schedule.h"
#include "text/filter_factory.h"

namespace strait {

// How the replies to a query are read.
struct ReadingPlan {
  struct ForPrompt {
    event::Started started;  // all but its cached_tokens and time
    ReplyParser parser;
  };

  std::vector<ForPrompt> prompts;
  int replies_each = 1;
  int top_logprobs = 0;
  int prompt_logprobs = 0;
  ReadingRules rules;
};

struct PreparedQuery {
  // One for each choice. The engine takes all but those with no token to sample or to score.
  std::vector<Order> orders;
  ReadingPlan reading;
};

// Checks a query, fills in the model's defaults, tokenises, and compiles grammars with `filters`,
// which may be null. It needs no weights. Throws if the query is refused.
PreparedQuery prepare_query(const Query& query, const TextModel& model, const Schedule& schedule,
                            const FilterFactory* filters = nullptr);

}  // namespace strait
