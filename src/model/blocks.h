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
// Only leaves the rows' keys and values in the caches of that attention.
void fill_attention_cache(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);
Act gated_delta_net(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);
Act mlp(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);
Act mixture_of_experts(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);

// Sparse attention. The indexer's q and k join the attention's own projection.
std::vector<Linear> indexer_projections(const Weights& weights, const ModelConfig& config);
BlockChoice choose_blocks(Recorder& ops, const Weights& weights, const ModelConfig& config, Act q,
                          Act k);
Act block_keys(Recorder& ops, const Weights& weights, const ModelConfig& config, Act k);

// Gives `block` a mix of the streams, and adds its output to each. `name` prefixes the values.
Act hyper_connection(Recorder& ops, const Weights& weights, const ModelConfig& config,
                     const std::string& name, Act streams, const std::function<Act(Act)>& block);
// The mix alone, for what adds nothing to the streams.
Act mix_streams(Recorder& ops, const Weights& weights, const ModelConfig& config,
                const std::string& name, Act streams);

// A per-layer embedding, which is the model's `ordinal`-th from 0.
Act add_ngrams(Recorder& ops, const Weights& weights, const ModelConfig& config, Act streams,
               int ordinal);

// A whole layer but for its per-layer embedding, on a plain residual or on streams.
Act decoder_layer(Recorder& ops, const Weights& weights, const ModelConfig& config,
                  const LayerConfig& layer, Act x);
// Leads from the last layer's result, for all rows, to the head's input for the outputs.
Act head_input(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x);

// Multi-token prediction, which follows the sampling. `trunk` is the last layer's result.
void draft_head(Recorder& ops, const Weights& model, const ModelConfig& config,
                const Weights::Tables& tables, Act trunk, int passes);

}  // namespace strait
