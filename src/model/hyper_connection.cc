#include "model/blocks.h"

namespace strait {
namespace {

struct Reading {
  Act mixed;
  Act inject_gates;  // only if they were asked for
};

Reading read_streams(Recorder& ops, const Weights& weights, const ModelConfig& config,
                     const std::string& name, Act streams, bool injects) {
  const auto [count, rank] = config.streams;
  const int wide = count * config.hidden_size;
  std::vector<Linear> parts{weights.linear(name + ".down", {"input_mix_weight_down", rank, wide})};
  // The results are divided by the count, and dummy gates should still vary.
  parts[0].matrix.dummy = variance_keeping_range(1.0 * config.hidden_size / count);
  if (injects) {
    parts.push_back(weights.linear(name + ".inject_gates", {"block_inject_weight", count, wide}));
  }

  const Act normed = ops.norm(name + ".normed", streams, weights.streams_norm("hc_norm"));
  const std::vector<Act> in = ops.project_merged(normed, std::move(parts));
  const Act low = ops.silu(name + ".low", in.front(), 1 / static_cast<float>(count));
  const Act gates =
      ops.project(low, weights.linear(name + ".mix_gates", {"input_mix_weight_up", wide, rank}));
  return {ops.mix_streams(name + ".input", normed, gates, count), in.back()};
}

}  // namespace

Act hyper_connection(Recorder& ops, const Weights& weights, const ModelConfig& config,
                     const std::string& name, Act streams, const std::function<Act(Act)>& block) {
  const auto [input, gates] = read_streams(ops, weights, config, name, streams, /*injects=*/true);
  return ops.inject(name + ".streams", streams, gates, block(input));
}

Act mix_streams(Recorder& ops, const Weights& weights, const ModelConfig& config,
                const std::string& name, Act streams) {
  return read_streams(ops, weights, config, name, streams, /*injects=*/false).mixed;
}

}  // namespace strait
