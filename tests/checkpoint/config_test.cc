#include "checkpoint/config.h"

#include "checkpoint/generation_config.h"
#include "checkpoint/scratch_folder.h"

namespace strait {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Config : public ScratchFolder {
 protected:
  ModelConfig read(const std::string& type, const std::string& members = R"("unused": 0)") {
    write("config.json", fmt::format(R"({{"model_type": "{}", {}}})", type, members));
    return read_config(folder);
  }
};

TEST_F(Config, NullKeyHeadsDifferFromAbsentOnes) {
  EXPECT_EQ(read("qwen2", R"("num_attention_heads": 64)").attention.kv_heads, 32);
  EXPECT_EQ(
      read("qwen2", R"("num_attention_heads": 64, "num_key_value_heads": null)").attention.kv_heads,
      64);
}

TEST_F(Config, TheOuterKeyDecidesTying) {
  const std::string inner = R"("text_config": {"tie_word_embeddings": true})";
  EXPECT_TRUE(read("qwen3_5", inner).tied_head);
  EXPECT_FALSE(read("qwen3_5", inner + R"(, "tie_word_embeddings": false)").tied_head);
}

TEST_F(Config, TheIntervalPlacesAttentionLayers) {
  const auto config = read("qwen3_next", R"("num_hidden_layers": 4, "full_attention_interval": 3)");
  std::string mixers;
  for (const LayerConfig& layer : config.layers) mixers += layer.mixer == Mixer::kGdn ? 'G' : 'A';
  EXPECT_EQ(mixers, "GGAG");
}

TEST_F(Config, YarnLengthensTheContextOnce) {
  const std::string yarn = R"("rope_scaling": {"type": "yarn", "factor": 4,
      "original_max_position_embeddings": 32768}, "max_position_embeddings": )";
  EXPECT_EQ(read("qwen3", yarn + "40960").context, 131072);
  EXPECT_EQ(read("qwen3", yarn + "131072").context, 131072);
}

TEST_F(Config, AWindowThatNoLayerUsesIsFine) {
  EXPECT_NO_THROW(read("qwen2", R"("use_sliding_window": false, "sliding_window": 8)"));
  EXPECT_NO_THROW(read("qwen2", R"("use_sliding_window": true, "sliding_window": null)"));
  EXPECT_NO_THROW(read("qwen2", R"("use_sliding_window": true, "max_window_layers": 32)"));
}

TEST_F(Config, RefusalsNameTheCause) {
  const struct {
    const char *type, *members, *cause;
  } cases[] = {
      {"gpt2", R"("a": 0)", "architecture \"gpt2\""},
      {"llama_text", R"("a": 0)", "architecture"},
      {"two\\nlines", R"("a": 0)", "two\\nlines"},
      {"qwen2", R"("use_sliding_window": true)", "sliding window"},
      {"qwen3_moe", R"("use_sliding_window": true, "max_window_layers": 99)", "sliding window"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "layer type"},
      {"qwen3_5", R"("layer_types": ["full_attention"])", "as long as num_hidden_layers"},
      {"qwen3_5", R"("text_config": {"hidden_act": "gelu"})", "gelu"},
      {"qwen3_5", R"("text_config": [])", "text_config"},
      {"qwen3_5", R"("full_attention_interval": 0)", "full_attention_interval"},
      {"qwen3_5", R"("linear_num_key_heads": 5)", "not a multiple of its linear_num_key_heads"},
      {"qwen3_5", R"("partial_rotary_factor": 1e30)", "partial_rotary_factor"},
      {"qwen3_5", R"("quantization_config": {"quant_method": "hqq"})", "hqq"},
      {"qwen3_moe", R"("num_experts": 4)", "num_experts_per_tok is 8"},
      {"qwen3_moe", R"("num_experts": -4)", "num_experts is -4"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", "rope type \"dynamic\""},
      {"llama", R"("rope_scaling": {"type": "llama3", "factor": 8})", "high_freq_factor"},
      {"llama", R"("rope_scaling": {"type": "yarn", "factor": 1e300})", "rope factor"},
      {"llama", R"("rope_theta": 0)", "rope_theta"},
      {"llama", R"("head_dim": 7)", "rotary size"},
      {"llama", R"("num_attention_heads": 0)", "num_attention_heads"},
      {"llama", R"("num_key_value_heads": 0)", "num_key_value_heads"},
      {"llama", R"("num_hidden_layers": 2000000000)", "at most 512"},
      {"llama", R"("hidden_size": 4294967360)", "hidden_size"},
      {"llama", R"("hidden_size": 64.5)", "not 64.5"},
      {"llama", R"("hidden_size": "64")", "not \"64\""},
      {"llama", R"("hidden_size": 1e999)", "too large"},
      {"llama", "\n\"rms_norm_eps\": NaN", "line 2"},
  };
  for (const auto& bad : cases) {
    EXPECT_THAT(error_of([&] { read(bad.type, bad.members); }), HasSubstr(bad.cause));
  }
}

TEST_F(Config, DeepNestingDoesNotOverflowTheStack) {
  const std::string nested = std::string(200'000, '[') + std::string(200'000, ']');
  EXPECT_THAT(error_of([&] { read("llama", "\"hidden_size\": " + nested); }),
              HasSubstr("128 levels"));
  write("config.json", R"({"model_type": "llama", "unused": )" + nested + "}");
  EXPECT_THAT(error_of([&] { read_config(folder, "{}"); }), HasSubstr("128 levels"));
  EXPECT_NO_THROW(read("llama", R"("unused": "\")" + std::string(200, '[') + '"'));
}

TEST_F(Config, StopTokensAreTheUnionOfEverySource) {
  write("config.json", R"({"eos_token_id": [7, -1], "text_config": {"eos_token_id": 3}})");
  EXPECT_THAT(read_generation_config(folder).stop_tokens, ElementsAre(3, 7));
  write("generation_config.json", R"({"eos_token_id": [9, 3]})");
  EXPECT_THAT(read_generation_config(folder).stop_tokens, ElementsAre(3, 7, 9));
}

TEST_F(Config, SamplingDefaults) {
  write("config.json", "{}");
  write("generation_config.json", R"({"temperature": 0.5, "top_k": -1, "top_p": null})");
  const GenerationConfig config = read_generation_config(folder);
  EXPECT_EQ(config.temperature, 0.5F);
  EXPECT_EQ(config.top_k, 0);
  EXPECT_FALSE(config.top_p);

  write("generation_config.json", R"({"temperature": 0.5, "do_sample": false})");
  EXPECT_EQ(read_generation_config(folder).temperature, 0.0F);
  write("generation_config.json", R"({"top_p": 95})");
  EXPECT_THAT(error_of([&] { read_generation_config(folder); }), HasSubstr("top_p"));
}

}  // namespace
}  // namespace strait
