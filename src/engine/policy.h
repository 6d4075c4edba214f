#pragma once

#include <cstdint>

#include "engine/step_costs.h"

namespace strait {

// How a scheduler uses the room that its Limits give it.
struct Policy {
  bool recurrent = false;  // the model resumes only where its state was saved

  bool prefix_caching = false;
  // The most states that the cache keeps. It needs more slots than sequences to keep any.
  int saved_states = INT32_MAX;
  // How many pages the cache may add to the most that running requests have held at once.
  int extra_pages = INT32_MAX;

  // The most rows of prompts in a step that also carries replies, and the context at which that
  // is half as many, since attention takes as long there as a row's products.
  int rows_beside_replies = INT32_MAX;
  int halving_context = INT32_MAX;
  // So many waiting prompts double those rows: most users then wait for a first token.
  int crowd = INT32_MAX;

  int draft_passes = 0;        // the most that a step runs
  op::RareTokens rare_tokens;  // which those draft only where replies have them
  int lookup_match = 0;        // the fewest tokens that prompt lookup goes on from; 0 turns it off
  StepCosts costs;
};

}  // namespace strait
