#include "checkpoint/gguf/config.h"

#include <array>
#include <cmath>

#include "base/quote.h"
#include "checkpoint/family.h"

namespace strait::gguf {
namespace {

// GGUF spells a family's name without its underscores.
std::string architecture_of(const Family& family) {
  std::string name(family.name);
  std::erase(name, '_');
  return name;
}

const Family& find_family(const Metadata& keys) {
  const auto name = keys.text("general.architecture");
  if (!name) keys.reject("general.architecture", "is missing");
  if (const std::string type = keys.text("general.type").value_or("model");
      type != "model" || name == "clip") {
    fail("{} is no language model but an add-on ({}); name the model's main GGUF file",
         keys.file_name(), quote(name == "clip" ? "mmproj" : type));
  }
  std::string known;
  for (const Family& family : kFamilies) {
    if (*name == architecture_of(family)) return family;
    known += (known.empty() ? "" : ", ") + architecture_of(family);
  }
  fail("{} has the architecture {}, which Strait does not support; use one of {}", keys.file_name(),
       quote(*name), known);
}

class ConfigReader {
 public:
  explicit ConfigReader(const Container& file)
      : file_(file),
        keys_(file.keys()),
        family_(find_family(keys_)),
        prefix_(architecture_of(family_) + ".") {}

  ModelConfig read() const {
    refuse_unsupported();
    ModelConfig config;
    config.architecture = family_.name;
    config.hidden_size = size("embedding_length");
    const int64_t rows = file_.at("token_embd.weight").size() / config.hidden_size;
    config.vocabulary = static_cast<int>(std::clamp<int64_t>(rows, 1, INT32_MAX));
    config.tied_head = file_.find("output.weight") == nullptr;
    config.norm_epsilon = static_cast<float>(required("attention.layer_norm_rms_epsilon", 0, 1));
    config.norm_offset = 0;  // the converter has added the 1
    config.layers = layers();
    config.draft_head = family_.hybrid && !family_.streams && size("nextn_predict_layers", 0) > 0;

    config.attention = attention(config.hidden_size);
    const int context = size("context_length");
    config.rope = rope(config.attention.head_size, context);
    config.context = config.rope.scaled_context(context);
    if (family_.hybrid) config.gdn = gdn();
    if (any_layer_has("ffn_down.weight") || family_.experts == 0) {
      config.mlp = {size("feed_forward_length"), any_layer_has("ffn_down.bias")};
    }
    if (family_.experts > 0) config.moe = moe();
    if (family_.streams) add_streams(config);
    return config;
  }

 private:
  static constexpr int kMaxSize = 1 << 26;

  // A size may be listed layer by layer, with 0 for the layers that have no use for it.
  int size(const std::string& key, std::optional<int> fallback = std::nullopt) const {
    std::vector<int> sizes = keys_.integers(prefix_ + key, 0, kMaxSize);
    if (sizes.empty() && !fallback) keys_.reject(prefix_ + key, "is missing");
    std::erase(sizes, 0);
    if (sizes.empty() && !fallback) keys_.reject(prefix_ + key, "must be above 0");
    if (sizes.empty()) return *fallback;
    if (std::ranges::count(sizes, sizes[0]) != std::ssize(sizes)) {
      refuse(prefix_ + key, "layers of different sizes");
    }
    return sizes[0];
  }

  std::optional<double> number(const std::string& key, double low, double high) const {
    return keys_.number(prefix_ + key, low, high);
  }

  double required(const std::string& key, double low, double high) const {
    const auto value = number(key, low, high);
    if (!value) keys_.reject(prefix_ + key, "is missing");
    return *value;
  }

  bool any_layer_has(std::string_view ending) const {
    return std::ranges::any_of(file_.tensors(), [&](const auto& entry) {
      const std::string_view name = entry.first;
      return name.starts_with("blk.") && name.substr(name.find('.', 4) + 1) == ending;
    });
  }

  [[noreturn]] void refuse(const std::string& key, std::string_view what) const {
    fail("key {} in {} asks for {}, which Strait does not support; use another model", quote(key),
         keys_.file_name(), what);
  }

  void refuse_unsupported() const {
    if (const char* key = "prism.hadamard.version"; keys_.contains(key)) {
      refuse(key, "weights with a Hadamard transform");
    }
    if (!keys_.flag(prefix_ + "attention.causal").value_or(true)) {
      refuse(prefix_ + "attention.causal", "attention in both directions");
    }
    if (number("attention.scale", 0, 1e6).value_or(0) != 0) {
      refuse(prefix_ + "attention.scale", "a scale of its own");
    }
    if (family_.experts == 0 && size("expert_count", 0) > 0) {
      refuse(prefix_ + "expert_count", "experts in a dense family");
    }
  }

