#include "plan/cuda_kernels.h"

#include <algorithm>
#include <string>

#include "base/error.h"
#include "plan/cuda_packing.h"
#include "plan/cuda_step.h"
#include "plan/fuser.h"
#include "plan/quantise_inputs.h"

namespace strait {
namespace {

using namespace op;  // NOLINT(google-build-using-namespace): this file is about little else

constexpr int64_t kGemmWorkspaceBytes = 32 << 20;

void require(bool holds, std::string_view what) {
  if (!holds) fail("CUDA has no kernel for {}; use --device cpu", what);
}

// Kernels move 16 bytes at a time.
void require_vectors(int64_t elements, std::string_view what) {
  require(elements % 8 == 0, fmt::format("{} of {}, which is no multiple of 8", what, elements));
}

void require_at_most(int64_t size, int limit, std::string_view what) {
  require(size <= limit, fmt::format("{} of {}, above {}", what, size, limit));
}

void check_support(const Plan& plan) {
  require(plan.dtype == DType::kBF16, fmt::format("{} activations", name_of(plan.dtype)));
  require_at_most(plan.vocabulary, kCudaMaxVocabulary, "a vocabulary");
  for (const Weight& weight : plan.weights) {
    require_at_most(int64_t{weight.groups} * weight.rows, 1 << 30, "a count of matrix rows");
    if (weight.is_matrix) require_vectors(weight.columns, weight.name + "'s input width");
  }
  for (const Op& op : plan.ops) {
    if (const auto* norm = std::get_if<Norm>(&op)) {
      // A draft head's norm over all streams has a kernel of its own.
      const bool splits = &op != &plan.ops.back() && std::holds_alternative<Split>((&op)[1]);
      require_at_most(splits ? 0 : plan.values[norm->x].width / norm->streams, kCudaMaxHidden,
                      "a hidden size");
      require_at_most(norm->streams, kCudaMaxStreams, "a count of streams");
    } else if (const auto* select = std::get_if<SelectBlocks>(&op)) {
      const int64_t size = plan.values[select->q].width / select->heads;
      require_vectors(size, "an indexer head size");
      require_at_most(size, kCudaMaxIndexerSize, "an indexer head size");
      require_at_most(select->heads * round_up<int64_t>(size, 32), kCudaMaxIndexerWidth,
                      "an indexer width");
      require_at_most(plan.values[select->out].width, kCudaMaxChosenBlocks,
                      "a count of chosen blocks");
    } else if (const auto* attend = std::get_if<Attend>(&op)) {
      require_vectors(attend->head_size, "a head size");
      require(plan.values[attend->cache].dtype != DType::kFP8 || attend->head_size % 16 == 0,
              "an FP8 cache whose head size is no multiple of 16");
      require_at_most(attend->head_size, kCudaMaxHeadSize, "a head size");
    } else if (const auto* delta = std::get_if<DeltaRule>(&op)) {
      for (const int size : {delta->shape.key_size, delta->shape.value_size}) {
        require_vectors(size, "a GDN head size");
        require_at_most(size, kCudaMaxDeltaSize, "a GDN head size");
      }
    } else if (const auto* conv = std::get_if<Convolve>(&op)) {
      require_at_most(conv->taps, kCudaMaxTaps, "a convolution width");
    } else if (const auto* route = std::get_if<Route>(&op)) {
      require_at_most(plan.values[route->logits].width, kCudaMaxExperts, "an expert count");
      require_at_most(route->chosen, kCudaMaxChosen, "a count of chosen experts");
    }
  }
}

class Chooser {
 public:
  Chooser(Plan& plan, const ScheduleOptions& options, bool few_rows)
      : fuser_(plan, few_rows || !options.hopper ? plan.ops : with_quantised_inputs(plan)),
        plan_(plan),
        limits_(options.limits),
        hopper_(options.hopper),
        few_rows_(few_rows) {}

