#include "model/model.h"

#include <fmt/format.h>

#include "model/blocks.h"

namespace strait {
namespace {

Act decoder_layer(Recorder& ops, const Weights& weights, const ModelConfig& config,
                  const LayerConfig& layer, Act x) {
  Act input = ops.norm("mixer.input", x, weights.norm("input_layernorm", config.hidden_size));
  x = ops.add("mixer.residual", x,
              layer.mixer == Mixer::kGdn
                  ? gated_delta_net(ops, weights.in("linear_attn"), config, input)
                  : attention(ops, weights.in("self_attn"), config, input));

  input = ops.norm("ffn.input", x, weights.norm("post_attention_layernorm", config.hidden_size));
  const auto feed_forward = layer.feed_forward == FeedForward::kMoe ? mixture_of_experts : mlp;
  return ops.add("ffn.residual", x, feed_forward(ops, weights.in("mlp"), config, input));
}

}  // namespace

Plan record_model(const ModelConfig& config, const TensorSource* source, DType model_dtype,
                  int max_drafts, std::optional<DType> kv_dtype) {
  check_config(config);
  TensorCatalog catalog(config, source);
  const Weights weights(catalog, config);
  const auto [embedding, head] = weights.tables();

  Recorder ops(model_dtype, max_drafts, kv_dtype);
  Act x = ops.embed("embeddings", embedding);
  for (size_t index = 0; index < config.layers.size(); ++index) {
    const std::string name = fmt::format("layers.{}", index);
    ops.set_scope(name + ".");
    x = decoder_layer(ops, weights.in(name), config, config.layers[index], x);
  }
  ops.set_scope("");
  x = ops.select_outputs("outputs", x);
  x = ops.norm("head.input", x, weights.norm("norm", config.hidden_size));
  const Wide logits = ops.logits(x, head);

  catalog.check_all_claimed();
  return std::move(ops).finish(logits);
}

}  // namespace strait
