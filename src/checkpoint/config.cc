#include "checkpoint/config.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/config_overrides.h"
#include "checkpoint/family.h"
#include "checkpoint/json_object.h"
#include "checkpoint/quantised/read_recipe.h"
#include "checkpoint/streams_config.h"

namespace strait {
namespace {

[[noreturn]] void refuse(const JsonObject& json, std::string_view what, std::string_view remedy) {
  fail("{} asks for {}, which Strait does not support; {}", json.file(), what, remedy);
}

int positive(const JsonObject& json, std::string_view key, int fallback) {
  const int value = json.integer(key).value_or(fallback);
  if (value < 1) json.reject(key, "a positive number");
  return value;
}

double required_number(const JsonObject& json, std::string_view key) {
  const auto value = json.number(key);
  if (!value) json.reject(key, "a number");
  return *value;
}

const Family& find_family(const JsonObject& top) {
  const auto type = top.text("model_type");
  if (!type) fail("{} has no model_type; use the config.json of a transformers model", top.file());
  std::string known;
  for (const Family& family : kFamilies) {
    const std::string name(family.name);
    if (*type == name || (family.hybrid && *type == name + "_text")) return family;
    known += (known.empty() ? "" : ", ") + name;
  }
  refuse(top, "the architecture " + quote(*type), "use one of " + known);
}

void refuse_unsupported(const JsonObject& json) {
  const std::string activation = json.text("hidden_act").value_or("silu");
  if (activation != "silu" && activation != "swish") {
    refuse(json, "the hidden_act " + quote(activation), "use a model with silu");
  }
}

DType read_dtype(const JsonObject& top, const JsonObject& text) {
  for (const JsonObject* json : {&text, &top}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      const auto name = json->text(key);
      if (name == "bfloat16") return DType::kBF16;
      if (name == "float16") return DType::kF16;
      if (name == "float32") return DType::kF32;
    }
  }
  return DType::kBF16;
}

// One a layer, in the words of the layer_types key.
std::vector<std::string> read_layer_types(const JsonObject& json, const Family& family) {
  const int count = positive(json, "num_hidden_layers", family.layers);
  if (count > kMaxLayers) json.reject("num_hidden_layers", fmt::format("at most {}", kMaxLayers));
  if (auto listed = json.texts("layer_types")) {
    if (std::ssize(*listed) != count) {
      json.reject("layer_types", fmt::format("as long as num_hidden_layers ({})", count));
    }
    return std::move(*listed);
  }

  std::vector<std::string> types(count, "full_attention");
  if (family.hybrid) {
    const int interval = positive(json, "full_attention_interval", 4);
    for (int i = 0; i < count; ++i) {
      if ((i + 1) % interval != 0) types[i] = "linear_attention";
    }
  } else if (family.reads_sliding_window && json.flag("use_sliding_window").value_or(false) &&
             (json.integer("sliding_window") || !json.contains("sliding_window"))) {
    // qwen3_moe puts the window on every layer, whatever max_window_layers says.
    int first = family.first_window_layer;
    if (first > 0) first = json.integer("max_window_layers").value_or(first);
    std::fill(types.begin() + std::clamp(first, 0, count), types.end(), "sliding_attention");
  }
  return types;
}

Mixer mixer_of(const std::string& type, const JsonObject& json, const Family& family) {
  // "attention" and "mamba" are the older spellings.
  if (type == "full_attention" || type == "attention") return Mixer::kAttention;
  if (family.streams && type == "qwen_sparse_attention") return Mixer::kAttention;
  if (family.hybrid && (type == "linear_attention" || type == "mamba")) return Mixer::kGdn;
  if (type == "sliding_attention") {
    refuse(json, "a sliding window", "use a model without use_sliding_window");
  }
  refuse(json, fmt::format("the layer type {} in a {} model", quote(type), family.name),
         "correct layer_types");
}

std::vector<LayerConfig> read_layers(const JsonObject& json, const Family& family, int experts) {
  std::vector<int64_t> dense_layers;
  int sparse_step = 1;
  if (family.reads_moe_options) {
    dense_layers = json.integers("mlp_only_layers").value_or(dense_layers);
    sparse_step = positive(json, "decoder_sparse_step", 1);
  }
  std::vector<LayerConfig> layers;
  for (const std::string& type : read_layer_types(json, family)) {
    const int64_t index = std::ssize(layers);
    const bool sparse = experts != 0 && (index + 1) % sparse_step == 0 &&
                        std::ranges::count(dense_layers, index) == 0;
    layers.push_back(
        {mixer_of(type, json, family), sparse ? FeedForward::kMoe : FeedForward::kDense});
  }
  return layers;
}

AttentionConfig read_attention(const JsonObject& json, const Family& family, int hidden_size) {
  const int heads = positive(json, "num_attention_heads", family.heads);
  // An explicit null asks for as many key heads as query heads, in every family.
  const bool grouped = family.kv_heads > 0 && !json.contains("num_key_value_heads");
  const bool bias = !family.fixed_qkv_bias && json.flag("attention_bias").value_or(false);
  return {
      .heads = heads,
      .kv_heads = json.integer("num_key_value_heads").value_or(grouped ? family.kv_heads : heads),
      .head_size = json.integer("head_dim")
                       .value_or(family.head_size > 0 ? family.head_size : hidden_size / heads),
      .qk_norm = family.qk_norm,
      .output_gate = family.hybrid,
      .qkv_bias = bias || family.fixed_qkv_bias,
      .output_bias = bias,
  };
}

void read_yarn(const JsonObject& json, int context, RopeConfig& rope) {
  const auto nonzero = [&](std::string_view key) {
    const auto value = json.number(key);
    return value == 0 ? std::nullopt : value;
  };
  rope.factor = json.number("factor").value_or(1.0 * context / rope.original_context);
  rope.fast_turns = nonzero("beta_fast").value_or(32);
  rope.slow_turns = nonzero("beta_slow").value_or(1);
  rope.truncate = json.flag("truncate").value_or(true);

  const auto magnitude = [&](double weight) {
    return 1 + 0.1 * weight * std::log(std::max(rope.factor, 1.0));
  };
  const auto mscale = nonzero("mscale");
  const auto mscale_all = nonzero("mscale_all_dim");
  rope.magnitude = json.number("attention_factor")
                       .value_or(mscale && mscale_all ? magnitude(*mscale) / magnitude(*mscale_all)
                                                      : magnitude(1));
}

RopeConfig read_rope(const JsonObject& json, const Family& family, int head_size, int context) {
  // The older rope_scaling, unless empty, replaces the whole of rope_parameters.
  auto parameters = json.object("rope_scaling");
  if (!parameters || parameters->keys().empty()) parameters = json.object("rope_parameters");
  const auto number = [&](std::string_view key, double fallback) {
    const auto inner = parameters ? parameters->number(key) : std::nullopt;
    return inner ? *inner : json.number(key).value_or(fallback);
  };

  const double share = family.hybrid ? number("partial_rotary_factor", family.rotary_share) : 1;
  if (share <= 0 || share > 1) json.reject("partial_rotary_factor", "above 0 and at most 1");
  RopeConfig rope{.size = static_cast<int>(head_size * share), .theta = number("rope_theta", 1e4)};
  if (!parameters) return rope;
  if (parameters->contains("full_attention")) {
    refuse(json, "rope_parameters by layer type", "give one set for all layers");
  }

  const std::string type =
      parameters->text("rope_type").value_or(parameters->text("type").value_or("default"));
  if (type == "default") return rope;
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  rope.original_context = positive(json, kOriginal, positive(*parameters, kOriginal, context));
  if (type == "linear") {
    rope.scaling = RopeScaling::kLinear;
    rope.factor = required_number(*parameters, "factor");
  } else if (type == "llama3") {
    rope.scaling = RopeScaling::kLlama3;
    rope.factor = required_number(*parameters, "factor");
    rope.fast_turns = required_number(*parameters, "high_freq_factor");
    rope.slow_turns = required_number(*parameters, "low_freq_factor");
  } else if (type == "yarn") {
    rope.scaling = RopeScaling::kYarn;
    read_yarn(*parameters, context, rope);
  } else {
    refuse(json, "the rope type " + quote(type), "use default, linear, yarn or llama3");
  }
  return rope;
}

GdnConfig read_gdn(const JsonObject& json, const Family& family) {
  return {
      .key_heads = json.integer("linear_num_key_heads").value_or(16),
      .value_heads = json.integer("linear_num_value_heads").value_or(32),
      .key_size = json.integer("linear_key_head_dim").value_or(128),
      .value_size = json.integer("linear_value_head_dim").value_or(128),
      .conv_taps = json.integer("linear_conv_kernel_dim").value_or(4),
      .packed = family.packed_gdn,
  };
}

MoeConfig read_moe(const JsonObject& json, const Family& family) {
  MoeConfig moe{
      // transformers saves qwen3_moe's count under the first name; releases use the second.
      .experts = json.integer("num_local_experts")
                     .value_or(json.integer("num_experts").value_or(family.experts)),
      .chosen = json.integer("num_experts_per_tok").value_or(family.chosen),
      .width = json.integer("moe_intermediate_size").value_or(family.expert_width),
  };
  if (family.shared_width > 0) {
    moe.shared_width = positive(json, "shared_expert_intermediate_size", family.shared_width);
  }
  if (family.reads_moe_options || family.streams) {
    moe.renormalise = json.flag("norm_topk_prob").value_or(family.renormalise);
  }
  if (!family.reads_moe_options && moe.experts == 0) {
    json.reject("num_experts", "a positive number");
  }
  return moe;
}

}  // namespace