  std::vector<Launch> run() && {
    while (!fuser_.done()) {
      if (fuser_.sees<Embed>()) {
        embed();
      } else if (fuser_.sees<EmbedNgrams>()) {
        fuser_.take("embed_ngrams", 1);
      } else if (fuser_.sees<Convolve, DecayGates, DeltaRule, GatedNorm>()) {
        gdn();
      } else if (fuser_.sees<Rotate, Rotate, StoreKv, Attend>()) {
        attention();
      } else if (fuser_.sees<Rotate, PoolKeys, Rotate, StoreBlockKeys, SelectBlocks>()) {
        indexer();
      } else if (fuser_.sees<Convolve, Add, Add>()) {
        fuser_.take("convolve_add", 3);
      } else if (fuser_.sees<GateStreams>()) {
        fuser_.take("gate_streams", 1);
      } else if (fuser_.sees<Sample>()) {
        sample("sample");
      } else if (fuser_.sees<Gather>()) {
        fuser_.take("gather", 1);
      } else if (!draft_head_kernel() && !(few_rows_ && few_row_kernel()) && !many_row_kernel()) {
        require(false, "an op of this model");
      }
    }
    fuser_.share_scratch(step_);
    return std::move(fuser_).launches();
  }

 private:
  void embed() {
    fuser_.take("embed", 1);
    // Every kernel reads it. Naming it in the first and the last keeps it alive between them.
    step_ = fuser_.add_scratch({.name = "step",
                                .dtype = DType::kI32,
                                .extent = Extent::kOnce,
                                .width = StepTables::bytes(limits_) / 4});
  }

  void gdn() {
    const DeltaRule delta = *fuser_.peek<DeltaRule>(2);
    // A head that is a whole block of the FP8 copy can be quantised where it is made.
    const size_t copy = delta.shape.value_size == Quantise::kBlock ? quantises(4) : 0;
    fuser_.take("gdn_step", 4 + copy, few_rows_ ? RowSet::kAll : RowSet::kShort);
    if (few_rows_) return;
    const int64_t heads = delta.shape.value_heads;
    fuser_.take("gdn_convolve", 2, RowSet::kLong);
    fuser_.take("gdn_chunks", 1, RowSet::kLong);
    fuser_.add_scratch({.name = name(delta.out, "_chunk_matrices"),
                        .dtype = plan_.dtype,
                        .width = heads * 2 * kChunkRows});
    fuser_.add_scratch({.name = name(delta.out, "_chunk_decays"),
                        .dtype = DType::kF32,
                        .width = heads * 4,
                        .reason = WideReason::kDecayGates});
    fuser_.take("gated_norm", 1 + copy, RowSet::kLong);
  }

  void indexer() {
    require_at_most(limits_.rows, UINT16_MAX, "sparse attention on a count of rows");
    fuser_.take("index_store", 4);
    const SelectBlocks select = *fuser_.peek<SelectBlocks>();
    fuser_.take("select_blocks", 1);
    fuser_.add_scratch({.name = name(select.out, "_scores"),
                        .dtype = DType::kF32,
                        .width = round_up(limits_.context / select.block + 1, 4),
                        .reason = WideReason::kIndexerScores});
  }

  void attention() {
    fuser_.take("rotate_store", 3);
    const Attend attend = *fuser_.peek<Attend>();
    size_t ops = fuser_.sees<SigmoidGate>(1) ? 2 : 1;
    if (attend.head_size % Quantise::kBlock == 0) ops += quantises(ops);
    fuser_.take("attend_splits", ops, few_rows_ ? RowSet::kAll : RowSet::kShort);
    // Each head's sum of values, its largest score and its sum of weights, padded to 16 bytes.
    const ValueId partials =
        fuser_.add_scratch({.name = name(attend.out, "_partials"),
                            .dtype = DType::kF32,
                            .extent = Extent::kSplits,
                            .width = int64_t{attend.heads} * (attend.head_size + 4),
                            .reason = WideReason::kSplitSums});
    if (few_rows_) return;
    fuser_.take("attend_tiles", ops, RowSet::kLong);
    fuser_.share_scratch(partials);
  }

