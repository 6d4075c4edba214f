#include "checkpoint/quantised/read_recipe.h"

#include <cctype>
#include <functional>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/quantised/recipe.h"
#include "checkpoint/tensor_name.h"

namespace strait {
namespace {

constexpr int kFp8Block = layout_of(Format::kFp8Block).block;
constexpr int kNvfp4Group = layout_of(Format::kNvfp4).group;
constexpr int kLeastInt4Group = layout_of(Format::kInt4G32).block;

[[noreturn]] void refuse(const JsonObject& json, const std::string& what) {
  fail(
      "{} asks for {}, which Strait does not support; use an FP8, NVFP4, INT4, GGUF or BF16 "
      "release",
      json.file(), what);
}

// In lower case, since writers differ.
std::string word(const JsonObject& json, std::string_view key, std::string fallback = "") {
  std::string text = json.text(key).value_or(std::move(fallback));
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return text;
}

std::vector<std::string> list(const JsonObject& json, std::string_view key) {
  return json.texts(key).value_or(std::vector<std::string>());
}

JsonObject member(const JsonObject& json, std::string_view key) {
  const std::optional<JsonObject> found = json.object(key);
  if (!found) json.reject(key, "an object");
  return *found;
}

Rule fp8_blocks(const JsonObject& json, const std::vector<int64_t>& size, bool fp8_input) {
  if (size.size() != 2 || size[0] < 1 || size[1] < 1 || (size[0] | size[1]) > INT32_MAX / 2 ||
      size[1] % kFp8Block != 0) {
    refuse(json, fmt::format("FP8 blocks whose width is not a multiple of {}", kFp8Block));
  }
  return {Format::kFp8Block, fp8_input, static_cast<int>(size[1]), static_cast<int>(size[0])};
}

// A `group` below 1 is a whole row.
Rule int4_groups(const JsonObject& json, int bits, int group, DType scales) {
  if (bits != 4) refuse(json, fmt::format("{}-bit integer weights", bits));
  if (group < 0) group = 0;
  if (group % kLeastInt4Group != 0) {
    refuse(json, fmt::format("the group_size {}, not a multiple of {}", group, kLeastInt4Group));
  }
  return {.format = int4_format(group, scales), .group = group};
}

// For the producers that quantise every linear layer but the head and those on a list. The rule
// also serves any other module that is stored quantised, as a router can be.
void add_linears(const JsonObject& json, const Rule& rule, Recipe& recipe) {
  recipe.add(glob_pattern("*"), rule);
  recipe.ignore(std::not_fn(is_linear));
  if (!json.flag("lm_head").value_or(false)) recipe.ignore(part_pattern("lm_head"));
  for (const char* key : {"modules_to_not_convert", "ignored_layers"}) {
    for (const std::string& part : list(json, key)) recipe.ignore(part_pattern(part));
  }
}

void read_fp8(const JsonObject& json, Recipe& recipe) {
  if (const std::string type = word(json, "fmt", "e4m3"); type != "e4m3") {
    refuse(json, "the FP8 type " + quote(type));
  }
  for (const std::string& module : list(json, "modules_to_convert")) {
    recipe.fp8_ngram_table |= !ngram_table_of(module).empty();
  }
  const auto block = json.integers("weight_block_size");
  add_linears(json, block ? fp8_blocks(json, *block, true) : Rule{Format::kFp8, true}, recipe);
}

// What `own` says of some modules overrules the whole model's settings.
Rule gptq_rule(const JsonObject& json, const JsonObject& own) {
  Rule rule = int4_groups(
      json, own.integer("bits").value_or(json.integer("bits").value_or(4)),
      own.integer("group_size").value_or(json.integer("group_size").value_or(128)), DType::kF16);
  rule.zero_points = !own.flag("sym").value_or(json.flag("sym").value_or(true));
  rule.column_order = own.flag("desc_act").value_or(json.flag("desc_act").value_or(false));
  return rule;
}

void read_gptq(const JsonObject& json, Recipe& recipe) {
  const std::string format = word(json, "checkpoint_format", word(json, "format", "gptq"));
  if (format != "gptq" && format != "gptq_v2") refuse(json, "the GPTQ format " + quote(format));
  recipe.zero_point_shift = format == "gptq" ? 1 : 0;
  if (const auto dynamic = json.object("dynamic")) {
    for (const std::string& key : dynamic->keys()) {
      if (key.starts_with("-:")) {
        recipe.ignore(regex_pattern(key.substr(2)));
      } else {
        recipe.add(regex_pattern(key.substr(key.starts_with("+:") ? 2 : 0)),
                   gptq_rule(json, member(*dynamic, key)));
      }
    }
  }
  add_linears(json, gptq_rule(json, json), recipe);
}

// Intel's AutoRound stores its weights as GPTQ or AWQ does.
void read_auto_round(const JsonObject& json, Recipe& recipe) {
  const std::string packing = word(json, "packing_format", word(json, "backend"));
  if (packing == "auto_round:auto_gptq" || packing == "auto_round:gptq") {
    recipe.zero_point_shift = 1;
  } else if (packing == "auto_round" || packing == "auto_round:gptqmodel") {
    recipe.zero_point_shift = 0;
  } else if (packing != "auto_round:auto_awq" && packing != "auto_round:awq") {
    refuse(json, "the AutoRound packing_format " + quote(packing));
  }
  if (const std::string type = word(json, "data_type", "int"); type != "int") {
    refuse(json, "the AutoRound data_type " + quote(type));
  }
  for (const std::string key : {"rotation_config", "spinquant_config"}) {
    if (json.object(key)) refuse(json, "a " + key);
  }
  if (const auto extra = json.object("extra_config")) {
    for (const std::string& key : extra->keys()) {
      const JsonObject own = member(*extra, key);
      const bool is_regex = key.find_first_of(R"(*+?^$([{|\)") != std::string::npos;
      if (own.integer("bits").value_or(0) >= 16) {
        recipe.ignore(is_regex ? regex_pattern(".*(?:" + key + ")") : part_pattern(key));
      } else if (is_regex) {
        recipe.add(regex_pattern(".*(?:" + key + ")"), gptq_rule(json, own));
      } else {
        recipe.add(key, gptq_rule(json, own));
      }
    }
  }
  add_linears(json, gptq_rule(json, json), recipe);
}

void read_awq(const JsonObject& json, Recipe& recipe) {
  const std::string version = word(json, "version", word(json, "format", "gemm"));
  if (version != "gemm") refuse(json, "the AWQ version " + quote(version));
  add_linears(json,
              int4_groups(json, json.integer("bits").value_or(4),
                          json.integer("group_size").value_or(128), DType::kF16),
              recipe);
}

Rule modelopt_rule(const JsonObject& json, const std::string& modules) {
  const std::string algorithm = word(json, "quant_algo");
  if (algorithm == "fp8" || algorithm == "fp8_per_channel_per_token") return {Format::kFp8, true};
  if (algorithm == "fp8_pb_wo" || algorithm == "fp8_block_scales") {
    return {Format::kFp8Block, algorithm != "fp8_pb_wo", kFp8Block, kFp8Block};
  }
  if (algorithm != "nvfp4" && algorithm != "w4a16_nvfp4") {
    refuse(json, fmt::format("the quant_algo {} for {}",
                             quote(json.text("quant_algo").value_or("")), modules));
  }
  if (const int group = json.integer("group_size").value_or(kNvfp4Group); group != kNvfp4Group) {
    refuse(json, fmt::format("NVFP4 in groups of {} for {}", group, modules));
  }
  return {Format::kNvfp4};
}

void read_modelopt(const JsonObject& outer, Recipe& recipe) {
  const JsonObject json = outer.object("quantization").value_or(outer);
  if (const auto layers = json.object("quantized_layers"); layers && !layers->keys().empty()) {
    for (const std::string& module : layers->keys()) {
      const Rule rule = modelopt_rule(member(*layers, module), quote(module));
      recipe.add(module, rule);
      if (ngram_table_of(module).empty()) continue;
      if (!is_fp8(rule.format)) refuse(json, "an n-gram table in NVFP4");
      recipe.fp8_ngram_table = true;
    }
  } else if (const std::string all = word(json, "quant_algo");
             !all.empty() && all != "mixed_precision") {
    recipe.add(is_linear, modelopt_rule(json, "its weights"));
  }
  for (const char* key : {"ignore", "exclude_modules"}) {
    for (const std::string& glob : list(json, key)) {
      recipe.ignore(glob_pattern(glob));
      recipe.ignore(glob_pattern(glob + ".*"));
    }
  }
}

// The other orders, "weight" and "static", leave no trace in the file.
bool groups_in_activation_order(const JsonObject& weights) {
  if (weights.is_flag("actorder")) return *weights.flag("actorder");
  const std::string order = word(weights, "actorder");
  return order == "group" || order == "dynamic";
}

Rule compressed_tensors_rule(const JsonObject& scheme, const std::string& name, DType dtype) {
  const JsonObject weights = member(scheme, "weights");
  const std::string type = word(weights, "type", "int");
  const int bits = weights.integer("num_bits").value_or(8);
  const int group = weights.integer("group_size").value_or(0);
  if (type == "int") {
    Rule rule = int4_groups(weights, bits, group, dtype);
    rule.zero_points = !weights.flag("symmetric").value_or(true);
    rule.column_order = groups_in_activation_order(weights);
    return rule;
  }
  if (type == "float" && bits == 4 && group == kNvfp4Group) return {Format::kNvfp4};
  if (type != "float" || bits != 8) {
    refuse(scheme, fmt::format("{}-bit {} weights with the group_size {} in {}", bits, quote(type),
                               group, quote(name)));
  }
  const bool fp8_input = scheme.object("input_activations").has_value();
  if (word(weights, "strategy") == "block") {
    return fp8_blocks(weights, weights.integers("block_structure").value_or(std::vector<int64_t>()),
                      fp8_input);
  }
  return group > 0 ? fp8_blocks(weights, {1, group}, fp8_input) : Rule{Format::kFp8, fp8_input};
}

void read_compressed_tensors(const JsonObject& json, DType dtype, Recipe& recipe) {
  const std::string format = word(json, "format", "dense");
  if (format != "dense" && format != "mixed-precision" && format != "float-quantized" &&
      format != "naive-quantized" && format != "pack-quantized" &&
      format != "nvfp4-pack-quantized") {
    refuse(json, "the compressed-tensors format " + quote(format));
  }
  // Some transforms rotate activations at run time and leave no tensor to show it.
  if (const auto transforms = json.object("transform_config");
      transforms && !transforms->keys().empty()) {
    refuse(json, "a transform_config");
  }
  for (const std::string& entry : list(json, "ignore")) {
    recipe.ignore(entry.starts_with("re:") ? regex_pattern(entry.substr(3)) : glob_pattern(entry));
  }
  const auto groups = json.object("config_groups");
  if (!groups) return;
  std::vector<Rule> of_linears;  // a class is the weakest kind of target
  for (const std::string& name : groups->keys()) {
    const JsonObject scheme = member(*groups, name);
    if (!scheme.object("weights")) continue;
    const Rule rule = compressed_tensors_rule(scheme, name, dtype);
    for (const std::string& target : list(scheme, "targets")) {
      if (target == "Linear") {
        of_linears.push_back(rule);
      } else if (target.starts_with("re:")) {
        recipe.add(regex_pattern(target.substr(3)), rule);
      } else {
        recipe.add(target == "Embedding" ? "embed_tokens" : target, rule);
      }
    }
  }
  for (const Rule& rule : of_linears) recipe.add(is_linear, rule);
}

// Some releases say this beside the model's sizes, and nothing of it in their recipe.
bool states_fp8_table(const JsonObject& config) {
  const JsonObject text = config.object("text_config").value_or(config);
  const std::string dtype = word(text, "ple_embedding_dtype", "bfloat16");
  if (dtype == "float8_e4m3fn" || dtype == "fp8") return true;
  if (dtype == "bfloat16" || dtype == "float16" || dtype == "float32") return false;
  refuse(text, "an n-gram table with the ple_embedding_dtype " + quote(dtype));
}

}  // namespace

std::shared_ptr<const Recipe> read_recipe(const JsonObject& config,
                                          const std::filesystem::path& config_file, DType dtype) {
  const auto beside = [&](const char* name) -> std::optional<JsonObject> {
    const std::filesystem::path path = config_file.parent_path() / name;
    if (config_file.filename() != "config.json" || !exists(path)) return std::nullopt;
    return JsonObject::read(path);
  };
  std::optional<JsonObject> json = config.object("quantization_config");
  std::string method =
      json ? word(*json, "quant_method", json->contains("quant_algo") ? "modelopt" : "") : "";
  if (!json || method.starts_with("modelopt")) {
    // ModelOpt's own file is the fuller of the two.
    if (const auto own = beside("hf_quant_config.json")) json = own;
    method = "modelopt";
  }
  if (!json) {
    json = beside("quantize_config.json");
    if (!json) return nullptr;
    method = word(*json, "quant_method", "gptq");
  }

  auto recipe = std::make_shared<Recipe>();
  recipe->fp8_ngram_table = states_fp8_table(config);
  if (method == "modelopt") {
    read_modelopt(*json, *recipe);
  } else if (method == "fp8") {
    read_fp8(*json, *recipe);
  } else if (method == "compressed-tensors") {
    read_compressed_tensors(*json, dtype, *recipe);
  } else if (method == "gptq") {
    read_gptq(*json, *recipe);
  } else if (method == "awq") {
    read_awq(*json, *recipe);
  } else if (method == "auto-round") {
    read_auto_round(*json, *recipe);
  } else {
    refuse(*json, "a quantization_config with the quant_method " + quote(method));
  }
  return recipe;
}

}  // namespace strait
