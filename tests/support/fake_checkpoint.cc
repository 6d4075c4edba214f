#include "support/fake_checkpoint.h"

#include <algorithm>

namespace strait {
namespace {

using Shapes = std::map<std::string, std::vector<int64_t>>;

Shapes gdn_shapes(const GdnConfig& gdn, int hidden) {
  const int values = gdn.value_heads * gdn.value_size;
  const int channels = 2 * gdn.key_heads * gdn.key_size + values;
  return {{"in_proj_qkv.weight", {channels, hidden}},
          {"in_proj_z.weight", {values, hidden}},
          {"in_proj_a.weight", {gdn.value_heads, hidden}},
          {"in_proj_b.weight", {gdn.value_heads, hidden}},
          {"conv1d.weight", {channels, 1, gdn.conv_taps}},
          {"A_log", {gdn.value_heads}},
          {"dt_bias", {gdn.value_heads}},
          {"norm.weight", {gdn.value_size}},
          {"out_proj.weight", {hidden, values}}};
}

Shapes attention_shapes(const AttentionConfig& attention, int hidden) {
  const int size = attention.head_size;
  return {{"q_proj.weight", {2 * attention.heads * size, hidden}},
          {"k_proj.weight", {attention.kv_heads * size, hidden}},
          {"v_proj.weight", {attention.kv_heads * size, hidden}},
          {"o_proj.weight", {hidden, attention.heads * size}},
          {"q_norm.weight", {size}},
          {"k_norm.weight", {size}}};
}

Shapes mlp_shapes(int width, int hidden) {
  return {{"gate_proj.weight", {width, hidden}},
          {"up_proj.weight", {width, hidden}},
          {"down_proj.weight", {hidden, width}}};
}

Shapes moe_shapes(const MoeConfig& moe, int hidden) {
  return {{"gate.weight", {moe.experts, hidden}},
          {"shared_expert_gate.weight", {1, hidden}},
          {"experts.gate_up_proj", {moe.experts, 2 * moe.width, hidden}},
          {"experts.down_proj", {moe.experts, hidden, moe.width}}};
}

}  // namespace

FakeCheckpoint::FakeCheckpoint(const ModelConfig& config) {
  const auto add = [&](const std::string& prefix, const Shapes& shapes) {
    for (const auto& [name, shape] : shapes) tensors_[prefix + name] = {config.dtype, shape};
  };
  const int hidden = config.hidden_size;
  add("model.", {{"embed_tokens.weight", {config.vocabulary, hidden}}, {"norm.weight", {hidden}}});
  if (!config.tied_head) add("", {{"lm_head.weight", {config.vocabulary, hidden}}});
  for (size_t i = 0; i < config.layers.size(); ++i) {
    const std::string layer = "model.layers." + std::to_string(i) + ".";
    add(layer,
        {{"input_layernorm.weight", {hidden}}, {"post_attention_layernorm.weight", {hidden}}});
    if (config.layers[i].mixer == Mixer::kGdn) {
      add(layer + "linear_attn.", gdn_shapes(config.gdn, hidden));
    } else {
      add(layer + "self_attn.", attention_shapes(config.attention, hidden));
    }
    if (config.layers[i].feed_forward == FeedForward::kMoe) {
      add(layer + "mlp.", moe_shapes(config.moe, hidden));
      add(layer + "mlp.shared_expert.", mlp_shapes(config.moe.shared_width, hidden));
    } else {
      add(layer + "mlp.", mlp_shapes(config.mlp.width, hidden));
    }
  }
}

void FakeCheckpoint::set_dtype(std::string_view part, DType dtype) {
  for (auto& [name, info] : tensors_) {
    if (name.find(part) != std::string::npos) info.dtype = dtype;
  }
}

void FakeCheckpoint::set_column_order(std::string_view part, uint64_t order) {
  for (auto& [name, info] : tensors_) {
    if (name.find(part) != std::string::npos) info.column_order = order;
  }
}

std::vector<std::string> FakeCheckpoint::names() const {
  std::vector<std::string> names;
  names.reserve(tensors_.size());
  for (const auto& [name, info] : tensors_) names.push_back(name);
  return names;
}

const TensorInfo* FakeCheckpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

void FakeCheckpoint::read(const std::string&, int64_t, std::span<std::byte> target) const {
  std::ranges::fill(target, std::byte{0});
}

}  // namespace strait