  bool draft_head_kernel() {
    const size_t lead = fuser_.sees<Norm>() ? 1 : 0;
    if (fuser_.sees<EmbedNext, Norm, Norm>(lead)) {
      fuser_.take("pair_rows", lead + 4);  // up to the Concatenate or the Split
    } else if (fuser_.sees<Concatenate>()) {
      fuser_.take("concatenate", 1);
    } else if (fuser_.sees<Rotate, StoreKv>()) {
      fuser_.take("rotate_store", 2);
    } else if (fuser_.sees<PoolKeys, Rotate, StoreBlockKeys>()) {
      fuser_.take("index_store", 3);
    } else if (fuser_.sees<SelectDrafting>()) {
      fuser_.take("select_drafting", 1);
      fuser_.share_scratch(step_);
    } else if (fuser_.sees<Propose>()) {
      sample("propose");
    } else {
      return false;
    }
    return true;
  }

  void sample(std::string_view kernel) {
    fuser_.take(kernel, 1);
    const int64_t groups = ceil_div(plan_.vocabulary, kCudaLogitGroup);
    // Each group's penalised logits, then four numbers that sum it up.
    fuser_.add_scratch({.name = "logits_penalised",
                        .dtype = DType::kF32,
                        .extent = Extent::kOutputs,
                        .width = groups * (kCudaLogitGroup + 4),
                        .reason = WideReason::kLogits});
  }

  // False where a Gather breaks up the usual runs. The kernels for many rows serve there.
  bool few_row_kernel() {
    const size_t lead = fuser_.sees<Inject>() || fuser_.sees<SelectOutputs>() ? 1 : 0;
    if (fuser_.sees<Norm, Project, Silu, Project, MixStreams>(lead) && fits_on_chip(lead)) {
      read_streams(lead);
    } else if (fuser_.sees<Norm>(lead) && fuser_.peek<Norm>(lead)->streams > 1) {
      fuser_.take("residual_norm", lead + 1);
    } else if (fuser_.sees<Inject>()) {
      fuser_.take("residual_norm", 1);
    } else if (fuser_.sees<Route, ExpertsUp, ExpertsDown>() && !fuser_.sees<Gather>(3)) {
      const ValueId logits = fuser_.peek<Route>()->logits;
      fuser_.take("experts_up_matvec", 2);
      const size_t ops = fuser_.sees<Project>(1) ? 3 : 2;  // up to the Combine
      fuser_.take("experts_down_matvec", ops + (fuser_.sees<Add>(ops) ? 1 : 0));
      fuser_.share_scratch(logits);  // it routes again, so as to start before the routes are stored
    } else if (fuser_.sees<SwiGlu>()) {
      fuser_.take("swiglu", 1);
    } else {
      size_t ops = fuser_.sees<SelectOutputs, Norm>() ? 2 : fuser_.sees<Norm>() ? 1 : 0;
      const auto* project = fuser_.peek<Project>(ops++);
      if (project == nullptr) return false;
      require_at_most(std::ssize(project->segments), kCudaMaxSegments, "a count of mixed formats");
      const auto* swiglu = fuser_.peek<SwiGlu>(ops);
      if (fuser_.sees<Add>(ops) || (swiglu && holds_gate_and_up(*project, *swiglu))) ++ops;
      fuser_.take("matvec", ops);
    }
    return true;
  }

  bool fits_on_chip(size_t lead) const {
    const Norm norm = *fuser_.peek<Norm>(lead);
    const Project down = *fuser_.peek<Project>(lead + 1);
    const int64_t width = plan_.values[norm.out].width / norm.streams;
    const auto streams_start_chunks = [&](const Segment& segment) {
      const bool quantised = plan_.weights[segment.matrix].quantised();
      return width % (quantised ? Bricks::kColumns : kCudaFloatColumns) == 0;
    };
    // Some other cards have less than half of Hopper's shared memory.
    return hopper_ && norm.streams <= kCudaHeldStreams && width <= kCudaHeldWidth &&
           plan_.values[down.outs.front()].width <= kCudaHeldColumns &&
           std::ranges::all_of(down.segments, streams_start_chunks);
  }

