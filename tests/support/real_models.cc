#include "support/real_models.h"

#include <algorithm>

namespace strait::models {
namespace {

ModelConfig hybrid(int layers, int hidden_size, int heads, int kv_heads, int value_heads) {
  ModelConfig config{
      .architecture = "qwen3_5",
      .vocabulary = 248320,
      .hidden_size = hidden_size,
      .context = 262144,
      .norm_offset = 1,
      .layers = std::vector<LayerConfig>(layers),
      .attention = {heads, kv_heads, 256, /*qk_norm=*/true, /*output_gate=*/true},
      .rope = {.size = 64, .theta = 1e7},
      .gdn = {.key_heads = 16, .value_heads = value_heads, .key_size = 128, .value_size = 128}};
  for (int i = 0; i < layers; ++i) {
    if (i % 4 != 3) config.layers[i].mixer = Mixer::kGdn;
  }
  return config;
}

ModelConfig with_experts(ModelConfig config, const char* architecture, const MoeConfig& moe) {
  config.architecture = architecture;
  config.moe = moe;
  for (LayerConfig& layer : config.layers) layer.feed_forward = FeedForward::kMoe;
  return config;
}

}  // namespace

ModelConfig qwen3_5_0_8b() {
  ModelConfig config = hybrid(24, 1024, 8, 2, 16);
  config.mlp.width = 3584;
  config.tied_head = true;
  return config;
}

ModelConfig qwen3_6_27b() {
  ModelConfig config = hybrid(64, 5120, 24, 4, 48);
  config.mlp.width = 17408;
  return config;
}

ModelConfig qwen3_6_35b_a3b() {
  return with_experts(hybrid(40, 2048, 16, 2, 32), "qwen3_5_moe",
                      {.experts = 256, .chosen = 8, .width = 512, .shared_width = 512});
}

ModelConfig qwen3_8_2_4t() {
  return with_experts(hybrid(92, 8192, 64, 4, 128), "qwen3_5_moe",
                      {.experts = 512, .chosen = 10, .width = 2048, .shared_width = 2048});
}

ModelConfig qwen3_8_flash_next() {
  ModelConfig config =
      with_experts(hybrid(48, 2560, 24, 2, 48), "qwen4_exp",
                   {.experts = 512, .chosen = 10, .width = 640, .shared_width = 640});
  config.gdn.sigmoid_gate = true;
  config.streams = {.count = 4, .rank = 320};
  config.indexer = {.heads = 4, .head_size = 128, .budget = 2048, .block = 4};
  config.ple = {.width = 2560, .end_token = 248044, .shards = 128};
  config.layers[1].ple = true;
  return config;
}

ModelConfig qwen3_next_80b() {
  ModelConfig config =
      with_experts(hybrid(48, 2048, 16, 2, 32), "qwen3_next",
                   {.experts = 512, .chosen = 10, .width = 512, .shared_width = 512});
  config.vocabulary = 151936;
  config.gdn.packed = true;
  return config;
}

ModelConfig qwen3_0_6b() {
  return {.architecture = "qwen3",
          .vocabulary = 151936,
          .hidden_size = 1024,
          .context = 40960,
          .tied_head = true,
          .layers = std::vector<LayerConfig>(28),
          .attention = {.heads = 16, .kv_heads = 8, .head_size = 128, .qk_norm = true},
          .rope = {.size = 128, .theta = 1e6},
          .mlp = {.width = 3072}};
}

ModelConfig qwen3_30b_a3b() {
  ModelConfig config = qwen3_0_6b();
  config.hidden_size = 2048;
  config.tied_head = false;
  config.layers.resize(48);
  config.attention.heads = 32;
  config.attention.kv_heads = 4;
  return with_experts(config, "qwen3_moe", {.experts = 128, .chosen = 8, .width = 768});
}

ModelConfig qwen2_5_0_5b() {
  return {.architecture = "qwen2",
          .vocabulary = 151936,
          .hidden_size = 896,
          .context = 32768,
          .tied_head = true,
          .layers = std::vector<LayerConfig>(24),
          .attention = {.heads = 14, .kv_heads = 2, .head_size = 64, .qkv_bias = true},
          .rope = {.size = 64, .theta = 1e6},
          .mlp = {.width = 4864}};
}

ModelConfig smollm2_135m() {
  return {.architecture = "llama",
          .vocabulary = 49152,
          .hidden_size = 576,
          .context = 8192,
          .tied_head = true,
          .norm_epsilon = 1e-5F,
          .layers = std::vector<LayerConfig>(30),
          .attention = {.heads = 9, .kv_heads = 3, .head_size = 64},
          .rope = {.size = 64, .theta = 1e5},
          .mlp = {.width = 1536}};
}

std::vector<Named> all() {
  return {{"Qwen3.5-0.8B", qwen3_5_0_8b()},         {"Qwen3.6-27B", qwen3_6_27b()},
          {"Qwen3.6-35B-A3B", qwen3_6_35b_a3b()},   {"Qwen3.8-2.4T-A95B", qwen3_8_2_4t()},
          {"Qwen3-Next-80B-A3B", qwen3_next_80b()}, {"Qwen3-0.6B", qwen3_0_6b()},
          {"Qwen3-30B-A3B", qwen3_30b_a3b()},       {"Qwen2.5-0.5B", qwen2_5_0_5b()},
          {"SmolLM2-135M", smollm2_135m()},         {"Qwen3.8-Flash-Next", qwen3_8_flash_next()}};
}

ModelConfig shallow(ModelConfig config) {
  std::vector<LayerConfig> layers;
  for (const LayerConfig& layer : config.layers) {
    if (std::ranges::count(layers, layer.mixer, &LayerConfig::mixer) == 0) layers.push_back(layer);
  }
  layers[0].ple = config.ple_layers() > 0;
  config.layers = layers;
  return config;
}

}  // namespace strait::models
