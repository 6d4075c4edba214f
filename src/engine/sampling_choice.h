#pragma once

#include "checkpoint/generation_config.h"
#include "plan/sampling.h"

namespace strait {

// What the user `wants`, and for the rest the model's `defaults`. If neither speaks of temperature
// or filters the choice is greedy, as in transformers. Fails on a value out of range.
Sampling choose_sampling(const GenerationConfig& wants, const GenerationConfig& defaults);

}  // namespace strait
