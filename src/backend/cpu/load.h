#pragma once

#include "backend/cpu/pool.h"
#include "plan/schedule.h"

namespace strait::cpu {

// Fills the block of weights. Matrices and quantised tables become panels and a convolution's
// weight is stored tap by tap; all others stay as they are.
void load_weights(const Schedule& schedule, const TensorSource* source, Pool& pool,
                  std::byte* block);

}  // namespace strait::cpu
