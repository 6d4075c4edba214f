#include "model/blocks.h"
#include "model/rotary.h"

namespace strait {
namespace {

// q, its gate if there is one, k and v; then the indexer's q and k, if there is one.
std::vector<Linear> input_projections(const Weights& weights, const ModelConfig& config) {
  const AttentionConfig& shape = config.attention;
  const int size = shape.head_size;
  const auto stored = [&](std::string_view module, int heads) {
    return LinearShape{module, heads * size, config.hidden_size, shape.qkv_bias};
  };

  std::vector<Linear> parts;
  if (shape.output_gate) {
    // Each head has its query rows, then its gate rows.
    const LinearShape both = stored("q_proj", 2 * shape.heads);
    parts.push_back(weights.linear("attn.q", both, {"query", 2 * size, {{0, size}}}));
    parts.push_back(weights.linear("attn.gate", both, {"gate", 2 * size, {{size, size}}}));
  } else {
    parts.push_back(weights.linear("attn.q", stored("q_proj", shape.heads)));
  }
  parts.push_back(weights.linear("attn.k", stored("k_proj", shape.kv_heads)));
  parts.push_back(weights.linear("attn.v", stored("v_proj", shape.kv_heads)));
  if (config.indexer.heads > 0) {
    for (Linear& part : indexer_projections(weights.in("indexer"), config)) {
      parts.push_back(std::move(part));
    }
  }
  return parts;
}

Act rotate(Recorder& ops, const Weights& weights, const ModelConfig& config,
           const std::string& part, Act x) {
  const int size = config.attention.head_size;
  std::optional<NormSpec> norm;
  if (config.attention.qk_norm) norm = weights.norm(part + "_norm", size);
  return ops.rotate("attn." + part + "_rotated", x, size, norm, rotary_spec(config.rope));
}

}  // namespace

void fill_attention_cache(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x) {
  std::vector<Linear> parts = input_projections(weights, config);
  std::erase_if(parts, [](const Linear& part) {
    return !part.name.ends_with(".k") && !part.name.ends_with(".v");
  });
  const std::vector<Act> in = ops.project_merged(x, std::move(parts));
  if (config.indexer.heads > 0) {
    ops.store_block_keys(block_keys(ops, weights.in("indexer"), config, in[2]),
                         config.indexer.block);
  }
  ops.store_kv(rotate(ops, weights, config, "k", in[0]), in[1], weights.kv_scales());
}

Act attention(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x) {
  const AttentionConfig& shape = config.attention;
  const int size = shape.head_size;
  const std::vector<Act> in = ops.project_merged(x, input_projections(weights, config));
  const size_t k_part = shape.output_gate ? 2 : 1;
  std::optional<BlockChoice> choice;
  if (config.indexer.heads > 0) {
    choice = choose_blocks(ops, weights.in("indexer"), config, in[k_part + 2], in[k_part + 3]);
  }
  const Act q = rotate(ops, weights, config, "q", in[0]);
  const Act k = rotate(ops, weights, config, "k", in[k_part]);
  const Act v = in[k_part + 1];
  Act core = ops.attend("attn.core", q, k, v, size, weights.kv_scales(), choice);
  if (shape.output_gate) core = ops.sigmoid_gate("attn.gated", core, in[1]);
  return ops.project(core, weights.output("attn.out", {"o_proj", config.hidden_size,
                                                       shape.heads * size, shape.output_bias}));
}

}  // namespace strait
