#include "checkpoint/gguf/tensors.h"

#include <cfloat>
#include <cmath>
#include <cstdlib>
#include <set>
#include <utility>

#include "base/error.h"
#include "checkpoint/gguf/view.h"

namespace strait::gguf {
namespace {

using Shape = std::vector<int64_t>;

struct Translation {
  std::map<std::string, View> views;
  std::map<std::string, std::vector<int64_t>> integers;  // which the file has as keys
};

RowMap from_row(int64_t first) {
  return [=](int64_t row) { return Place{first + row}; };
}

// The converter puts the two rows of a Llama head that turn together side by side.
RowMap unpaired(int64_t first, int head_size) {
  return [=](int64_t row) {
    const int64_t within = row % head_size;
    const int half = head_size / 2;
    return Place{first + row - within + within % half * 2 + within / half};
  };
}

// The file has -exp(A_log).
float to_a_log(const Tensor& tensor, float stored) {
  if (!(stored <= 0)) tensor.reject(fmt::format("has {}, but must be negative", stored));
  return std::log(std::max(-stored, FLT_MIN));
}

std::string to_text(const Shape& shape) {
  std::string text;
  for (const int64_t length : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", length);
  return "[" + text + "]";
}

// Goes through the model, and finds each of its tensors in the file.
class Translator {
 public:
  Translator(const Container& file, const ModelConfig& config)
      : file_(file), config_(config), hidden_(config.hidden_size), streams_(config.streams.count) {}

  Translation translate() && {
    linear("token_embd", "model.embed_tokens", config_.vocabulary, hidden_);
    if (!config_.tied_head) linear("output", "lm_head", config_.vocabulary, hidden_);
    if (streams_ > 1) {
      hyper_connection("output_hc_", "model.hyper_connection_mixer.", /*injects=*/false);
    } else {
      norm("output_norm", "model.norm", hidden_);
    }
    for (size_t index = 0; index < config_.layers.size(); ++index) {
      stored_prefix_ = fmt::format("blk.{}.", index);
      prefix_ = fmt::format("model.layers.{}.", index);
      layer(config_.layers[index]);
    }
    if (config_.draft_head) draft_head();
    for (const auto& [name, tensor] : file_.tensors()) {
      if (!taken_.contains(&tensor) && !is_spare(name)) tensor.reject("has no place in the model");
    }
    return std::move(found_);
  }

 private:
  struct Module {
    std::string stored;
    std::string name;
    int rows;
    bool paired = false;
  };

  void layer(const LayerConfig& layer) {
    if (streams_ > 1) {
      hyper_connection("hc_attn_", "attn_hyper_connection.", /*injects=*/true);
      hyper_connection("hc_ffn_", "mlp_hyper_connection.", /*injects=*/true);
    } else {
      norm("attn_norm", "input_layernorm", hidden_);
      norm(has("ffn_norm.weight") || !config_.attention.output_gate ? "ffn_norm"
                                                                    : "post_attention_norm",
           "post_attention_layernorm", hidden_);
    }
    if (layer.ple) ple();
    layer.mixer == Mixer::kGdn ? gdn() : attention();
    if (layer.feed_forward == FeedForward::kMoe) return moe();
    mlp("", "mlp.", config_.mlp);
  }

  // The block after the last layer. The model runs without it, so one that cannot be read is
  // dropped.
  void draft_head() {
    stored_prefix_ = fmt::format("blk.{}.", config_.layers.size());
    try {
      prefix_ = "mtp.";
      linear("nextn.eh_proj", "fc", hidden_, 2 * hidden_);
      norm("nextn.enorm", "pre_fc_norm_embedding", hidden_);
      norm("nextn.hnorm", "pre_fc_norm_hidden", hidden_);
      norm("nextn.shared_head_norm", "norm", hidden_);
      prefix_ = "mtp.layers.0.";
      layer(config_.draft_layer());
    } catch (const Error&) {
      std::erase_if(found_.views, [](const auto& view) { return view.first.starts_with("mtp."); });
    }
  }

  void hyper_connection(const std::string& stored, const std::string& path, bool injects) {
    const int rank = config_.streams.rank;
    norm(stored + "norm", path + "hc_norm", streams_ * hidden_);
    std::vector<Module> modules = {{stored + "down", path + "input_mix_weight_down", rank}};
    if (injects) modules.push_back({stored + "inject", path + "block_inject_weight", streams_});
    apart_or_fused(stored + "down_inject", modules, ".weight", streams_);
    linear(stored + "up", path + "input_mix_weight_up", streams_ * hidden_, rank);
  }

  void ple() {
    const PleConfig& shape = config_.ple;
    const int wide = streams_ * hidden_;
    linear("ple_key", "ple.key_proj", wide, shape.width);
    linear("ple_value", "ple.value_proj", hidden_, shape.width);
    for (const std::string name : {"norm_key", "norm_query", "norm_conv"}) {
      norm("ple_" + name, "ple." + name, wide);
    }
    small("ple_conv1d.weight", "ple.conv1d.weight", {wide, 1, shape.conv_taps});

    const std::string path = "ple.ple_embedding.";
    integers("ple.layer_multipliers", path + "layer_multipliers", shape.order);
    integers("ple.head_offsets", path + "ngram_heads_offsets", shape.heads());
    integers("ple.head_vocab_sizes", path + "ngram_heads_vocab_sizes", shape.heads());

    // The file keeps the table outside the layer.
    const std::string layer = std::exchange(stored_prefix_, "");
    const Tensor& table = file_.at("per_layer_token_embd.weight");
    matrix("per_layer_token_embd", path + "ngram_embedding.weight",
           {table.size() / table.columns(), table.columns()});
    stored_prefix_ = layer;
  }

  void indexer() {
    const int size = config_.indexer.head_size;
    const int queries = config_.indexer.heads * size;
    add("self_attn.indexer.index_qk_proj.weight",
        View::matrix(
            {queries + size, hidden_},
            {part("indexer.q_proj", {queries, hidden_}), part("indexer.k_proj", {size, hidden_})},
            [=](int64_t row) { return row < queries ? Place{row} : Place{row - queries, 1}; }));
    norm("indexer.q_norm", "self_attn.indexer.q_layernorm", size);
    norm("indexer.k_norm", "self_attn.indexer.k_layernorm", size);
  }

  void attention() {
    if (config_.indexer.heads > 0) indexer();
    const AttentionConfig& shape = config_.attention;
    const int queries = shape.heads * shape.head_size;
    const int keys = shape.kv_heads * shape.head_size;
    const bool paired = config_.architecture == "llama";
    const std::vector<Module> modules = {
        {"attn_q", "self_attn.q_proj", shape.output_gate ? 2 * queries : queries, paired},
        {"attn_k", "self_attn.k_proj", keys, paired},
        {"attn_v", "self_attn.v_proj", keys}};
    apart_or_fused("attn_qkv", modules, ".weight");
    if (shape.qkv_bias) apart_or_fused("attn_qkv", modules, ".bias");
    linear("attn_output", "self_attn.o_proj", hidden_, queries, shape.output_bias);
    if (!shape.qk_norm) return;
    norm("attn_q_norm", "self_attn.q_norm", shape.head_size);
    norm("attn_k_norm", "self_attn.k_norm", shape.head_size);
  }

  void gdn() {
    const GdnConfig& shape = config_.gdn;
    const int heads = shape.value_heads;
    const int values = heads * shape.value_size;
    const int channels = 2 * shape.key_heads * shape.key_size + values;
    if (shape.packed) {
      linear("ssm_in", "linear_attn.in_proj_qkvz", channels + values, hidden_);
      linear("ssm_ba", "linear_attn.in_proj_ba", 2 * heads, hidden_);
    } else {
      apart_or_fused("attn_qkv_gate",
                     {{"attn_qkv", "linear_attn.in_proj_qkv", channels},
                      {"attn_gate", "linear_attn.in_proj_z", values}},
                     ".weight");
      decay_projections();
    }
    small("ssm_conv1d.weight", "linear_attn.conv1d.weight", {channels, 1, shape.conv_taps});
    small("ssm_a", "linear_attn.A_log", {heads}, to_a_log);
    small(has("ssm_dt") ? "ssm_dt" : "ssm_dt.bias", "linear_attn.dt_bias", {heads});
    norm("ssm_norm", "linear_attn.norm", shape.value_size);
    linear("ssm_out", "linear_attn.out_proj", hidden_, values);
  }

  void decay_projections() {
    const int heads = config_.gdn.value_heads;
    const std::vector<Module> modules = {{"ssm_beta", "linear_attn.in_proj_b", heads},
                                         {"ssm_alpha", "linear_attn.in_proj_a", heads}};
    if (!has("ssm_ba.weight")) return apart_or_fused("ssm_beta_alpha", modules, ".weight");
    // Each key head has the b of its value heads, and then their a.
    const Part both = part("ssm_ba", {2L * heads, hidden_});
    const int64_t group = heads / config_.gdn.key_heads;
    int64_t first = 0;
    for (const Module& module : modules) {
      add(module.name + ".weight", View::matrix({heads, hidden_}, {both}, [=](int64_t row) {
            return Place{first + row / group * 2 * group + row % group};
          }));
      first += group;
    }
  }

  void mlp(const std::string& ending, const std::string& path, const MlpConfig& shape) {
    linear("ffn_gate" + ending, path + "gate_proj", shape.width, hidden_, shape.bias);
    linear("ffn_up" + ending, path + "up_proj", shape.width, hidden_, shape.bias);
    linear("ffn_down" + ending, path + "down_proj", hidden_, shape.width, shape.bias);
  }

  void moe() {
    const int64_t count = config_.moe.experts;
    const int64_t width = config_.moe.width;
    linear("ffn_gate_inp", "mlp.gate", config_.moe.experts, hidden_);
    matrix("ffn_down_exps", "mlp.experts.down_proj", {count, hidden_, width});
    const Shape both = {count, 2 * width, hidden_};
    if (has("ffn_gate_up_exps.weight")) {
      matrix("ffn_gate_up_exps", "mlp.experts.gate_up_proj", both);
    } else {
      const Shape one = {count, width, hidden_};
      add("mlp.experts.gate_up_proj",
          View::matrix(both, {part("ffn_gate_exps", one), part("ffn_up_exps", one)},
                       [=](int64_t row) {
                         return Place{row / (2 * width) * width + row % width,
                                      static_cast<size_t>(row / width % 2)};
                       }));
    }
    if (config_.moe.shared_width == 0) return;
    mlp("_shexp", "mlp.shared_expert.", {.width = config_.moe.shared_width});
    linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", 1, hidden_);
  }

  // The weights or biases of projections that the converter may have stacked in one tensor.
  void apart_or_fused(const std::string& fused, const std::vector<Module>& modules,
                      const std::string& ending, int streams = 1) {
    const int columns = streams * hidden_;
    const bool is_fused = has(fused + ending);
    int64_t total = 0;
    for (const Module& module : modules) total += module.rows;
    int64_t first = 0;
    for (const auto& [own, name, rows, paired] : modules) {
      const std::string stored = is_fused ? fused : own;
      const int64_t stored_rows = is_fused ? total : rows;
      const RowMap map = paired ? unpaired(first, config_.attention.head_size) : from_row(first);
      add(name + ending,
          ending == ".bias"
              ? View::small({rows}, take(stored + ending, {stored_rows}), map)
              : View::matrix({rows, columns}, {part(stored, {stored_rows, columns})}, map));
      if (is_fused) first += rows;
    }
  }

  void linear(const std::string& stored, const std::string& name, int rows, int columns,
              bool bias = false) {
    matrix(stored, name + ".weight", {rows, columns});
    if (bias) small(stored + ".bias", name + ".bias", {rows});
  }

  void matrix(const std::string& stored, const std::string& name, const Shape& shape) {
    add(name, View::matrix(shape, {part(stored, shape)}, from_row(0)));
  }

  void norm(const std::string& stored, const std::string& name, int width) {
    small(stored + ".weight", name + ".weight", {width});
  }

  void small(const std::string& stored, const std::string& name, const Shape& shape,
             View::Transform transform = nullptr) {
    add(name, View::small(shape, take(stored, shape), from_row(0), transform));
  }

  void integers(const std::string& ending, const std::string& name, int count) {
    const std::string key = key_of(ending);
    std::vector<int64_t> numbers = file_.keys().wide_integers(key);
    if (std::ssize(numbers) != count) {
      file_.keys().reject(key, fmt::format("has {} numbers, not {}", numbers.size(), count));
    }
    found_.integers.emplace(prefix_ + name, std::move(numbers));
  }

  std::string key_of(const std::string& ending) const {
    return *file_.keys().text("general.architecture") + "." + ending;
  }

  Part part(const std::string& stored, const Shape& shape) {
    Part part{&take(stored + ".weight", shape)};
    if (part.tensor->columns() != shape.back()) part.tensor->reject("is transposed");
    if (!layout_of(part.tensor->type().format).row_scale) return part;
    // The converter leaves out a scale of 1. Inputs are never narrowed to 4 bits.
    for (const std::string ending : {".input_scale", ".scale"}) {
      const std::string name = stored + ending;
      if (!has(name)) continue;
      const bool single = file_.at(stored_prefix_ + name).size() == 1;
      const Tensor& tensor = take(name, {single || shape.size() < 3 ? 1 : shape[0]});
      std::vector<float> scales = tensor.floats();
      if (!std::ranges::all_of(scales, [](float x) { return std::isfinite(x) && x >= 0; })) {
        tensor.reject("has a scale that is negative or not finite");
      }
      if (ending == ".scale") part.scales = std::move(scales);
    }
    return part;
  }

  // The converter drops axes of length 1.
  const Tensor& take(const std::string& stored, Shape shape) {
    const Tensor& tensor = file_.at(stored_prefix_ + stored);
    Shape found = tensor.shape;
    std::erase(found, 1);
    std::erase(shape, 1);
    if (found != shape) {
      tensor.reject(fmt::format("has shape {} where the keys imply {}", to_text(tensor.shape),
                                to_text(shape.empty() ? Shape{1} : shape)));
    }
    taken_.insert(&tensor);
    return tensor;
  }

  bool has(const std::string& stored) const { return file_.find(stored_prefix_ + stored); }

  void add(const std::string& name, View view) {
    found_.views.emplace(prefix_ + name, std::move(view));
  }

  // The vision tower, multi-token prediction, and what the config has taken in.
  bool is_spare(const std::string& name) const {
    if (name.starts_with("blk.")) {
      const int64_t block = std::strtoll(name.c_str() + 4, nullptr, 10);
      return block >= std::ssize(config_.layers) &&
             block < std::ranges::max(file_.keys().integers(key_of("block_count"), 0, INT32_MAX));
    }
    return name.starts_with("v.") || name.starts_with("mm.") || name.starts_with("mtp.") ||
           name == "rope_freqs.weight";
  }

  const Container& file_;
  const ModelConfig& config_;
  int hidden_;
  int streams_;
  std::string stored_prefix_;
  std::string prefix_;
  Translation found_;
  std::set<const Tensor*> taken_;
};

class Source final : public TensorSource {
 public:
  Source(std::shared_ptr<const Container> file, const ModelConfig& config)
      : file_(std::move(file)), found_(Translator(*file_, config).translate()) {}

  std::vector<std::string> names() const override {
    std::vector<std::string> names;
    names.reserve(found_.views.size());
    for (const auto& [name, view] : found_.views) names.push_back(name);
    return names;
  }

  const TensorInfo* find(const std::string& name) const override {
    const auto found = found_.views.find(name);
    return found == found_.views.end() ? nullptr : &found->second.info();
  }

  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const override {
    found_.views.at(name).read(offset, target);
  }

  std::unique_ptr<const MappedRows> map(const std::string& name) const override {
    return found_.views.at(name).map();
  }

  std::vector<int64_t> integers(const std::string& name) const override {
    const auto found = found_.integers.find(name);
    return found == found_.integers.end() ? std::vector<int64_t>() : found->second;
  }

 private:
  std::shared_ptr<const Container> file_;  // which the views point into
  Translation found_;
};

}  // namespace

std::unique_ptr<TensorSource> open_tensors(std::shared_ptr<const Container> file,
                                           const ModelConfig& config) {
  return std::make_unique<Source>(std::move(file), config);
}

}  // namespace strait::gguf