std::filesystem::path config_file(const std::filesystem::path& path) {
  std::error_code reported_on_opening;
  return std::filesystem::is_directory(path, reported_on_opening) ? path / "config.json" : path;
}

ModelConfig read_config(const std::filesystem::path& path, const std::string& overrides) {
  const JsonObject top = apply_overrides(JsonObject::read(config_file(path)), overrides);
  const Family& family = find_family(top);
  const JsonObject text = top.object("text_config").value_or(top);
  refuse_unsupported(top);
  refuse_unsupported(text);

  ModelConfig config;
  config.architecture = family.name;
  config.dtype = read_dtype(top, text);
  config.recipe =
      read_recipe(top.object("quantization_config") ? top : text, config_file(path), config.dtype);
  config.vocabulary = positive(text, "vocab_size", family.vocabulary);
  config.hidden_size = positive(text, "hidden_size", family.hidden_size);
  // The head belongs to the outermost model, so the outer key wins.
  config.tied_head =
      top.flag("tie_word_embeddings").value_or(text.flag("tie_word_embeddings").value_or(false));
  config.norm_epsilon = static_cast<float>(text.number("rms_norm_eps").value_or(1e-6));
  config.norm_offset = family.hybrid ? 1 : 0;

  config.attention = read_attention(text, family, config.hidden_size);
  const int context = positive(text, "max_position_embeddings", family.context);
  config.rope = read_rope(text, family, config.attention.head_size, context);
  config.context = config.rope.scaled_context(context);
  if (family.hybrid) config.gdn = read_gdn(text, family);
  config.mlp = {.width = text.integer("intermediate_size").value_or(family.mlp_width),
                .bias = family.reads_mlp_bias && text.flag("mlp_bias").value_or(false)};
  if (family.experts > 0) config.moe = read_moe(text, family);
  config.layers = read_layers(text, family, config.moe.experts);
  // Qwen3-Next has a head, and no key for it.
  config.draft_head = family.hybrid &&
                      text.integer("mtp_num_hidden_layers").value_or(family.packed_gdn ? 1 : 0) > 0;
  if (family.streams) read_streams_config(text, config);

  check_config(config);
  return config;
}

}  // namespace strait
