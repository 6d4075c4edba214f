#pragma once

#include "checkpoint/config.h"
#include "model/weights.h"
#include "plan/recorder.h"

// The blocks that a layer is made of. Each records its ops in the order that the back ends' fused
// kernels match, and takes the weights of its own module.
namespace strait {

Act attention(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);
Act gated_delta_net(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);
Act mlp(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);
Act mixture_of_experts(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);

}  // namespace strait
