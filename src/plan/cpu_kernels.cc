#include "plan/cpu_kernels.h"

#include <string>

#include "base/error.h"
#include "plan/fuser.h"

namespace strait {
namespace {

using namespace cpu;

// The kernels find their scratch buffers by the order in which they are added here.
class KernelChooser {
 public:
  KernelChooser(Plan& plan, const ScheduleOptions& options) : fuser_(plan), options_(options) {}

  std::vector<Launch> choose() && {
    while (!fuser_.done()) take_next();
    return std::move(fuser_).launches();
  }

 private:
  void take_next() {
    if (const auto* project = fuser_.peek<op::Project>()) return take_project(*project);
    if (const auto* up = fuser_.peek<op::ExpertsUp>()) return take_experts("experts_up", *up);
    if (const auto* down = fuser_.peek<op::ExpertsDown>()) {
      return take_experts("experts_down", *down);
    }
    if (const auto* store = fuser_.peek<op::StoreKv>()) {
      return fuser_.take(holds_fp8(store->cache) ? "store_kv_fp8" : "store_kv", 1);
    }
    if (const auto* attend = fuser_.peek<op::Attend>()) return take_attend(*attend);
    if (const auto* select = fuser_.peek<op::SelectBlocks>()) return take_select(*select);
    if (const auto* ngrams = fuser_.peek<op::EmbedNgrams>()) return take_ngrams(*ngrams);
    if (const auto* sample = fuser_.peek<op::Sample>()) {
      return take_sampler("sample", sample->logits);
    }
    if (const auto* propose = fuser_.peek<op::Propose>()) {
      return take_sampler("propose", propose->logits);
    }
    if (fuser_.sees<op::Convolve, op::DecayGates, op::DeltaRule>()) {
      return take_gdn(*fuser_.peek<op::DeltaRule>(2));
    }
    if (fuser_.sees<op::Add, op::Norm>() &&
        fuser_.peek<op::Add>()->out == fuser_.peek<op::Norm>(1)->x) {
      return fuser_.take("add_norm", 2);
    }
    if (take<op::Embed>("embed") || take<op::Norm>("norm") || take<op::Add>("add") ||
        take<op::SwiGlu>("swiglu") || take<op::Rotate>("rotate") ||
        take<op::SigmoidGate>("sigmoid_gate") || take<op::GatedNorm>("gated_norm") ||
        take<op::Route>("route") || take<op::Combine>("combine") ||
        take<op::SelectOutputs>("select_outputs") || take<op::Silu>("silu") ||
        take<op::Inject>("inject") || take<op::MixStreams>("mix_streams") ||
        take<op::GateStreams>("gate_streams") || take<op::Convolve>("convolve") ||
        take<op::PoolKeys>("pool_keys") || take<op::StoreBlockKeys>("store_block_keys") ||
        take<op::Gather>("gather") || take<op::EmbedNext>("embed_next") ||
        take<op::Concatenate>("concatenate") || take<op::Split>("split") ||
        take<op::SelectDrafting>("select_drafting")) {
      return;
    }
    fail("the CPU has no kernel for a GDN op alone; record Convolve, DecayGates and DeltaRule");
  }

  template <class T>
  bool take(std::string_view kernel) {
    if (!fuser_.sees<T>()) return false;
    fuser_.take(kernel, 1);
    return true;
  }

  bool holds_fp8(ValueId cache) const { return fuser_.plan().values[cache].dtype == DType::kFP8; }

  void take_project(const op::Project& project) {
    const auto* swiglu = fuser_.peek<op::SwiGlu>(1);
    const bool gated = swiglu != nullptr && project.segments.size() == 1 &&
                       project.outs == std::vector{swiglu->gate, swiglu->up};
    fuser_.take(gated ? "project_swiglu" : "project", gated ? 2 : 1);
    add_product_tiles(project.outs.front());
    std::vector<WeightId> matrices(project.segments.size());
    std::ranges::transform(project.segments, matrices.begin(), &op::Segment::matrix);
    add_quantised_scratch(project.outs.front(), project.x, matrices);
  }

  template <class Experts>
  void take_experts(std::string_view kernel, const Experts& experts) {
    const int64_t choices = options_.limits.rows * fuser_.plan().values[experts.experts].width;
    const int64_t groups = fuser_.plan().weights[experts.matrix].groups;
    fuser_.take(kernel, 1);
    add_product_tiles(experts.out);
    add_indices(experts.out, "order", choices);
    add_indices(experts.out, "ends", groups);
    add_indices(experts.out, "blocks", std::min(groups, choices) + choices / kBlockRows + 1);
    add_quantised_scratch(experts.out, experts.x, {experts.matrix});
  }

  // The input as int8 if any of the matrices takes it so, and a tile if any other is quantised.
  void add_quantised_scratch(ValueId result, ValueId x, const std::vector<WeightId>& matrices) {
    const Plan& plan = fuser_.plan();
    const auto takes_int8 = [&](WeightId id) {
      return plan.dtype != DType::kF32 && has_integer_codes(plan.weights[id].format);
    };
    const auto is_widened = [&](WeightId id) {
      return plan.weights[id].quantised() && !takes_int8(id);
    };
    if (std::ranges::any_of(matrices, takes_int8)) {
      // A row of x has an input for each expert, if they differ.
      const int columns = plan.weights[matrices.front()].columns;
      const int64_t steps = plan.values[x].width / columns * input_steps(columns);
      const Extent extent = plan.values[x].extent;
      add(result, "input_codes", DType::kI8, WideReason::kNone, steps * kStepTerms, extent);
      add(result, "input_scales", DType::kF32, WideReason::kQuantisationScales,
          steps * kInputScaleFloats, extent);
    }
    if (std::ranges::any_of(matrices, is_widened)) add_tile(result, "unpacked", kWeightTileFloats);
  }