  // The first product is cut by streams, and the second adds up the parts.
  void read_streams(size_t lead) {
    const Norm norm = *fuser_.peek<Norm>(lead);
    const Project down = *fuser_.peek<Project>(lead + 1);
    Value normed = plan_.values[norm.out];
    fuser_.take("read_streams", lead + 5);
    fuser_.add_scratch({.name = name(down.outs.front(), "_partials"),
                        .dtype = DType::kF32,
                        .extent = normed.extent,
                        .width = norm.streams * plan_.values[down.outs.front()].stride,
                        .reason = WideReason::kSplitSums});
    normed.name += "_passed";
    fuser_.add_scratch(normed);
  }

  bool many_row_kernel() {
    if (const auto* project = fuser_.peek<Project>()) {
      matmul(*project);
    } else if (fuser_.sees<SwiGlu>()) {
      fuser_.take("swiglu", 1 + quantises(1));
    } else if (fuser_.sees<Silu>()) {
      fuser_.take("silu", 1 + quantises(1));
    } else if (fuser_.sees<MixStreams>()) {
      fuser_.take("mix_streams", 1 + quantises(1));
    } else if (fuser_.sees<Quantise>()) {
      fuser_.take("quantise", 1);
    } else if (fuser_.sees<Route>()) {
      experts();
    } else {
      // Whatever of this chain comes next is one pass over the rows.
      size_t ops = 0;
      ops += fuser_.sees<Combine>() ? 1 : 0;
      ops += fuser_.sees<Add>(ops) || fuser_.sees<Inject>(ops) || fuser_.sees<SelectOutputs>(ops)
                 ? 1
                 : 0;
      const Norm* norm = fuser_.peek<Norm>(ops);
      if (ops == 0 && norm == nullptr) return false;
      const bool whole_blocks =
          norm != nullptr && plan_.values[norm->x].width / norm->streams % Quantise::kBlock == 0;
      ops += norm != nullptr ? 1 : 0;
      fuser_.take("residual_norm", ops + (whole_blocks ? quantises(ops) : 0));
    }
    return true;
  }

  void matmul(const Project& project) {
    const bool fp8 = project.x_scales != kNoValue;
    const auto is_bf16 = [&](const Segment& part) {
      return plan_.weights[part.matrix].type_name() == "bf16";
    };
    size_t ops = 1;
    // The other parts of the projection join the launch, and so does the gate.
    const Project* rest = fuser_.peek<Project>(ops);
    if (fp8 && rest != nullptr && buffer_of(*rest) == buffer_of(project) && is_direct(*rest) &&
        project.segments.size() + rest->segments.size() <= kCudaMaxSegments) {
      ++ops;
    }
    const SwiGlu* swiglu = fuser_.peek<SwiGlu>(ops);
    if (swiglu != nullptr && holds_gate_and_up(project, *swiglu) &&
        (fp8 || (hopper_ && is_bricks(plan_.weights[project.segments.front().matrix].format)))) {
      ops += 1 + quantises(ops + 1);
    }
    require_at_most(std::ssize(project.segments), kCudaMaxSegments, "a count of mixed formats");
    fuser_.take(fp8 ? "matmul_fp8" : "matmul", ops);
    if (std::ranges::none_of(project.segments, is_bf16)) return;
    fuser_.add_scratch({.name = name(project.outs.front(), "_workspace"),
                        .dtype = DType::kI32,
                        .extent = Extent::kOnce,
                        .width = kGemmWorkspaceBytes / 4});
  }

