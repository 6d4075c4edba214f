#include "model/blocks.h"

namespace strait {
namespace {

// From heads that remember for hundreds of tokens to heads that forget at once.
constexpr DummyRange kDummyALog{-4, 1};
constexpr DummyRange kDummyDtBias{-1, 1};

std::vector<Linear> separate_projections(const Weights& weights, const op::DeltaShape& shape,
                                         int hidden) {
  return {weights.linear("gdn.qkv", {"in_proj_qkv", shape.channels(), hidden}),
          weights.linear("gdn.z", {"in_proj_z", shape.values(), hidden}),
          weights.linear("gdn.b", {"in_proj_b", shape.value_heads, hidden}),
          weights.linear("gdn.a", {"in_proj_a", shape.value_heads, hidden})};
}

// Each key head has its q, its k, then v and z of its value heads; and likewise their b and a.
std::vector<Linear> packed_projections(const Weights& weights, const op::DeltaShape& shape,
                                       int hidden) {
  const int group = shape.value_heads / shape.key_heads;
  const int k = shape.key_size;
  const int v = group * shape.value_size;
  const LinearShape qkvz{"in_proj_qkvz", shape.channels() + shape.values(), hidden};
  const LinearShape ba{"in_proj_ba", 2 * shape.value_heads, hidden};
  return {weights.linear("gdn.qkv", qkvz, {"qkv", 2 * (k + v), {{0, k}, {k, k}, {2 * k, v}}}),
          weights.linear("gdn.z", qkvz, {"z", 2 * (k + v), {{2 * k + v, v}}}),
          weights.linear("gdn.b", ba, {"b", 2 * group, {{0, group}}}),
          weights.linear("gdn.a", ba, {"a", 2 * group, {{group, group}}})};
}

}  // namespace

Act gated_delta_net(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x) {
  const GdnConfig& gdn = config.gdn;
  const op::DeltaShape shape{gdn.key_heads, gdn.value_heads, gdn.key_size, gdn.value_size,
                             gdn.interleaved};
  const int hidden = config.hidden_size;
  const auto projections = gdn.packed ? packed_projections : separate_projections;

  const std::vector<Act> in = ops.project_merged(x, projections(weights, shape, hidden));
  const Act qkv = in[0], z = in[1], b = in[2], a = in[3];
  const Act mixed =
      ops.convolve("gdn.mixed", qkv,
                   weights.small("conv1d.weight", {shape.channels(), 1, gdn.conv_taps},
                                 variance_keeping_range(gdn.conv_taps)));
  const Wide gates =
      ops.decay_gates("gdn.gates", a, b, weights.small("A_log", {gdn.value_heads}, kDummyALog),
                      weights.small("dt_bias", {gdn.value_heads}, kDummyDtBias));
  const Act core = ops.delta_rule("gdn.core", mixed, gates, shape);
  const Act normed = ops.gated_norm(
      "gdn.normed", core, z, weights.norm("norm", gdn.value_size, /*offset=*/0), gdn.sigmoid_gate);
  return ops.project(normed, weights.output("gdn.out", {"out_proj", hidden, shape.values()}));
}

}  // namespace strait