  void take_attend(const op::Attend& attend) {
    const int rows = options_.limits.rows;
    const int queries =
        std::min<int64_t>(kBlockRows, int64_t{rows} * attend.heads / attend.kv_heads);
    const int stride = attention_sum_stride(attend.head_size);
    const int depths = ceil_div(attend.head_size, kBlockDepth);
    fuser_.take(holds_fp8(attend.cache) ? "attend_fp8" : "attend", 1);
    add_tile(attend.out, "operands", (depths + 1) * queries * kOperandStride);
    add_tile(attend.out, "sums", queries * (kPageTokens + stride));
    add_floats(attend.out, "parts", WideReason::kSplitSums,
               int64_t{max_context_parts(options_.threads, attend.kv_heads)} *
                   std::min(rows, kMaxShortRows) * attend.heads * stride);
    add_indices(attend.out, "first_tasks", options_.limits.sequences + 1);
    add_indices(attend.out, "first_parts", options_.limits.sequences + 1);
    if (attend.blocks == kNoValue) return;
    // A panel of keys or of values, and what a tile may read past a narrow one.
    const int panel = round_up(std::max(attend.head_size, kPageTokens) + 1, 2) * kPanelWidth;
    add(attend.out, "gathered", fuser_.plan().values[attend.cache].dtype, WideReason::kNone,
        int64_t{options_.threads} * panel);
  }

  void take_select(const op::SelectBlocks& select) {
    const int64_t size = fuser_.plan().values[select.q].width / select.heads;
    const int queries = indexer_task_rows(select.heads) * select.heads;
    fuser_.take("select_blocks", 1);
    add_tile(select.out, "operands",
             ceil_div<int64_t>(size, kBlockDepth) * queries * kOperandStride);
    add_tile(select.out, "sums", queries * kPanelWidth);
    add_floats(select.out, "scores", WideReason::kIndexerScores,
               int64_t{indexer_wave_rows(select.heads, options_)} *
                   indexer_score_stride(options_.limits.context / select.block));
  }

  void take_ngrams(const op::EmbedNgrams& ngrams) {
    if (ngrams.hash.heads() > kMaxNgramHeads) {
      fail("the model has {} n-gram heads, and at most {} are supported; use another model",
           ngrams.hash.heads(), kMaxNgramHeads);
    }
    fuser_.take("embed_ngrams", 1);
  }

  void take_gdn(const op::DeltaRule& rule) {
    const op::DeltaShape& shape = rule.shape;
    fuser_.take("gdn_step", 3);
    add_tile(rule.out, "operands", 3 * kDeltaRows * delta_stride(shape));
    add_floats(rule.out, "draft_state", WideReason::kRecurrentState,
               int64_t{options_.threads} * shape.key_size * kDeltaColumns);
    add_tile(rule.out, "sums", kDeltaChunkFloats);
  }

  void take_sampler(std::string_view kernel, ValueId logits) {
    const int64_t size = int64_t{sampling_threads(options_)} * fuser_.plan().vocabulary;
    fuser_.take(kernel, 1);
    add_floats(logits, "scores", WideReason::kLogits, size);
    add_indices(logits, "candidates", size);
  }

  void add_product_tiles(ValueId result) {
    add_tile(result, "operands", kOperandRows * kOperandStride);
    add_tile(result, "sums", kBlockRows * kSumStride);
  }

  // A buffer for each thread. Hardware prefetchers run far past the end of one, and would take the
  // next from its owner, which costs a third of a prefill where the cores share no cache.
  void add_tile(ValueId result, std::string_view name, int64_t floats) {
    constexpr int64_t kTileGapFloats = 8192;
    add_floats(result, name, WideReason::kThreadTile,
               options_.threads * (round_up<int64_t>(floats, 16) + kTileGapFloats));
  }

  void add_floats(ValueId result, std::string_view name, WideReason reason, int64_t size) {
    add(result, name, DType::kF32, reason, size);
  }

  void add_indices(ValueId result, std::string_view name, int64_t size) {
    add(result, name, DType::kI32, WideReason::kNone, size);
  }

  void add(ValueId result, std::string_view name, DType dtype, WideReason reason, int64_t size,
           Extent extent = Extent::kOnce) {
    fuser_.add_scratch({.name = fuser_.plan().values[result].name + "." + std::string(name),
                        .dtype = dtype,
                        .extent = extent,
                        .width = size,
                        .reason = reason});
  }

  Fuser fuser_;
  const ScheduleOptions& options_;
};

}  // namespace

std::vector<Program> choose_cpu_kernels(Plan& plan, const ScheduleOptions& options) {
  return {{options.limits.rows, KernelChooser(plan, options).choose()}};
}

int64_t cpu_weight_bytes(const Weight& weight) {
  if (weight.quantised()) {
    return int64_t{weight.groups} * round_up(weight.rows, kPanelWidth) *
           packed_row_bytes(weight.format, round_up(weight.columns, kStepTerms));
  }
  if (!weight.is_matrix) return weight.bytes();
  return int64_t{weight.groups} * round_up(weight.rows, kPanelWidth) * round_up(weight.columns, 2) *
         size_of(weight.dtype);
}

}  // namespace strait
