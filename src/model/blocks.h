#pragma once

#include <functional>
#include <string>
#include <vector>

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

// Sparse attention. The indexer's q and k join the attention's own projection.
std::vector<Linear> indexer_projections(const Weights& weights, const ModelConfig& config);
BlockChoice choose_blocks(Recorder& ops, const Weights& weights, const ModelConfig& config, Act q,
                          Act k);

// Gives `block` a mix of the streams, and adds its output to each. `name` prefixes the values.
Act hyper_connection(Recorder& ops, const Weights& weights, const ModelConfig& config,
                     const std::string& name, Act streams, const std::function<Act(Act)>& block);
Act final_mix(Recorder& ops, const Weights& weights, const ModelConfig& config, Act streams);

// The two halves of a per-layer embedding, which is the model's `ordinal`-th from 0.
Act look_up_ngrams(Recorder& ops, const Weights& weights, int ordinal);
Act add_ngrams(Recorder& ops, const Weights& weights, const ModelConfig& config, Act streams,
               Act ngrams);

}  // namespace strait