  std::vector<LayerConfig> layers() const {
    const int blocks = size("block_count");
    // The last blocks are those of multi-token prediction.
    const int count = blocks - size("nextn_predict_layers", 0);
    if (count < 1 || count > kMaxLayers) {
      keys_.reject(prefix_ + "block_count",
                   fmt::format("leaves {} layers, not from 1 to {}", count, kMaxLayers));
    }
    const std::string listed = prefix_ + "attention.recurrent_layers";
    const std::vector<int> recurrent = keys_.integers(listed, 0, 1);
    if (!recurrent.empty() && std::ssize(recurrent) < count) {
      keys_.reject(listed, fmt::format("has fewer entries than the {} layers", count));
    }
    const std::vector<int> kv_heads =
        keys_.integers(prefix_ + "attention.head_count_kv", 0, kMaxSize);
    const bool gaps_in_heads = std::ssize(kv_heads) >= count && std::ranges::count(kv_heads, 0) > 0;
    const int interval = size("full_attention_interval", 4);

    std::vector<LayerConfig> layers(count);
    for (int i = 0; i < count; ++i) {
      const bool is_gdn = !recurrent.empty() ? recurrent[i] == 1
                          : gaps_in_heads    ? kv_heads[i] == 0
                                             : (i + 1) % interval != 0;
      if (family_.hybrid && is_gdn) layers[i].mixer = Mixer::kGdn;
      if (family_.experts > 0 && !file_.find(fmt::format("blk.{}.ffn_down.weight", i))) {
        layers[i].feed_forward = FeedForward::kMoe;
      }
    }
    return layers;
  }

  AttentionConfig attention(int hidden_size) const {
    const int heads = size("attention.head_count");
    const int head_size = size("attention.key_length", hidden_size / heads);
    if (size("attention.value_length", head_size) != head_size) {
      refuse(prefix_ + "attention.value_length", "values of another size than keys");
    }
    return {.heads = heads,
            .kv_heads = size("attention.head_count_kv", heads),
            .head_size = head_size,
            .qk_norm = family_.qk_norm,
            .output_gate = family_.hybrid,
            .qkv_bias = any_layer_has("attn_q.bias") || any_layer_has("attn_qkv.bias"),
            .output_bias = any_layer_has("attn_output.bias")};
  }

  RopeConfig rope(int head_size, int context) const {
    RopeConfig rope{.size = size("rope.dimension_count", head_size),
                    .theta = number("rope.freq_base", 2, 1e30).value_or(1e4)};
    // Only whole heads of a Llama are put back into the order that the rotation expects.
    if (!family_.hybrid && (rope.size != head_size || head_size % 2 != 0)) {
      refuse(prefix_ + "rope.dimension_count", "a rotation of part of each head");
    }
    if (const Tensor* divisors = file_.find("rope_freqs.weight")) {
      if (divisors->size() != ceil_div(rope.size, 2)) divisors->reject("has not one number a pair");
      rope.divisors = divisors->floats();
      if (!std::ranges::all_of(rope.divisors, [](float x) { return x >= 1e-3 && x <= 1e30; })) {
        divisors->reject("has a number that is no divisor of a frequency");
      }
    }

    const std::string type = keys_.text(prefix_ + "rope.scaling.type").value_or("linear");
    if (type != "none" && type != "linear" && type != "yarn") {
      refuse(prefix_ + "rope.scaling.type", "the scaling " + quote(type));
    }
    const double factor = number("rope.scaling.factor", 0, 1e6)
                              .value_or(number("rope.scale_linear", 0, 1e6).value_or(0));
    if (type != "none" && factor > 0) {
      rope.scaling = type == "yarn" ? RopeScaling::kYarn : RopeScaling::kLinear;
      rope.factor = factor;
      rope.original_context = size("rope.scaling.original_context_length", context);
    }
    if (rope.scaling == RopeScaling::kYarn) {
      rope.fast_turns = number("rope.scaling.yarn_beta_fast", 1e-6, 1e6).value_or(32);
      rope.slow_turns = number("rope.scaling.yarn_beta_slow", 1e-6, 1e6).value_or(1);
      rope.truncate = keys_.flag(prefix_ + "rope.scaling.yarn_truncate").value_or(true);
      rope.magnitude = number("rope.scaling.yarn_attn_factor", 1e-3, 1e3)
                           .value_or(1 + 0.1 * std::log(std::max(factor, 1.0)));
    }
    rope.magnitude *= number("rope.scaling.attn_factor", 1e-3, 1e3).value_or(1);
    return rope;
  }

