#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/dtype.h"

namespace strait {

class Recipe;

inline constexpr int kMaxLayers = 512;

enum class Mixer : uint8_t { kAttention, kGdn };
enum class FeedForward : uint8_t { kDense, kMoe };

struct LayerConfig {
  Mixer mixer = Mixer::kAttention;
  FeedForward feed_forward = FeedForward::kDense;
  bool ple = false;  // starts by adding an embedding of the latest n-grams to the streams
};

struct AttentionConfig {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  bool qk_norm = false;
  bool output_gate = false;
  bool qkv_bias = false;
  bool output_bias = false;
};

enum class RopeScaling : uint8_t { kNone, kLinear, kYarn, kLlama3 };

struct RopeConfig {
  int size = 0;  // how many of a head's values turn
  double theta = 10000;
  RopeScaling scaling = RopeScaling::kNone;
  double factor = 1;
  int original_context = 0;

  // YaRN and llama3 leave alone a pair that turns more than `fast_turns` times over the original
  // context, slow down by `factor` one that turns less than `slow_turns` times, and blend between.
  double fast_turns = 32;
  double slow_turns = 1;
  bool truncate = true;  // YaRN's blend starts and ends on whole pairs
  double magnitude = 1;  // multiplies what turns

  // One for the frequency of each pair, or none. GGUF states llama3's scaling this way.
  std::vector<float> divisors;

  // Users turn YaRN on by adding its keys, and leave the stated context as it was.
  int scaled_context(int stated) const {
    if (scaling != RopeScaling::kYarn) return stated;
    return static_cast<int>(
        std::clamp<double>(std::round(original_context * factor), stated, INT32_MAX));
  }
};

struct GdnConfig {
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int conv_taps = 4;
  bool packed = false;        // q, k, v and z share a tensor, as do b and a, key head by key head
  bool interleaved = false;   // value heads take the key heads in turn, as GGUF orders them
  bool sigmoid_gate = false;  // of the output, in place of silu
};

// Hyper-connections: several residual streams, from which each block mixes its input.
struct StreamsConfig {
  int count = 1;  // 1 is a plain residual, with a norm before each block
  int rank = 0;   // of the matrices that weigh the streams
};

// Sparse attention: the indexer picks the blocks of tokens that a query attends to.
struct IndexerConfig {
  int heads = 0;  // 0 if attention is dense
  int head_size = 0;
  int budget = 0;  // tokens in the picked blocks
  int block = 0;   // tokens that share a key
};

// Per-layer embeddings: each head hashes an n-gram to a row of a table.
struct PleConfig {
  int order = 3;  // of the longest n-gram
  int heads_per_order = 8;
  int width = 0;  // of all heads together
  int conv_taps = 4;
  int end_token = 0;  // no n-gram reaches back past one
  int shards = 512;   // the most that a table is stored in

  // What the hash is built from. A checkpoint's own constants overrule these.
  int least_head_rows = 20'000'000;
  int row_multiple = 128;
  int seed = 1234;

  int heads() const { return (order - 1) * heads_per_order; }
};

struct MlpConfig {
  int width = 0;
  bool bias = false;
};

struct MoeConfig {
  int experts = 0;
  int chosen = 0;
  int width = 0;
  int shared_width = 0;  // 0 if there is no shared expert
  bool renormalise = true;
};

// A model's shape, whatever file it came from. A block that no layer uses may be left unset.
struct ModelConfig {
  std::string architecture;    // the family, such as "qwen3_5_moe"; only for display
  DType dtype = DType::kBF16;  // that the weights are said to be stored in
  int vocabulary = 0;
  int hidden_size = 0;
  int context = 0;  // the longest sequence, with what rope scaling adds
  bool tied_head = false;
  float norm_epsilon = 1e-6F;
  float norm_offset = 0;  // 1 where norms multiply by 1 + weight; the GDN's own norm never does
  std::vector<LayerConfig> layers;
  bool draft_head = false;  // is promised; a checkpoint's tensors have the last word

  AttentionConfig attention;
  RopeConfig rope;
  GdnConfig gdn;
  MlpConfig mlp;
  MoeConfig moe;
  StreamsConfig streams;
  IndexerConfig indexer;
  PleConfig ple;

  std::shared_ptr<const Recipe> recipe;  // what the config says is quantised; null if nothing is

  LayerConfig draft_layer() const { return {Mixer::kAttention, layers.back().feed_forward}; }

  int ple_layers() const {
    return static_cast<int>(std::ranges::count(layers, true, &LayerConfig::ple));
  }
};

// Where a config lies. `path` is that file, under any name, or its folder.
std::filesystem::path config_file(const std::filesystem::path& path);

// Reads a checkpoint's config.json, giving absent keys the defaults that transformers gives them.
// `overrides` is empty, or a JSON object to merge into it.
ModelConfig read_config(const std::filesystem::path& path, const std::string& overrides = {});

// Throws unless the sizes agree with each other and are small enough that every width fits an int
// and every byte count an int64_t. read_config() and record_model() both call it.
void check_config(const ModelConfig& config);

}  // namespace strait
