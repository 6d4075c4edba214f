#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "checkpoint/config.h"

namespace strait {
namespace {

// Far above any real model, and low enough that the largest products fit: experts times rows in an
// int, and the bytes of all layers in an int64_t.
constexpr int kMaxVocabulary = 1 << 22;
constexpr int kMaxContext = 1 << 26;
constexpr int kMaxWidth = 1 << 17;
constexpr int kMaxHeads = 1 << 10;
constexpr int kMaxHeadSize = 1 << 10;
constexpr int kMaxExperts = 1 << 12;
constexpr int kMaxTaps = 16;
constexpr int kMaxStreams = 16;
constexpr int kMaxPleLayers = 16;
constexpr int kMaxNgramOrder = 8;
constexpr int kMaxNgramHeads = 64;            // of one order
constexpr int kMaxNgramColumns = 4096;        // of one head
constexpr int kMaxNgramRows = 2'000'000'000;  // leaves room in an int for primes and padding

constexpr std::string_view kRemedy = "correct config.json or download it again";

// Settings go by their names in config.json, where the user can change them.
void check_range(std::string_view key, double value, double low, double high) {
  if (value >= low && value <= high) return;
  fail("the model's {} is {:.10g} but must be from {} to {}; {}", key, value, low, high, kRemedy);
}

void check_multiple(std::string_view key, int value, std::string_view unit_key, int unit) {
  if (value % unit == 0) return;
  fail("the model's {} ({}) is not a multiple of its {} ({}); {}", key, value, unit_key, unit,
       kRemedy);
}

void check_groups(std::string_view key, int heads, std::string_view group_key, int groups) {
  check_range(key, heads, 1, kMaxHeads);
  check_range(group_key, groups, 1, kMaxHeads);
  check_multiple(key, heads, group_key, groups);
}

void check_rope(const RopeConfig& rope, int head_size) {
  // Values turn in pairs, and an odd count takes one more along.
  check_range("rotary size (head_dim times partial_rotary_factor)", rope.size, 1,
              head_size - head_size % 2);
  check_range("rope_theta", rope.theta, 2, 1e30);
  check_range("rope factor", rope.factor, 1e-3, 1e6);
  check_range("rope attention_factor", rope.magnitude, 1e-3, 1e3);
  if (rope.scaling != RopeScaling::kYarn && rope.scaling != RopeScaling::kLlama3) return;

  const bool yarn = rope.scaling == RopeScaling::kYarn;
  check_range("original_max_position_embeddings", rope.original_context, 1, kMaxContext);
  check_range(yarn ? "beta_slow" : "low_freq_factor", rope.slow_turns, 1e-6, 1e6);
  check_range(yarn ? "beta_fast" : "high_freq_factor", rope.fast_turns, rope.slow_turns, 1e6);
}

void check_attention(const AttentionConfig& attention) {
  check_groups("num_attention_heads", attention.heads, "num_key_value_heads", attention.kv_heads);
  check_range("head_dim", attention.head_size, 2, kMaxHeadSize);
}

void check_gdn(const GdnConfig& gdn) {
  check_groups("linear_num_value_heads", gdn.value_heads, "linear_num_key_heads", gdn.key_heads);
  check_range("linear_key_head_dim", gdn.key_size, 1, kMaxHeadSize);
  check_range("linear_value_head_dim", gdn.value_size, 1, kMaxHeadSize);
  check_range("linear_conv_kernel_dim", gdn.conv_taps, 1, kMaxTaps);
}

void check_moe(const MoeConfig& moe) {
  check_range("num_experts", moe.experts, 1, kMaxExperts);
  check_range("num_experts_per_tok", moe.chosen, 1, moe.experts);
  check_range("moe_intermediate_size", moe.width, 1, kMaxWidth);
  check_range("shared_expert_intermediate_size", moe.shared_width, 0, kMaxWidth);
}

void check_indexer(const IndexerConfig& indexer, const RopeConfig& rope) {
  check_range("indexer_n_heads", indexer.heads, 1, kMaxHeads);
  check_range("indexer_head_dim (which must hold the rotary size)", indexer.head_size,
              rope.size + rope.size % 2, kMaxHeadSize);
  check_range("indexer_compress_ratio", indexer.block, 1, kMaxHeads);
  check_range("indexer_budget", indexer.budget, 1, kMaxWidth);
  check_multiple("indexer_budget", indexer.budget, "indexer_compress_ratio", indexer.block);
}

void check_ple(const PleConfig& ple, int vocabulary) {
  check_range("ngram_size", ple.order, 2, kMaxNgramOrder);
  check_range("heads_per_ngram", ple.heads_per_order, 1, kMaxNgramHeads);
  check_range("ple_embed_dim", ple.width, 1, std::min(kMaxWidth, ple.heads() * kMaxNgramColumns));
  check_multiple("ple_embed_dim", ple.width, "n-gram heads, heads_per_ngram * (ngram_size - 1)",
                 ple.heads());
  check_range("ple_conv_kernel_size", ple.conv_taps, 1, kMaxTaps);
  check_range("eos_token_id", ple.end_token, 0, vocabulary - 1);
  const int most_head_rows = kMaxNgramRows / ple.heads();
  check_range("ngram_vocab_size_base", ple.least_head_rows, 1, most_head_rows);
  check_range("make_ngram_vocab_size_divisible_by", ple.row_multiple, 1, kMaxWidth);
}

}  // namespace

void check_config(const ModelConfig& config) {
  check_range("vocab_size", config.vocabulary, 1, kMaxVocabulary);
  check_range("hidden_size", config.hidden_size, 1, kMaxWidth);
  check_range("num_hidden_layers", static_cast<double>(config.layers.size()), 1, kMaxLayers);
  check_range("rms_norm_eps", config.norm_epsilon, 0, 1);

  const auto uses = [&](auto kind, auto LayerConfig::* member) {
    return std::ranges::count(config.layers, kind, member) > 0;
  };
  if (uses(Mixer::kAttention, &LayerConfig::mixer)) {
    check_attention(config.attention);
    check_rope(config.rope, config.attention.head_size);
    if (config.indexer.heads != 0) check_indexer(config.indexer, config.rope);
  }
  check_range("hc_count", config.streams.count, 1, kMaxStreams);
  if (config.streams.count > 1) check_range("hc_lowrank", config.streams.rank, 1, kMaxWidth);
  check_range("number of ple_layer_ids", config.ple_layers(), 0,
              config.streams.count > 1 ? kMaxPleLayers : 0);
  if (config.ple_layers() > 0) check_ple(config.ple, config.vocabulary);
  if (uses(Mixer::kGdn, &LayerConfig::mixer)) check_gdn(config.gdn);
  if (uses(FeedForward::kMoe, &LayerConfig::feed_forward)) check_moe(config.moe);
  if (uses(FeedForward::kDense, &LayerConfig::feed_forward)) {
    check_range("intermediate_size", config.mlp.width, 1, kMaxWidth);
  }
  check_range("max_position_embeddings (with rope scaling)", config.context, 1, kMaxContext);
}

}  // namespace strait
