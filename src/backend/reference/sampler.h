#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/reference/table.h"
#include "plan/step.h"

namespace strait::reference {

// The logits of one of a step's outputs, after its sequence's biases and its mask.
std::vector<float> steer(Floats logits, const Step& step, const Sequence& sequence, int output);

// What each token scores under `sampling`, or minus infinity if it is dropped. The first of the
// highest is drawn. `history` ends with the token whose row gave the logits. A positive `slack`
// loosens every filter by so much and a negative one tightens it, which shows the near-ties.
std::vector<double> token_scores(Floats logits, const Sampling& sampling,
                                 std::span<const int32_t> history, double slack = 0);

int32_t first_highest(const std::vector<double>& scores);

// The lower id comes first among equals.
std::vector<int32_t> likeliest(Floats logits, int count);

double log_probability(Floats logits, int32_t token);

}  // namespace strait::reference