  void experts() {
    const Route route = *fuser_.peek<Route>();
    const auto count = static_cast<int>(plan_.values[route.logits].width);
    fuser_.take("route", 1);
    const ValueId order = fuser_.add_scratch(
        {.name = name(route.experts, "_order"), .dtype = DType::kI32, .width = route.chosen});
    const auto add_table = [&](std::string_view suffix, int width) {
      return fuser_.add_scratch({.name = name(route.experts, suffix),
                                 .dtype = DType::kI32,
                                 .extent = Extent::kOnce,
                                 .width = width});
    };
    const ValueId tiles =
        add_table("_tiles", 4 * (1 + cuda_expert_tiles(limits_.rows * route.chosen, count)));
    add_table("_counts", kCudaRoutingBlocks * count);
    const auto take_product = [&](std::string_view kernel, size_t ops) {
      fuser_.take(kernel, ops);
      fuser_.share_scratch(order);
      fuser_.share_scratch(tiles);
    };

    // The shared expert's down projection joins the others'.
    const auto down_ops = [&](size_t ahead) -> size_t {
      const Project* shared = fuser_.peek<Project>(ahead + 1);
      return shared && is_direct(*shared) && is_direct(*fuser_.peek<ExpertsDown>(ahead)) ? 2 : 1;
    };

    if (fuser_.sees<Gather>()) fuser_.take("gather", 1);
    const bool is_up_direct = is_direct(*fuser_.peek<ExpertsUp>());
    const size_t up_ops = 1 + (is_up_direct ? quantises(1) : 0);
    if (const auto* down = fuser_.peek<ExpertsDown>(up_ops);
        is_up_direct && down != nullptr && is_direct(*down)) {
      take_product("experts_matmul", up_ops + down_ops(up_ops));
      fuser_.relay(down->x);
      if (down->x_scales != kNoValue) fuser_.relay(down->x_scales);
      return;
    }
    take_product("experts_matmul", up_ops);
    if (fuser_.sees<Quantise>()) fuser_.take("quantise", 1);
    if (fuser_.sees<Gather>()) fuser_.take("gather", 1);
    take_product("experts_matmul", down_ops(0));
  }

  // Whether Hopper's direct kernel takes all of the op's weights.
  template <class Product>
  bool is_direct(const Product& product) const {
    return hopper_ && std::ranges::all_of(operands_of(product).weights, [&](WeightId id) {
             const Weight& weight = plan_.weights[id];
             return !weight.is_matrix ||
                    suits_direct_kernel(weight.format, weight.dtype, product.x_scales != kNoValue);
           });
  }

  ValueId buffer_of(const Project& project) const {
    return plan_.values[project.outs.front()].buffer;
  }

  // How many ops a kernel takes on by also writing the FP8 copy of its result.
  size_t quantises(size_t ahead) const { return fuser_.sees<Quantise>(ahead) ? 1 : 0; }

  // Whether one tile of the first matrix can hold both a gate row and its up row.
  bool holds_gate_and_up(const Project& project, const SwiGlu& swiglu) const {
    const Weight& matrix = plan_.weights[project.segments.front().matrix];
    return project.outs.front() == swiglu.gate &&
           matrix.rows >= 2 * plan_.values[swiglu.gate].width;
  }

  std::string name(ValueId value, std::string_view suffix) const {
    return plan_.values[value].name + std::string(suffix);
  }

  Fuser fuser_;
  const Plan& plan_;
  const Limits& limits_;
  bool hopper_;
  bool few_rows_;
  ValueId step_ = kNoValue;
};

}  // namespace

std::vector<Program> choose_cuda_kernels(Plan& plan, const ScheduleOptions& options) {
  check_support(plan);
  const Limits& limits = options.limits;
  std::vector<Program> programs;
  programs.push_back({std::min(limits.rows, kCudaFewRows), Chooser(plan, options, true).run()});
  if (limits.rows > kCudaFewRows)
    programs.push_back({limits.rows, Chooser(plan, options, false).run()});
  return programs;
}

int cuda_padded_rows(const Weight& weight) {
  return round_up(weight.groups * weight.rows, kCudaRowAlignment);
}

int64_t cuda_weight_bytes(const Weight& weight) {
  const int rows = cuda_padded_rows(weight);
  if (is_fp8(weight.format)) return Fp8Rows{rows, weight.columns}.bytes();
  if (weight.quantised()) {
    // A short product reads bricks in pairs, also past the end of a row.
    const Bricks bricks(layout_of(weight.format));
    return bricks.row_at(rows, weight.columns) + bricks.bytes();
  }
  if (!weight.is_matrix) return weight.bytes();
  // The last chunk of a row may go on past its end.
  return rows * weight.row_bytes() + (weight.columns % kCudaFloatColumns != 0 ? 128 : 0);
}

}  // namespace strait
