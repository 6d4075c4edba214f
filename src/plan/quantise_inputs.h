#pragma once

#include <vector>

#include "plan/plan.h"

namespace strait {

// The plan's ops, with an FP8 copy of the input for each product whose matrix asks for one. The
// copies are added to the plan's values; every result keeps its dtype and its buffer.
std::vector<Op> with_quantised_inputs(Plan& plan);

}  // namespace strait
