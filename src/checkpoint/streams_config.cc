#include "checkpoint/streams_config.h"

#include <fmt/format.h>

#include <algorithm>

namespace strait {
namespace {

int at_least(int least, const JsonObject& json, std::string_view key,
             std::optional<int> fallback = std::nullopt) {
  const std::optional<int> value = json.integer(key) ? json.integer(key) : fallback;
  if (!value || *value < least) json.reject(key, fmt::format("a number from {} up", least));
  return *value;
}

IndexerConfig read_indexer(const JsonObject& json) {
  const IndexerConfig indexer{.heads = at_least(1, json, "indexer_n_heads"),
                              .head_size = at_least(1, json, "indexer_head_dim"),
                              .budget = at_least(1, json, "indexer_budget"),
                              .block = at_least(1, json, "indexer_compress_ratio")};
  if (json.integer("indexer_kv_heads") != 1) json.reject("indexer_kv_heads", "1");
  return indexer;
}

PleConfig read_ple(const JsonObject& json, const ModelConfig& config) {
  const auto ends = json.integers("eos_token_id");
  if (!ends || ends->empty() || ends->front() < 0 || ends->front() >= config.vocabulary) {
    json.reject("eos_token_id", "a token of the vocabulary, since n-grams end at it");
  }
  const PleConfig usual;
  return {
      .order = json.integer("ngram_size").value_or(usual.order),
      .heads_per_order = json.integer("heads_per_ngram").value_or(usual.heads_per_order),
      .width = json.integer("ple_embed_dim").value_or(config.hidden_size),
      .conv_taps = json.integer("ple_conv_kernel_size").value_or(usual.conv_taps),
      .end_token = static_cast<int>(ends->front()),
      .shards = at_least(1, json, "split_ngram_parts", usual.shards),
      .least_head_rows = json.integer("ngram_vocab_size_base").value_or(usual.least_head_rows),
      .row_multiple =
          json.integer("make_ngram_vocab_size_divisible_by").value_or(usual.row_multiple),
      .seed = json.integer("seed").value_or(usual.seed),
  };
}

}  // namespace

void read_streams_config(const JsonObject& json, ModelConfig& config) {
  config.streams = {at_least(2, json, "hc_count", 4), json.integer("hc_lowrank").value_or(320)};

  const std::string gate = json.text("output_gate_type").value_or("silu");
  config.gdn.sigmoid_gate = gate == "sigmoid";
  if (gate != "sigmoid" && gate != "silu" && gate != "swish") {
    json.reject("output_gate_type", "sigmoid or silu");
  }

  if (std::ranges::count(config.layers, Mixer::kAttention, &LayerConfig::mixer) > 0) {
    config.indexer = read_indexer(json);
  }

  for (const int64_t id : json.integers("ple_layer_ids").value_or(std::vector<int64_t>())) {
    if (id < 1 || id > std::ssize(config.layers) || config.layers[id - 1].mixer != Mixer::kGdn) {
      json.reject("ple_layer_ids",
                  fmt::format("linear_attention layers, counted from 1, which {} is not", id));
    }
    config.layers[id - 1].ple = true;
  }
  if (config.ple_layers() > 0) config.ple = read_ple(json, config);
}

}  // namespace strait
