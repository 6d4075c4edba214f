#pragma once

#include "plan/schedule.h"

namespace strait {

// What the parts of a decoding step take, in seconds, for weighing drafts against their cost. They
// are estimated and not timed, so that a request that runs alone always gets the same steps.
struct StepCosts {
  // One run through some layers and a head.
  struct Pass {
    double fixed = 0;           // dense weights and launches
    double several = 0;         // what any more rows than one add to that
    double few_row = 0;         // and each of them, while a GPU's kernels for few rows take them
    double many = 0;            // and its other kernels
    double state = 0;           // to read or to write a sequence's
    double products = 0;        // of a row
    double large_products = 0;  // those of them that fill a GPU, and so take whole tiles' time
    double row = 0;             // the rest of a row
    double cached_token = 0;    // of a sequence
    double attended_token = 0;  // of a row
    double all_experts = 0;
    int experts = 1;
    int chosen = 1;
    Device device = Device::kCpu;

    // `context` is the mean length of the sequences.
    double seconds(int sequences, int rows, int context) const;
  };

  // As these stand, drafts are free, and a step checks as many as it has room for.
  Pass model{.fixed = 1};
  Pass head_cache;  // the part of `model` that only fills the draft head's cache
  Pass draft;
  Pass draft_with_rare_tokens;
  double wait = 0;    // for a step's result, in place of working ahead
  double upkeep = 0;  // `head_cache`, as a share of a small step

  double waiting(int replies) const;
  // How many of so many replies make the most tokens a second, without drafts. A GPU runs a step as
  // one of a few sizes, so a few replies past one of them can cost more than they add.
  int quickest_batch(int replies, int context) const;
};

StepCosts estimate_costs(const Schedule& schedule);

}  // namespace strait
