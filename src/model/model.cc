#include "model/model.h"

#include <fmt/format.h>

#include "model/blocks.h"

namespace strait {
namespace {

Act mixer(Recorder& ops, const Weights& weights, const ModelConfig& config,
          const LayerConfig& layer, Act x) {
  return layer.mixer == Mixer::kGdn ? gated_delta_net(ops, weights.in("linear_attn"), config, x)
                                    : attention(ops, weights.in("self_attn"), config, x);
}

Act feed_forward(Recorder& ops, const Weights& weights, const ModelConfig& config,
                 const LayerConfig& layer, Act x) {
  const auto block = layer.feed_forward == FeedForward::kMoe ? mixture_of_experts : mlp;
  return block(ops, weights.in("mlp"), config, x);
}

// Names the values that follow for the layer, and gives its weights.
Weights enter_layer(Recorder& ops, const Weights& weights, size_t index) {
  const std::string name = fmt::format("layers.{}", index);
  ops.set_scope(name + ".");
  return weights.in(name);
}

// Leads from the embeddings to the last layer's result.
Act trunk(Recorder& ops, const Weights& model, const ModelConfig& config, Act x) {
  if (config.streams.count > 1) x = ops.open_streams("streams", x, config.streams.count);

  int tables = 0;
  for (size_t index = 0; index < config.layers.size(); ++index) {
    const LayerConfig& layer = config.layers[index];
    const Weights weights = enter_layer(ops, model, index);
    if (layer.ple) x = add_ngrams(ops, weights.in("ple"), config, x, tables++);
    x = decoder_layer(ops, weights, config, layer, x);
  }
  ops.set_scope("");
  return x;
}

}  // namespace

Act decoder_layer(Recorder& ops, const Weights& weights, const ModelConfig& config,
                  const LayerConfig& layer, Act x) {
  if (config.streams.count > 1) {
    x = hyper_connection(ops, weights.in("attn_hyper_connection"), config, "mixer", x,
                         [&](Act input) { return mixer(ops, weights, config, layer, input); });
    return hyper_connection(
        ops, weights.in("mlp_hyper_connection"), config, "ffn", x,
        [&](Act input) { return feed_forward(ops, weights, config, layer, input); });
  }
  const int hidden = config.hidden_size;
  Act input = ops.norm("mixer.input", x, weights.norm("input_layernorm", hidden));
  x = ops.add("mixer.residual", x, mixer(ops, weights, config, layer, input));
  input = ops.norm("ffn.input", x, weights.norm("post_attention_layernorm", hidden));
  return ops.add("ffn.residual", x, feed_forward(ops, weights, config, layer, input));
}

Act head_input(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x) {
  x = ops.select_outputs("outputs", x);
  if (config.streams.count > 1) {
    return mix_streams(ops, weights.in("hyper_connection_mixer"), config, "head", x);
  }
  return ops.norm("head.input", x, weights.norm("norm", config.hidden_size));
}

bool has_draft_head(const ModelConfig& config, const TensorSource* source) {
  if (source == nullptr) return config.draft_head;
  return config.attention.output_gate && TensorCatalog(config, source).holds_draft_head();
}

Plan record_model(const ModelConfig& config, const TensorSource* source, DType model_dtype,
                  int max_drafts, std::optional<DType> kv_dtype, int draft_passes) {
  check_config(config);
  TensorCatalog catalog(config, source);
  const Weights weights(catalog, config);
  const Weights::Tables tables = weights.tables();

  Recorder ops(model_dtype, max_drafts, kv_dtype);
  const Act x = trunk(ops, weights, config, ops.embed("embeddings", tables.embedding));
  ops.sample(ops.logits(head_input(ops, weights, config, x), tables.head));
  if (draft_passes > 0) draft_head(ops, weights, config, tables, x, draft_passes);

  catalog.check_all_claimed();
  return std::move(ops).finish();
}

}  // namespace strait
