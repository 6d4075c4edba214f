#include "model/blocks.h"

namespace strait {
namespace {

// Small, or silu would add the same shift to every token and skew the routers.
constexpr DummyRange kDummyTaps{-0.1F, 0.1F};

}  // namespace

Act add_ngrams(Recorder& ops, const Weights& weights, const ModelConfig& config, Act streams,
               int ordinal) {
  const PleConfig& ple = config.ple;
  const int wide = config.streams.count * config.hidden_size;

  auto [table, hash] = weights.in("ple_embedding").ngram_table(ordinal);
  const Act ngrams = ops.embed_ngrams("ple.ngrams", std::move(table), std::move(hash));
  const std::vector<Act> in = ops.project_merged(
      ngrams, {weights.linear("ple.key", {"key_proj", wide, ple.width}),
               weights.linear("ple.value", {"value_proj", config.hidden_size, ple.width})});
  const Act key = ops.norm("ple.key_normed", in[0], weights.streams_norm("norm_key"));
  const Act query = ops.norm("ple.query", streams, weights.streams_norm("norm_query"));
  const Act gated = ops.gate_streams("ple.gated", key, query, in[1]);
  const Act normed = ops.norm("ple.normed", gated, weights.streams_norm("norm_conv"));
  const Act convolved = ops.convolve(
      "ple.convolved", normed, weights.small("conv1d.weight", {wide, 1, ple.conv_taps}, kDummyTaps),
      /*dilation=*/ple.order);
  return ops.add("ple.streams", streams, ops.add("ple.out", gated, convolved));
}

}  // namespace strait
