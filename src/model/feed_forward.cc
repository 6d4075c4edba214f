#include "model/blocks.h"

namespace strait {
namespace {

struct MlpWeights {
  Linear gate;
  Linear up;
  Linear down;
};

MlpWeights mlp_weights(const Weights& weights, const std::string& name, int hidden,
                       const MlpConfig& shape) {
  return {weights.linear(name + ".gate", {"gate_proj", shape.width, hidden, shape.bias}),
          weights.linear(name + ".up", {"up_proj", shape.width, hidden, shape.bias}),
          weights.output(name + ".out", {"down_proj", hidden, shape.width, shape.bias})};
}

struct RoutedExperts {
  Act outputs;
  Wide weights;
};

RoutedExperts routed_experts(Recorder& ops, const Weights& weights, const MoeConfig& moe, Act x,
                             Act logits) {
  const Routing routing = ops.route(logits, moe.chosen, moe.renormalise);
  const Act hidden = ops.experts_up("moe.hidden", x, routing.experts, weights.experts_gate_up());
  return {ops.experts_down("moe.routed", hidden, routing.experts, weights.experts_down()),
          routing.weights};
}

}  // namespace

Act mlp(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x) {
  const auto [gate, up, down] = mlp_weights(weights, "mlp", config.hidden_size, config.mlp);
  const std::vector<Act> in = ops.project_merged(x, {gate, up});
  return ops.project(ops.swiglu("mlp.hidden", in[0], in[1]), down);
}

Act mixture_of_experts(Recorder& ops, const Weights& weights, const ModelConfig& config, Act x) {
  const MoeConfig& moe = config.moe;
  const Linear router = weights.linear("moe.router", {"gate", moe.experts, config.hidden_size});
  if (moe.shared_width == 0) {
    const RoutedExperts routed = routed_experts(ops, weights, moe, x, ops.project(x, router));
    return ops.combine("moe.out", routed.outputs, routed.weights, std::nullopt);
  }

  const auto [gate, up, down] = mlp_weights(weights.in("shared_expert"), "moe.shared",
                                            config.hidden_size, {.width = moe.shared_width});
  const Linear weight =
      weights.linear("moe.shared.weight", {"shared_expert_gate", 1, config.hidden_size});
  const std::vector<Act> in = ops.project_merged(x, {gate, up, router, weight});
  const Act hidden = ops.swiglu("moe.shared.hidden", in[0], in[1]);
  const RoutedExperts routed = routed_experts(ops, weights, moe, x, in[2]);
  const SharedExpert shared{.output = ops.project(hidden, down), .gate = in[3]};
  return ops.combine("moe.out", routed.outputs, routed.weights, shared);
}

}  // namespace strait
