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

// Each stack leads from the embeddings of all rows to the head's input for the outputs.

Act residual_stack(Recorder& ops, const Weights& model, const ModelConfig& config, Act x) {
  const int hidden = config.hidden_size;
  for (size_t index = 0; index < config.layers.size(); ++index) {
    const LayerConfig& layer = config.layers[index];
    const Weights weights = enter_layer(ops, model, index);
    Act input = ops.norm("mixer.input", x, weights.norm("input_layernorm", hidden));
    x = ops.add("mixer.residual", x, mixer(ops, weights, config, layer, input));
    input = ops.norm("ffn.input", x, weights.norm("post_attention_layernorm", hidden));
    x = ops.add("ffn.residual", x, feed_forward(ops, weights, config, layer, input));
  }
  ops.set_scope("");
  x = ops.select_outputs("outputs", x);
  return ops.norm("head.input", x, model.norm("norm", hidden));
}

Act streams_stack(Recorder& ops, const Weights& model, const ModelConfig& config, Act x) {
  // N-grams depend on the tokens alone, so their rows are fetched before any layer runs.
  std::vector<Act> ngrams;
  for (size_t index = 0; index < config.layers.size(); ++index) {
    if (!config.layers[index].ple) continue;
    const Weights weights = enter_layer(ops, model, index);
    ngrams.push_back(look_up_ngrams(ops, weights.in("ple"), static_cast<int>(ngrams.size())));
  }
  ops.set_scope("");
  x = ops.open_streams("streams", x, config.streams.count);

  auto next_ngrams = ngrams.begin();
  for (size_t index = 0; index < config.layers.size(); ++index) {
    const LayerConfig& layer = config.layers[index];
    const Weights weights = enter_layer(ops, model, index);
    if (layer.ple) x = add_ngrams(ops, weights.in("ple"), config, x, *next_ngrams++);
    x = hyper_connection(ops, weights.in("attn_hyper_connection"), config, "mixer", x,
                         [&](Act input) { return mixer(ops, weights, config, layer, input); });
    x = hyper_connection(ops, weights.in("mlp_hyper_connection"), config, "ffn", x, [&](Act input) {
      return feed_forward(ops, weights, config, layer, input);
    });
  }
  ops.set_scope("");
  x = ops.select_outputs("outputs", x);
  return final_mix(ops, model.in("hyper_connection_mixer"), config, x);
}

}  // namespace

Plan record_model(const ModelConfig& config, const TensorSource* source, DType model_dtype,
                  int max_drafts, std::optional<DType> kv_dtype) {
  check_config(config);
  TensorCatalog catalog(config, source);
  const Weights weights(catalog, config);
  const auto [embedding, head] = weights.tables();

  Recorder ops(model_dtype, max_drafts, kv_dtype);
  const auto stack = config.streams.count > 1 ? streams_stack : residual_stack;
  const Act x = ops.embed("embeddings", embedding);
  const Wide logits = ops.logits(stack(ops, weights, config, x), head);

  catalog.check_all_claimed();
  return std::move(ops).finish(logits);
}

}  // namespace strait
