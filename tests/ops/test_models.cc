#include "ops/test_models.h"

#include <algorithm>
#include <array>

#include "model/model.h"
#include "support/fake_checkpoint.h"
#include "support/real_models.h"

namespace strait::test_models {
namespace {

TestModel from_config(std::string name, const ModelConfig& config) {
  return {std::move(name), [config](DType dtype, int max_drafts) {
            return record_model(config, nullptr, dtype, max_drafts);
          }};
}

ModelConfig shrink(const ModelConfig& released, int hidden_size, int ffn_width) {
  ModelConfig config = models::shallow(released);
  config.vocabulary = 520;
  config.hidden_size = hidden_size;
  config.mlp.width = config.moe.width = ffn_width;
  if (config.moe.shared_width > 0) config.moe.shared_width = ffn_width;
  return config;
}

ModelConfig with_heads(ModelConfig config, int heads, int kv_heads, int key_heads,
                       int value_heads) {
  config.attention.heads = heads;
  config.attention.kv_heads = kv_heads;
  config.gdn.key_heads = key_heads;
  config.gdn.value_heads = value_heads;
  return config;
}

ModelConfig with_few_heads(const ModelConfig& config) { return with_heads(config, 2, 1, 1, 2); }

ModelConfig with_experts(ModelConfig config, int experts, int chosen) {
  config.moe.experts = experts;
  config.moe.chosen = chosen;
  return config;
}

ModelConfig one_layer(ModelConfig config) {
  config.layers.resize(1);
  return config;
}

ModelConfig tiny_config() {
  ModelConfig config = with_heads(shrink(models::qwen3_6_35b_a3b(), 64, 32), 6, 2, 2, 6);
  config.vocabulary = 256;
  config.attention.head_size = 64;
  config.rope = {.size = 16, .theta = 1e4};
  config.gdn.key_size = 16;
  config.gdn.value_size = 24;
  config.moe.shared_width = 48;
  return with_experts(config, 8, 3);
}

// One dense layer and one with experts.
ModelConfig both_feed_forwards(ModelConfig config, int mlp_width) {
  config.layers.front().feed_forward = FeedForward::kDense;
  config.mlp.width = mlp_width;
  return config;
}

TestModel biased() {
  ModelConfig config = with_heads(shrink(models::smollm2_135m(), 72, 88), 5, 5, 0, 0);
  config.attention.head_size = config.rope.size = 40;
  config.attention.qkv_bias = config.attention.output_bias = config.mlp.bias = true;
  config.rope.magnitude = 1.25;
  config.layers.resize(2);
  return from_config("biased", config);
}

// No shared expert, and weights that do not add up to one.
TestModel plain_experts() {
  ModelConfig config = with_experts(with_few_heads(shrink(models::qwen3_30b_a3b(), 96, 40)), 5, 2);
  config.moe.renormalise = false;
  return from_config("plain_experts", config);
}

TestModel stored_as(DType dtype) {
  ModelConfig config = both_feed_forwards(tiny_config(), 96);
  config.dtype = dtype;
  return from_config(std::string(name_of(dtype)) + "_weights", config);
}

// Merged projections fall into several segments, even between a gate and its up projection.
TestModel mixed_weights() {
  return {"mixed_weights", [](DType dtype, int max_drafts) {
            const ModelConfig config = both_feed_forwards(tiny_config(), 104);
            FakeCheckpoint checkpoint(config);
            for (const char* part : {"in_proj_b", "A_log", "linear_attn.norm", "mlp.gate.weight",
                                     "q_norm", "embed_tokens", "post_attention"}) {
              checkpoint.set_dtype(part, DType::kF32);
            }
            for (const char* part : {"mlp.up_proj", "k_proj", "conv1d", "experts.down_proj",
                                     "k_norm", "lm_head", "input_layernorm"}) {
              checkpoint.set_dtype(part, DType::kF16);
            }
            return record_model(config, &checkpoint, dtype, max_drafts);
          }};
}

ModelConfig wide_experts_config() {
  const ModelConfig config = with_few_heads(shrink(models::qwen3_6_35b_a3b(), 2048, 512));
  return one_layer(with_experts(config, 10, 8));
}

ModelConfig narrow_config() { return with_few_heads(shrink(models::qwen3_5_0_8b(), 64, 128)); }

ModelConfig odd_config() {
  ModelConfig config = with_heads(shrink(models::qwen3_6_35b_a3b(), 67, 19), 3, 1, 3, 9);
  config.vocabulary = 131;
  config.attention.head_size = 37;
  config.rope.size = 14;
  config.gdn.key_size = 11;
  config.gdn.value_size = 21;
  config.gdn.conv_taps = 3;
  config.moe.shared_width = 33;
  return both_feed_forwards(with_experts(config, 7, 3), 45);
}

// Gives the matrices and the embedding these formats in turn, where their widths allow it.
Plan quantise(Plan plan, const std::vector<Format>& formats) {
  const WeightId table = std::get<op::Embed>(plan.ops.front()).table;
  size_t turn = 0;
  for (Weight& weight : plan.weights) {
    if (!weight.is_matrix && &weight != &plan.weights[table]) continue;
    const Format format = formats[turn++ % formats.size()];
    if (format == Format::kFloat || weight.columns % layout_of(format).column_multiple() == 0) {
      weight.format = format;
    }
  }
  return plan;
}

TestModel quantised(std::string name, const ModelConfig& config, Format format) {
  return {std::move(name), [=](DType dtype, int max_drafts) {
            return quantise(record_model(config, nullptr, dtype, max_drafts), {format});
          }};
}

// Every matrix has a whole number of `multiple` columns, and no more regular a width than that.
ModelConfig config_in_multiples(int multiple) {
  const auto width = [&](int least) { return round_up(least, multiple); };
  ModelConfig config =
      with_heads(shrink(models::qwen3_6_35b_a3b(), width(160), width(80)), 2, 1, 1, 2);
  config.vocabulary = 136;
  config.attention.head_size = multiple > 128 ? 128 : 64;
  config.rope = {.size = 16, .theta = 1e4};
  config.gdn.key_size = 16;
  config.gdn.value_size = width(96) / 2;
  config.moe.shared_width = width(48);
  return both_feed_forwards(with_experts(config, 4, 2), width(576));
}

// Parts of different dtypes become segments, which then take different formats.
TestModel in_segments(std::string name, int multiple, const std::vector<Format>& formats) {
  return {std::move(name), [=](DType dtype, int max_drafts) {
            const ModelConfig config = config_in_multiples(multiple);
            FakeCheckpoint checkpoint(config);
            for (const char* part : {"in_proj_z", "mlp.up_proj", "k_proj", "mlp.gate.weight"}) {
              checkpoint.set_dtype(part, DType::kF16);
            }
            return quantise(record_model(config, &checkpoint, dtype, max_drafts), formats);
          }};
}

// The matrices that have one of `parts` in their names take their inputs through a Gather.
TestModel reordered(std::string name, const std::vector<const char*>& parts) {
  return {std::move(name), [=](DType dtype, int max_drafts) {
            const ModelConfig config = config_in_multiples(32);
            FakeCheckpoint checkpoint(config);
            uint64_t order = 0;
            for (const char* part : parts) checkpoint.set_column_order(part, ++order);
            Plan plan = record_model(config, &checkpoint, dtype, max_drafts);
            for (Weight& weight : plan.weights) {
              if (weight.dtype != DType::kI32) continue;
              for (int i = 0; i < weight.groups * weight.columns; ++i) {
                weight.computed.push_back(static_cast<float>(random_bits(1, i) % weight.columns));
              }
            }
            return quantise(std::move(plan), {Format::kInt4G32});
          }};
}

// Large steps on a GPU then quantise the inputs of the FP8 matrices too.
TestModel w8a8(const TestModel& model) {
  return {model.name + "_w8a8", [=](DType dtype, int max_drafts) {
            Plan plan = model.record(dtype, max_drafts);
            for (Weight& weight : plan.weights) weight.fp8_input = is_fp8(weight.format);
            return plan;
          }};
}

TestModel with_other_caches(std::string name, ModelConfig config) {
  config.gdn.interleaved = true;
  return {std::move(name), [=](DType dtype, int max_drafts) {
            Plan plan = record_model(config, nullptr, dtype, max_drafts, DType::kFP8);
            // Some keys saturate, and many values are subnormal.
            constexpr op::KvScales kScales{.key = 0.006F, .value = 11};
            for (Op& op : plan.ops) {
              if (auto* store = std::get_if<op::StoreKv>(&op)) store->scales = kScales;
              if (auto* attend = std::get_if<op::Attend>(&op)) attend->scales = kScales;
            }
            return plan;
          }};
}

TestModel on_cpu_only(TestModel model) {
  model.only_on = Device::kCpu;
  return model;
}

TestModel on_gpu_only(TestModel model) {
  model.only_on = Device::kCuda;
  return model;
}

// With several tiles for each of a GPU's blocks, whose warps then work in teams.
TestModel tall(Format format) {
  ModelConfig config = config_in_multiples(256);
  config.hidden_size = 768;
  config.moe.width = 1024;
  config.vocabulary = 40008;
  return on_gpu_only(quantised(std::string(name_of(format)) + "_tall", config, format));
}

// With few routes, Q4_K experts are multiplied a route at a time, and the others in tiles. Each
// layer has its formats of the gated and the down experts.
TestModel sparse_in_mixed_formats() {
  return on_gpu_only(w8a8(
      {"mixed_sparse", [](DType dtype, int max_drafts) {
         using enum Format;
         constexpr auto kFormatsInTurn = std::to_array({kQ8_0, kQ4K, kQ4K, kQ8_0, kQ4K, kFp8Block});
         ModelConfig config = with_experts(config_in_multiples(256), 72, 3);
         config.layers.assign(kFormatsInTurn.size() / 2, config.layers.back());
         Plan plan = quantise(record_model(config, nullptr, dtype, max_drafts), {kQ4K});
         size_t turn = 0;
         for (const Op& op : plan.ops) {
           if (std::holds_alternative<op::ExpertsUp>(op) ||
               std::holds_alternative<op::ExpertsDown>(op))
             plan.weights[operands_of(op).weights.front()].format = kFormatsInTurn.at(turn++);
         }
         return plan;
       }}));
}

// As in released checkpoints, the GDN's projection is FP8 but for its gates. It is so wide that the
// two parts go to different kernels.
TestModel fp8_beside_bf16() {
  return on_gpu_only(w8a8({"beside_bf16", [](DType dtype, int max_drafts) {
                             const ModelConfig config = one_layer(
                                 with_heads(shrink(models::qwen3_6_27b(), 256, 128), 2, 1, 48, 96));
                             FakeCheckpoint checkpoint(config);
                             for (const char* part : {"in_proj_qkv", "in_proj_z"})
                               checkpoint.set_dtype(part, DType::kF16);
                             Plan plan = record_model(config, &checkpoint, dtype, max_drafts);
                             for (Weight& weight : plan.weights) {
                               if (weight.dtype == DType::kF16) weight.format = Format::kFp8Block;
                             }
                             return plan;
                           }}));
}

// Adds what is particular to Flash-Next, with an n-gram table in every layer.
ModelConfig as_flash(ModelConfig config, int rank, int ngram_width) {
  config.vocabulary = 40;
  config.gdn.sigmoid_gate = true;
  config.streams = {.count = 4, .rank = rank};
  config.indexer = {.heads = 4, .head_size = 32, .budget = 20, .block = 4};
  config.ple = {.heads_per_order = 2, .width = ngram_width, .end_token = 5, .least_head_rows = 101};
  for (LayerConfig& layer : config.layers) layer.ple = true;
  return config;
}

ModelConfig flash_config() { return as_flash(tiny_config(), 16, 32); }

ModelConfig flash_odd_config() {
  ModelConfig config = as_flash(odd_config(), 13, 21);
  config.streams.count = 3;
  config.indexer.heads = 5;
  config.indexer.head_size = 19;
  config.ple.order = 4;
  config.ple.heads_per_order = 1;
  config.ple.conv_taps = 3;
  config.gdn.conv_taps = 6;  // more than the CPU takes at once
  return config;
}

ModelConfig with_streams(ModelConfig config, int count) {
  config.streams.count = count;
  return config;
}

ModelConfig with_blocks(ModelConfig config, int block, int budget) {
  config.indexer.block = block;
  config.indexer.budget = budget;
  return config;
}

ModelConfig flash_with_hidden(int hidden_size, int ngram_width) {
  ModelConfig config = with_experts(shrink(models::qwen3_8_flash_next(), hidden_size, 32), 12, 10);
  config.ple.width = ngram_width;
  config.ple.end_token = 5;
  return config;
}

// The released attention and indexer alone.
ModelConfig flash_heads_config(int budget) {
  ModelConfig config = flash_with_hidden(128, 128);
  config.layers = {config.layers.back()};
  config.streams.rank = 32;
  config.indexer.budget = budget;
  return config;
}

// A hyper-connection's inject gates get a matrix of their own, as when their format differs from
// that of the matrix beside them. The rank must be a multiple of kColumnAlignment.
Plan with_gates_apart(Plan plan) {
  for (Op& op : plan.ops) {
    auto* project = std::get_if<op::Project>(&op);
    if (project == nullptr) continue;
    const Value& gates = plan.values[project->outs.back()];
    if (!gates.name.ends_with("inject_gates")) continue;
    Weight matrix = plan.weights[project->segments[0].matrix];
    matrix.name = gates.name;
    matrix.rows = static_cast<int>(gates.width);
    plan.weights[project->segments[0].matrix].rows -= matrix.rows;
    project->segments.push_back(
        {static_cast<WeightId>(plan.weights.size()), kNoWeight, static_cast<int>(gates.column)});
    plan.weights.push_back(matrix);
  }
  return plan;
}

// Like the released rank, 160 fills no whole number of the larger blocks.
ModelConfig flash_in_multiples(int rank = 160) {
  ModelConfig config = config_in_multiples(256);
  config.layers.front().feed_forward = FeedForward::kMoe;
  config = as_flash(config, rank, 256);
  config.layers.back().ple = false;
  return config;
}

TestModel flash_in_segments(std::string name, int rank, const std::vector<Format>& formats) {
  return {std::move(name), [=](DType dtype, int max_drafts) {
            const ModelConfig config = flash_in_multiples(rank);
            return quantise(with_gates_apart(record_model(config, nullptr, dtype, max_drafts)),
                            formats);
          }};
}

TestModel with_draft_head(std::string name, const ModelConfig& config,
                          Format format = Format::kFloat, std::optional<DType> kv_dtype = {}) {
  return {std::move(name), [=](DType dtype, int max_drafts) {
            Plan plan = record_model(config, nullptr, dtype, max_drafts, kv_dtype, max_drafts);
            return format == Format::kFloat ? plan : quantise(std::move(plan), {format});
          }};
}

}  // namespace

TestModel tiny() { return from_config("tiny", tiny_config()); }

TestModel narrow() { return from_config("narrow", narrow_config()); }

TestModel odd() { return on_cpu_only(from_config("odd", odd_config())); }

TestModel flash() { return from_config("flash", flash_config()); }

TestModel flash_odd() { return on_cpu_only(from_config("flash_odd", flash_odd_config())); }

std::vector<TestModel> flash_variants() {
  const ModelConfig odd = flash_odd_config();
  return {flash(),
          flash_odd(),
          from_config("flash_block_2", with_blocks(flash_config(), 2, 70)),
          from_config("flash_block_16", with_blocks(flash_config(), 16, 32)),
          on_gpu_only(from_config("flash_3_streams", with_streams(flash_config(), 3))),
          on_gpu_only(from_config("flash_5_streams", with_streams(flash_config(), 5))),
          with_other_caches("flash_fp8_kv", flash_config()),
          on_cpu_only(from_config("flash_odd_block_1", with_blocks(odd, 1, 67))),
          on_cpu_only(from_config("flash_odd_block_64", with_blocks(odd, 64, 64))),
          on_cpu_only(with_other_caches("flash_odd_fp8_kv", with_blocks(odd, 2, 10)))};
}

std::vector<TestModel> flash_long() {
  ModelConfig config = with_blocks(flash_config(), 4, 260);
  config.layers = {config.layers.back()};
  return {from_config("flash", config),
          on_gpu_only(from_config("flash_heads", flash_heads_config(2048)))};
}

std::vector<TestModel> small() {
  return {tiny(),          narrow(),
          odd(),           biased(),
          plain_experts(), stored_as(DType::kF16),
          mixed_weights(), stored_as(DType::kF32),
          flash(),         flash_odd()};
}

std::vector<TestModel> real_widths() {
  const ModelConfig dense = models::qwen3_6_27b();
  const ModelConfig sparse = models::qwen3_6_35b_a3b();
  const ModelConfig largest = models::qwen3_8_2_4t();
  return {
      from_config("smollm2", shrink(models::smollm2_135m(), 576, 1536)),
      from_config("qwen3_0_6b", shrink(models::qwen3_0_6b(), 1024, 256)),
      from_config("qwen3_5_0_8b", shrink(models::qwen3_5_0_8b(), 1024, 3584)),
      from_config("27b_heads", shrink(dense, 128, 64)),
      from_config("27b_hidden", with_few_heads(shrink(dense, 5120, 64))),
      from_config("27b_ffn", one_layer(with_few_heads(shrink(dense, 128, 17408)))),
      from_config("35b_heads_256_experts", shrink(sparse, 256, 32)),
      from_config("35b_expert_width", wide_experts_config()),
      from_config("2_4t_heads_512_experts", shrink(largest, 64, 32)),
      from_config("2_4t_hidden",
                  one_layer(with_experts(with_few_heads(shrink(largest, 8192, 16)), 12, 10))),
      from_config("2_4t_expert_width",
                  one_layer(with_experts(with_few_heads(shrink(largest, 64, 2048)), 12, 10))),
      from_config("flash_heads", flash_heads_config(32)),
      from_config("flash_hidden", one_layer(with_few_heads(flash_with_hidden(2560, 128)))),
      on_gpu_only(from_config("flash_ngram_width",
                              one_layer(with_few_heads(flash_with_hidden(2560, 2560))))),
  };
}

std::vector<TestModel> each_format() {
  std::vector<TestModel> all;
  for (size_t index = 1; index < kFormats.size(); ++index) {
    const auto format = static_cast<Format>(index);
    ModelConfig config = config_in_multiples(std::max(layout_of(format).column_multiple(), 16));
    config.tied_head = index % 2 == 0;
    all.push_back(quantised(std::string(name_of(format)), config, format));
  }
  for (const Format format : {Format::kQ2K, Format::kIq4Nl, Format::kNvfp4})
    all.push_back(tall(format));
  // Its columns are shared unevenly among the blocks of a cluster.
  ModelConfig wide = config_in_multiples(256);
  wide.hidden_size = 19 * 256;
  all.push_back(on_gpu_only(quantised("q4_k_wide", wide, Format::kQ4K)));
  // In most steps of many rows, there are fewer routes than experts.
  for (const Format format : {Format::kQ4K, Format::kNvfp4}) {
    const ModelConfig sparse = with_experts(config_in_multiples(256), 72, 3);
    all.push_back(on_gpu_only(quantised(std::string(name_of(format)) + "_sparse", sparse, format)));
  }
  all.push_back(on_cpu_only(quantised("fp8_odd", odd_config(), Format::kFp8)));
  all.push_back(on_cpu_only(quantised("fp8_block_odd", odd_config(), Format::kFp8Block)));
  return all;
}

std::vector<TestModel> mixed_formats() {
  using enum Format;
  // With one key head, a first row is a multiple of one dot product, which is near zero here.
  ModelConfig deep = one_layer(with_heads(shrink(models::qwen3_5_0_8b(), 256, 2304), 2, 1, 2, 2));
  deep.mlp.bias = true;
  return {in_segments("mixed_k", 256, {kQ4K, kQ6K, kFloat, kQ5K, kQ8_0}),
          in_segments("mixed_fp8", 32, {kNvfp4, kFp8, kFloat, kFp8Block, kInt4G32}),
          reordered("reordered", {"_proj", "k_proj", "mlp.up_proj", "in_proj_b", "lm_head"}),
          reordered("reordered_shared", {"shared_expert."}),
          quantised("q4_k_deep", deep, kQ4K),
          sparse_in_mixed_formats(),
          w8a8(quantised("fp8_block_deep", deep, kFp8Block)),
          w8a8(quantised("fp8", config_in_multiples(256), kFp8)),
          w8a8(in_segments("mixed", 128, {kFp8Block, kFloat, kFp8, kFp8Block, kNvfp4}))};
}

std::vector<TestModel> wide_fp8() {
  const auto model = [](std::string name, int hidden_size, int ffn_width) {
    const ModelConfig config = shrink(models::qwen3_6_27b(), hidden_size, ffn_width);
    return on_gpu_only(
        w8a8(quantised(std::move(name), one_layer(with_few_heads(config)), Format::kFp8Block)));
  };
  // A step of few rows gives 4 of the third's 136 tiles, and 13 of the last's 145, a launch of
  // their own.
  return {model("gated", 256, 35 * 128), model("plain", 33 * 128, 128),
          model("27b_ffn", 512, 17408), fp8_beside_bf16()};
}

std::vector<TestModel> flash_formats() {
  using enum Format;
  return {
      flash_in_segments("flash_mixed", 160, {kQ4K, kQ8_0, kFloat, kQ6K, kFp8Block, kNvfp4, kFp8}),
      on_gpu_only(quantised("flash_nvfp4", flash_in_multiples(), kNvfp4)),
      w8a8(quantised("flash_fp8_block", flash_in_multiples(), kFp8Block)),
      on_gpu_only(w8a8(
          flash_in_segments("flash_mixed", 128, {kFp8, kFp8Block, kFloat, kFp8Block, kNvfp4})))};
}

std::vector<TestModel> with_waiting_blocks() {
  return {on_gpu_only(flash()),
          on_gpu_only(w8a8(quantised("fp8", config_in_multiples(256), Format::kFp8)))};
}

std::vector<TestModel> with_busy_rings() {
  return {on_gpu_only(from_config("bf16", wide_experts_config())),
          on_gpu_only(quantised("fp8_block", wide_experts_config(), Format::kFp8Block)),
          on_gpu_only(quantised("q8_0", wide_experts_config(), Format::kQ8_0))};
}

std::vector<TestModel> other_caches() {
  return {with_other_caches("tiny_fp8_kv_interleaved", tiny_config()),
          with_other_caches("narrow_fp8_kv_interleaved", with_heads(narrow_config(), 4, 2, 2, 4)),
          on_cpu_only(with_other_caches("odd_fp8_kv_interleaved", odd_config()))};
}

std::vector<TestModel> with_four_key_heads() {
  ModelConfig config = with_heads(narrow_config(), 8, 4, 1, 2);
  config.layers = {config.layers.back()};
  return {on_gpu_only(from_config("bf16_cache", config)),
          on_gpu_only(with_other_caches("fp8_cache", config))};
}

std::vector<TestModel> with_draft_heads() {
  using enum Format;
  ModelConfig wordy = tiny_config();
  wordy.vocabulary = 2104;
  return {with_draft_head("rare_tokens", wordy),
          with_draft_head("narrow_fp8_kv", narrow_config(), kFloat, DType::kFP8),
          with_draft_head("flash", flash_config()),
          on_cpu_only(with_draft_head("flash_odd", flash_odd_config())),
          on_gpu_only(with_draft_head("q4_k", config_in_multiples(256), kQ4K)),
          on_gpu_only(w8a8(with_draft_head("fp8_block", config_in_multiples(128), kFp8Block))),
          on_gpu_only(w8a8(with_draft_head("flash_fp8_block", flash_in_multiples(), kFp8Block))),
          on_gpu_only(with_draft_head(
              "27b_hidden", one_layer(with_few_heads(shrink(models::qwen3_6_27b(), 5120, 64))))),
          on_gpu_only(with_draft_head("flash_hidden",
                                      one_layer(with_few_heads(flash_with_hidden(2560, 128)))))};
}

TestModel sampler(int vocabulary, float spread) {
  ModelConfig config = with_heads(shrink(models::smollm2_135m(), 16, 16), 1, 1, 0, 0);
  config.vocabulary = vocabulary;
  config.tied_head = false;
  return {
      "vocabulary" + std::to_string(vocabulary), [=](DType dtype, int max_drafts) {
        Plan plan = record_model(config, nullptr, dtype, max_drafts);
        DummyRange& head = std::ranges::find(plan.weights, "lm_head.weight", &Weight::name)->dummy;
        // With no spread every weight rounds to one, so that all logits tie.
        head = spread > 0 ? DummyRange{head.low * spread, head.high * spread} : DummyRange{1, 1};
        return plan;
      }};
}

}  // namespace strait::test_models
