#pragma once

#include <array>
#include <string_view>

namespace strait {

// What a model_type fixes, and its defaults for the keys that a config may leave out.
struct Family {
  std::string_view name;

  bool hybrid = false;   // has GDN layers, gated attention, partial rotation and 1 + w norms
  bool streams = false;  // has hyper-connections, an indexer and per-layer embeddings
  bool packed_gdn = false;
  bool qk_norm = true;
  bool fixed_qkv_bias = false;
  bool reads_mlp_bias = false;
  bool reads_sliding_window = false;
  bool reads_moe_options = false;  // mlp_only_layers, decoder_sparse_step and norm_topk_prob

  int vocabulary = 151936;
  int hidden_size = 4096;
  int layers = 32;
  int context = 32768;
  int heads = 32;
  int kv_heads = 0;            // 0: as many as query heads
  int head_size = 0;           // 0: the hidden size divided among the heads
  double rotary_share = 0.25;  // of a hybrid's head
  int mlp_width = 0;
  int first_window_layer = 0;
  int experts = 0;  // 0: the family is dense
  int chosen = 0;
  int expert_width = 0;
  int shared_width = 0;  // 0: the family has no shared expert
  bool renormalise = true;
};

// clang-format off
inline constexpr std::array kFamilies = {
    Family{.name = "qwen3_5", .hybrid = true,
           .vocabulary = 248320, .heads = 16, .kv_heads = 4, .head_size = 256, .mlp_width = 12288},
    Family{.name = "qwen3_5_moe", .hybrid = true,
           .vocabulary = 248320, .hidden_size = 2048, .layers = 40,
           .heads = 16, .kv_heads = 2, .head_size = 256,
           .experts = 256, .chosen = 8, .expert_width = 512, .shared_width = 512},
    Family{.name = "qwen3_next", .hybrid = true, .packed_gdn = true, .reads_moe_options = true,
           .hidden_size = 2048, .layers = 48,
           .heads = 16, .kv_heads = 2, .head_size = 256, .mlp_width = 5632,
           .experts = 512, .chosen = 10, .expert_width = 512, .shared_width = 512},
    Family{.name = "qwen4_exp", .hybrid = true, .streams = true,
           .vocabulary = 248320, .hidden_size = 2048, .layers = 40,
           .heads = 16, .kv_heads = 2, .head_size = 256, .rotary_share = 1,
           .experts = 512, .chosen = 10, .expert_width = 512, .shared_width = 512},
    Family{.name = "llama", .qk_norm = false, .reads_mlp_bias = true,
           .vocabulary = 32000, .context = 2048, .mlp_width = 11008},
    Family{.name = "qwen2", .qk_norm = false, .fixed_qkv_bias = true, .reads_sliding_window = true,
           .kv_heads = 32, .mlp_width = 22016, .first_window_layer = 28},
    Family{.name = "qwen3", .reads_sliding_window = true,
           .kv_heads = 32, .head_size = 128, .mlp_width = 22016, .first_window_layer = 28},
    Family{.name = "qwen3_moe", .reads_sliding_window = true, .reads_moe_options = true,
           .hidden_size = 2048, .layers = 24, .kv_heads = 4, .mlp_width = 6144,
           .experts = 128, .chosen = 8, .expert_width = 768, .renormalise = false},
};
// clang-format on

}  // namespace strait
