#pragma once

#include <cstdint>

namespace strait {

// How a scheduler uses the room that its Limits give it.
struct Policy {
  bool recurrent = false;  // the model resumes only where its state was saved

  bool prefix_caching = false;
  // The most states that the cache keeps. It needs more slots than sequences to keep any.
  int saved_states = INT32_MAX;
  // How many pages the cache may add to the most that running requests have held at once.
  int extra_pages = INT32_MAX;
  // 1 if the entry of a token also depends on the token after it, as a draft head's does; else 0.
  int lookahead = 0;

  // The most rows of prompts in a step that also carries replies.
  int rows_beside_replies = INT32_MAX;
};

}  // namespace strait
