#pragma once

#include "backend/cuda/call.h"

namespace strait::cuda {

// Fills Gpu::weights from the source, or with dummy weights if it is null.
void load_weights(Gpu& gpu, const Schedule& schedule, const TensorSource* source);

}  // namespace strait::cuda