  GdnConfig gdn() const {
    GdnConfig gdn{.key_heads = size("ssm.group_count"),
                  .value_heads = size("ssm.time_step_rank"),
                  .key_size = size("ssm.state_size"),
                  .conv_taps = size("ssm.conv_kernel"),
                  .packed = any_layer_has("ssm_in.weight")};
    gdn.value_size = size("ssm.inner_size") / gdn.value_heads;
    // The converter reorders the value heads of every family but Qwen3-Next. Ollama has a key.
    gdn.interleaved = keys_.flag(prefix_ + "ssm.v_head_reordered").value_or(!family_.packed_gdn);
    gdn.sigmoid_gate = family_.streams;  // which no key states
    return gdn;
  }

  MoeConfig moe() const {
    return {
        .experts = size("expert_count"),
        .chosen = size("expert_used_count"),
        .width = size("expert_feed_forward_length"),
        .shared_width = family_.shared_width > 0 ? size("expert_shared_feed_forward_length") : 0,
        .renormalise = keys_.flag(prefix_ + "expert_weights_norm").value_or(true)};
  }

  void add_streams(ModelConfig& config) const {
    config.streams = {size("hyper_connection.count"), size("hyper_connection.low_rank")};
    if (config.streams.count < 2) keys_.reject(prefix_ + "hyper_connection.count", "is below 2");
    config.indexer = {.heads = size("attention.indexer.head_count"),
                      .head_size = size("attention.indexer.key_length"),
                      .budget = size("attention.indexer.top_k"),
                      .block = size("attention.compress_ratios")};

    const std::string listed = prefix_ + "ple.layers";
    const std::vector<int> layers =
        keys_.integers(listed, 0, static_cast<int>(config.layers.size()) - 1);
    if (layers.empty()) return;
    if (layers.size() > 1) keys_.reject(listed, "has several layers, but a file has one table");
    if (config.layers[layers[0]].mixer != Mixer::kGdn) keys_.reject(listed, "is no GDN layer");
    config.layers[layers[0]].ple = true;
    config.ple = ple();
  }

  PleConfig ple() const {
    const std::string end_key = prefix_ + "ple.eos_token_id";
    const std::optional<int> end_token = keys_.integer(end_key, 0, kMaxSize);
    if (!end_token) keys_.reject(end_key, "is missing");
    const std::string sizes_key = prefix_ + "ple.head_vocab_sizes";
    const std::vector<int> head_sizes = keys_.integers(sizes_key, 1, INT32_MAX);
    if (head_sizes.empty()) keys_.reject(sizes_key, "is missing");

    PleConfig ple{.order = size("ple.ngram_size"),
                  .heads_per_order = size("ple.heads_per_ngram"),
                  .conv_taps = size("ple.conv_kernel"),
                  .end_token = *end_token,
                  .least_head_rows = std::ranges::min(head_sizes)};
    if (std::ssize(head_sizes) != (ple.order - int64_t{1}) * ple.heads_per_order) {
      keys_.reject(sizes_key, "has not one size for each n-gram head");
    }
    const int64_t columns = file_.at("per_layer_token_embd.weight").columns();
    ple.width = static_cast<int>(
        std::min<int64_t>(std::min<int64_t>(columns, kMaxSize) * ple.heads(), INT32_MAX));
    return ple;
  }

  const Container& file_;
  const Metadata& keys_;
  const Family& family_;
  std::string prefix_;
};

}  // namespace

ModelConfig read_config(const Container& file) {
  ModelConfig config = ConfigReader(file).read();
  try {
    check_config(config);
  } catch (const Error& error) {
    const std::string_view message = error.what();  // whose remedy is for a config.json
    fail("by the keys of {}, {}; download or convert the file again", file.keys().file_name(),
         message.substr(0, message.find(';')));
  }
  return config;
}

GenerationConfig read_generation_config(const Metadata& keys) {
  const std::string sampling = "general.sampling.";
  GenerationConfig config{
      .temperature = keys.number(sampling + "temp", 0, 100),
      .top_p = keys.number(sampling + "top_p", 0, 1),
      .min_p = keys.number(sampling + "min_p", 0, 1),
      .repetition_penalty = keys.number(sampling + "penalty_repeat", 0.01, 100)};
  // Both 0 and -1 are in use for "off".
  if (const auto top_k = keys.integer(sampling + "top_k", -1, INT32_MAX)) {
    config.top_k = std::max(*top_k, 0);
  }
  for (const std::string key : {"eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id"}) {
    for (const int id : keys.integers("tokenizer.ggml." + key, -1, INT32_MAX)) {
      if (id >= 0) config.stop_tokens.push_back(id);
    }
  }
  std::vector<int32_t>& stops = config.stop_tokens;
  std::ranges::sort(stops);
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  return config;
}

}  // namespace strait::gguf
