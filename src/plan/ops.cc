#include "plan/ops.h"

namespace strait {
namespace {

Operands list(const op::Embed& op) { return {{op.progress}, {op.out, op.history}, {op.table}}; }
Operands list(const op::EmbedNgrams& op) { return {{op.history}, {op.out}, {op.table}}; }
Operands list(const op::Norm& op) { return {{op.x}, {op.out}, {op.norm.weight}}; }
Operands list(const op::Quantise& op) { return {{op.x}, {op.codes, op.scales}, {}}; }
Operands list(const op::Gather& op) { return {{op.x, op.experts}, {op.out}, {op.order}}; }
Operands list(const op::Project& op) {
  Operands operands{{op.x, op.x_scales}, op.outs, {}};
  for (const op::Segment& segment : op.segments) {
    operands.weights.insert(operands.weights.end(), {segment.matrix, segment.bias});
  }
  return operands;
}
Operands list(const op::SwiGlu& op) { return {{op.gate, op.up}, {op.out}, {}}; }
Operands list(const op::Add& op) { return {{op.residual, op.update}, {op.out}, {}}; }
Operands list(const op::Silu& op) { return {{op.x}, {op.out}, {}}; }
Operands list(const op::Inject& op) { return {{op.streams, op.gates, op.update}, {op.out}, {}}; }
Operands list(const op::MixStreams& op) { return {{op.streams, op.gates}, {op.out}, {}}; }
Operands list(const op::GateStreams& op) { return {{op.key, op.query, op.value}, {op.out}, {}}; }
Operands list(const op::Rotate& op) { return {{op.x}, {op.out}, {op.norm.weight, op.frequencies}}; }
Operands list(const op::StoreKv& op) { return {{op.k, op.v}, {op.cache}, {}}; }
Operands list(const op::Attend& op) { return {{op.q, op.cache, op.blocks}, {op.out}, {}}; }
Operands list(const op::PoolKeys& op) { return {{op.x, op.history}, {op.out, op.history}, {}}; }
Operands list(const op::StoreBlockKeys& op) { return {{op.keys}, {op.cache}, {}}; }
Operands list(const op::SelectBlocks& op) { return {{op.q, op.cache}, {op.out}, {}}; }
Operands list(const op::SigmoidGate& op) { return {{op.x, op.gate}, {op.out}, {}}; }
Operands list(const op::Convolve& op) {
  return {{op.x, op.history}, {op.out, op.history}, {op.weight}};
}
Operands list(const op::DecayGates& op) { return {{op.a, op.b}, {op.out}, {op.a_log, op.dt_bias}}; }
Operands list(const op::DeltaRule& op) {
  return {{op.qkv, op.gates, op.state, op.pending_keys, op.pending_deltas, op.pending_decays},
          {op.out, op.state, op.pending_keys, op.pending_deltas, op.pending_decays},
          {}};
}
Operands list(const op::GatedNorm& op) { return {{op.x, op.gate}, {op.out}, {op.norm.weight}}; }
Operands list(const op::Route& op) { return {{op.logits}, {op.experts, op.weights}, {}}; }
Operands list(const op::ExpertsUp& op) {
  return {{op.x, op.x_scales, op.experts}, {op.out}, {op.matrix}};
}
Operands list(const op::ExpertsDown& op) {
  return {{op.x, op.x_scales, op.experts}, {op.out}, {op.matrix}};
}
Operands list(const op::Combine& op) {
  return {{op.routed, op.weights, op.shared, op.shared_gate}, {op.out}, {}};
}
Operands list(const op::SelectOutputs& op) { return {{op.x}, {op.out}, {}}; }
Operands list(const op::Sample& op) { return {{op.logits, op.history}, {op.progress}, {}}; }
Operands list(const op::EmbedNext& op) { return {{}, {op.out}, {op.table}}; }
Operands list(const op::Concatenate& op) { return {op.parts, {op.out}, {}}; }
Operands list(const op::Split& op) { return {{op.x}, op.parts, {}}; }
Operands list(const op::SelectDrafting& op) { return {{op.x, op.progress}, {op.out}, {}}; }
Operands list(const op::Propose& op) {
  return {{op.logits, op.rare_logits, op.history}, {op.progress}, {}};
}

}  // namespace

Operands operands_of(const Op& op) {
  Operands operands = std::visit([](const auto& typed) { return list(typed); }, op);
  std::erase(operands.reads, kNoValue);
  std::erase(operands.writes, kNoValue);
  std::erase(operands.weights, kNoWeight);
  return operands;
}

}  // namespace strait
