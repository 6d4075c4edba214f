#include "engine/step_costs.h"

#include <algorithm>
#include <bit>
#include <span>

#include "plan/cuda_kernels.h"
#include "plan/cuda_packing.h"
#include "plan/ledger.h"

namespace strait {
namespace {

// What the kernels reach, on a Hopper GPU and on one core of a desktop processor. Only their ratios
// matter. Reading and multiplying are counted as if they did not overlap, which errs against
// drafts.
struct Rates {
  double bytes;
  double float_flops;
  double narrow_flops;  // with weights whose input is narrowed too
  double vector_flops;  // outside the products
  double launch_seconds;
  double wait_seconds;
  // A GPU has quicker kernels for a lone row. With more, launches take so much longer, and weights
  // that need decoding so large a share.
  double several_launch_seconds = 0;
  double several_decoding_share = 0;
  // Its kernels for few rows stage each of them in every block, which adds this to a flop.
  double few_row_seconds = 0;
  // Past those, experts that need decoding add this share of the time to read those of 8 rows.
  double many_decoding_share = 0;
};
constexpr Rates kCudaRates{3.5e12, 450e12, 700e12, 20e12, 2e-6, 100e-6, 1.8e-6, 0.25, 4e-15, 0.6};
constexpr Rates kCpuRates{12e9, 100e9, 200e9, 30e9, 0, 0};

class Estimator {
 public:
  explicit Estimator(const Schedule& schedule)
      : plan_(schedule.plan),
        device_(schedule.options.device),
        rates_(on_cpu() ? kCpuRates : kCudaRates) {}

  StepCosts::Pass pass(std::span<const Launch> launches, int number,
                       bool with_rare_tokens = false) {
    pass_ = {.device = device_};
    for (const Launch& launch : launches) {
      if (launch.pass != number || launch.rows == RowSet::kLong) continue;
      if (launch.for_rare_tokens && !with_rare_tokens) continue;
      pass_.fixed += rates_.launch_seconds;
      pass_.several += rates_.several_launch_seconds;
      for (const Op& op : launch.ops) std::visit([this](const auto& typed) { add(typed); }, op);
    }
    return pass_;
  }

  double wait() const { return rates_.wait_seconds; }

 private:
  bool on_cpu() const { return device_ == Device::kCpu; }

  double reading(int64_t bytes) const { return static_cast<double>(bytes) / rates_.bytes; }

  void multiply(const Weight& matrix, int times) {
    const bool narrow = on_cpu() ? matrix.quantised() && !is_fp8(matrix.format) : matrix.fp8_input;
    const double flops = 2.0 * times * matrix.rows * matrix.columns;
    const double seconds = flops / (narrow ? rates_.narrow_flops : rates_.float_flops);
    pass_.products += seconds;
    constexpr int kLargeColumns = 4096;
    if (!on_cpu() && matrix.columns >= kLargeColumns) pass_.large_products += seconds;
    pass_.few_row += flops * rates_.few_row_seconds;
  }

  void add(const op::Project& project) {
    for (const op::Segment& segment : project.segments) {
      const Weight& matrix = plan_.weights[segment.matrix];
      pass_.fixed += reading(matrix.bytes());
      if (is_bricks(matrix.format))
        pass_.several += rates_.several_decoding_share * reading(matrix.bytes());
      multiply(matrix, 1);
    }
  }

  void add(const op::DeltaRule& delta) {
    const Value& state = plan_.values[delta.state];
    const double update = 6.0 * static_cast<double>(state.width) / rates_.vector_flops;
    pass_.state += reading(state.row_bytes());
    pass_.row += on_cpu() ? 2 * update : update;  // the CPU replays each accepted draft
  }

  void add(const op::Attend& attend) {
    const double cached = reading(plan_.values[attend.cache].row_bytes()) / kPageTokens;
    const double attended = 4.0 * attend.heads * attend.head_size / rates_.float_flops;
    if (attend.blocks != kNoValue) {
      pass_.row += static_cast<double>(plan_.values[attend.blocks].width * attend.block) *
                   (cached + attended);
    } else {
      pass_.cached_token += cached;
      pass_.attended_token += attended;
    }
  }

  template <class T>
  void add(const T& op) {
    if constexpr (std::is_same_v<T, op::ExpertsUp> || std::is_same_v<T, op::ExpertsDown>) {
      const Weight& matrix = plan_.weights[op.matrix];
      pass_.experts = matrix.groups;
      pass_.chosen = static_cast<int>(plan_.values[op.experts].width);
      pass_.all_experts += reading(matrix.bytes());
      multiply(matrix, pass_.chosen);
      if (is_bricks(matrix.format)) {
        pass_.many += rates_.many_decoding_share * reading(matrix.bytes()) *
                      evenly_routed_experts(pass_.experts, pass_.chosen, kCudaFewRows) /
                      pass_.experts;
      }
    } else if constexpr (std::is_same_v<T, op::Sample> || std::is_same_v<T, op::Propose>) {
      constexpr int kTimesRead = 4;
      pass_.row += reading(kTimesRead * plan_.values[op.logits].row_bytes());
    }
  }

  const Plan& plan_;
  Device device_;
  const Rates& rates_;
  StepCosts::Pass pass_;
};

}  // namespace

double StepCosts::Pass::seconds(int sequences, int rows, int context) const {
  const double drafts = static_cast<double>(rows - sequences) / std::max(sequences, 1);
  int multiplied = device == Device::kCuda ? 1 : rows;
  while (multiplied < rows) multiplied = next_cuda_bucket(multiplied);
  const int padding = rows > kCudaTileRows ? round_up(multiplied, kCudaTileRows) - multiplied : 0;
  const double beyond_one =
      several + (std::min(rows, kCudaFewRows) - 1) * few_row + (rows > kCudaFewRows ? many : 0);
  return fixed + (rows > 1 ? beyond_one : 0) +
         sequences * (state * (1 + state_traffic(device, drafts).writes) + context * cached_token) +
         multiplied * products + padding * large_products +
         rows * (row + context * attended_token) +
         all_experts * evenly_routed_experts(experts, chosen, rows) / experts;
}

double StepCosts::waiting(int replies) const {
  constexpr double kRepliesOfAWait = 64;  // whose tokens take the host as long again
  return wait * (1 + replies / kRepliesOfAWait);
}

int StepCosts::quickest_batch(int replies, int context) const {
  if (model.device != Device::kCuda || replies <= kCudaFewRows) return replies;
  // The head's cache is left out, so that replies rest just where they would without speculation.
  const auto rate = [&](int count) {
    return count /
           (model.seconds(count, count, context) - head_cache.seconds(count, count, context));
  };
  // The sizes are the powers of two, and those halfway between.
  int fewer = static_cast<int>(std::bit_floor<unsigned>(replies));
  if (const int next = next_cuda_bucket(fewer); next < replies && rate(next) > rate(fewer))
    fewer = next;
  constexpr double kClearGain = 1.05;  // beyond the error of these estimates
  return rate(fewer) > kClearGain * rate(replies) ? fewer : replies;
}

StepCosts estimate_costs(const Schedule& schedule) {
  Estimator estimator(schedule);
  const std::span<const Launch> launches = schedule.programs.front().launches;
  // The last pass is a whole one; the first starts from what the step has made.
  const int last = std::max(schedule.plan.draft_passes - 1, 0);
  const auto sampler = std::ranges::find_if(
      launches, [](const Launch& launch) { return launch.find<op::Sample>() != nullptr; });
  StepCosts costs{
      .model = estimator.pass(launches, kNoPass),
      .head_cache = estimator.pass({sampler + 1, launches.end()}, kNoPass),
      .draft = estimator.pass(launches, last),
      .draft_with_rare_tokens = estimator.pass(launches, last, /*with_rare_tokens=*/true),
      .wait = estimator.wait()};
  constexpr int kFew = 2;
  costs.upkeep = costs.head_cache.seconds(kFew, kFew, 0) / costs.model.seconds(kFew, kFew, 0);
  return costs;
}

}  // namespace strait
