#include "backend/cpu/cpu_backend.h"

#include <hwy/targets.h>

#include <array>
#include <chrono>
#include <cstring>

#include "backend/cpu/kernels.h"
#include "backend/cpu/load.h"
#include "backend/cpu/mapping.h"
#include "backend/cpu/step_state.h"
#include "base/error.h"

namespace strait {
namespace cpu {
namespace {

// Runs each step as it is submitted, and keeps the results until they are collected.
class CpuBackend final : public Backend {
 public:
  CpuBackend(const Schedule& schedule, const TensorSource* source)
      : schedule_(schedule),
        program_(schedule.programs.front()),
        weights_(schedule.memory.weights, Mapping::Pages::kHuge),
        cache_(schedule.memory.cache, Mapping::Pages::kSmall),
        arena_(schedule.memory.arena, Mapping::Pages::kHuge),
        pool_(schedule.options.threads) {
    for (const Launch& launch : program_.launches) {
      kernels_.push_back(find_kernel(launch.kernel, schedule.plan.dtype));
    }
    const Limits& limits = schedule.options.limits;
    for (StepResult& result : results_) result.resize(limits.outputs, limits.sequences);
    const ValueId progress = std::get<op::Embed>(schedule.plan.ops.front()).progress;
    progress_ = {reinterpret_cast<SlotProgress*>(cache_.data() + program_.offsets[progress]), 1, 1};
    for (const Weight& weight : schedule.plan.weights) {
      host_tables_.emplace_back();
      if (weight.on_host) host_tables_.back().emplace(weight, source);
    }
    load_weights(schedule, source, pool_, weights_.data());
  }

  void submit(const Step& step) override {
    if (submitted_ - collected_ == kMaxStepsInFlight) fail("too many steps are in flight");
    Context context = begin(step);
    for (size_t launch = 0; launch < launches_; ++launch) run(context, launch);
    ++submitted_;
  }

  const StepResult& collect() override {
    if (collected_ == submitted_) fail("no step is in flight");
    return results_[collected_++ % results_.size()];
  }

  std::vector<double> profile(const Step& step) override {
    using Clock = std::chrono::steady_clock;
    std::vector<double> seconds(kernels_.size());
    Context context = begin(step);
    for (size_t launch = 0; launch < launches_; ++launch) {
      const Clock::time_point start = Clock::now();
      run(context, launch);
      seconds[launch] = std::chrono::duration<double>(Clock::now() - start).count();
    }
    return seconds;
  }

  Ceilings measure_ceilings() override {
    return cpu::measure_ceilings(pool_, {weights_.data(), weights_.size()}, schedule_.plan);
  }

  void read_arena(int64_t offset, std::span<std::byte> target) override {
    std::memcpy(target.data(), arena_.data() + offset, target.size());
  }

  void poison(bool cache_too) override {
    std::memset(arena_.data(), 0xFF, arena_.size());
    if (cache_too) std::memset(cache_.data(), 0xFF, cache_.size());
  }

 private:
  void copy(const std::vector<CacheRegion>& regions, const std::vector<CacheCopy>& copies) {
    for (const CacheCopy& copy : copies) {
      pool_.run(static_cast<int>(regions.size()), [&](int index, int) {
        const auto [offset, bytes] = regions[index];
        std::byte* first = cache_.data() + offset;
        std::memcpy(first + copy.to * bytes, first + copy.from * bytes, bytes);
      });
    }
  }

  Context begin(const Step& step) {
    check_step(step, schedule_.options.limits, schedule_.plan.vocabulary,
               schedule_.plan.draft_passes);
    copy(page_regions_, step.page_copies);
    copy(slot_regions_, step.slot_copies);
    Context context{schedule_,     program_,      pool_, weights_.data(), host_tables_,
                    cache_.data(), arena_.data(), step,  progress_};
    state_.open(context, results_[submitted_ % results_.size()]);
    launches_ =
        std::ranges::lower_bound(program_.launches, context.shape.draft_passes, {}, &Launch::pass) -
        program_.launches.begin();
    return context;
  }

  void run(Context& context, size_t index) {
    const Launch& launch = program_.launches[index];
    const Op& op = launch.ops.front();
    if (std::holds_alternative<op::SelectDrafting>(op)) state_.open_draft_passes(context);
    // A launch whose results nobody reads has nowhere to put them.
    if (!launch.stores.empty() && (context.shape.drafts_rare_tokens || !launch.for_rare_tokens))
      kernels_[index](context, launch);
    if (std::holds_alternative<op::Sample>(op)) state_.commit(context);
    if (std::holds_alternative<op::Propose>(op)) state_.take_drafts(context, launch.pass);
  }

  const Schedule& schedule_;
  const Program& program_;
  std::vector<CacheRegion> page_regions_ = cache_regions(schedule_, Extent::kPages);
  std::vector<CacheRegion> slot_regions_ = cache_regions(schedule_, Extent::kSlots);
  Mapping weights_;
  std::vector<std::optional<HostTable>> host_tables_;
  Mapping cache_;
  Mapping arena_;
  Pool pool_;
  std::vector<Kernel> kernels_;
  StepState state_{schedule_.options.limits};
  size_t launches_ = 0;  // that the step runs
  Table<SlotProgress> progress_;
  std::array<StepResult, kMaxStepsInFlight> results_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
};

}  // namespace
}  // namespace cpu

std::vector<int64_t> cpu_instruction_sets() {
  int64_t supported = hwy::SupportedTargets();
  // Highway offers Zen 4's BF16 target on AMD alone, but Sapphire Rapids has all that it uses.
  if ((supported & HWY_AVX3_SPR) != 0) supported |= HWY_AVX3_ZEN4;
  std::vector<int64_t> sets;
  for (int64_t left = supported & cpu::kCompiledTargets; left != 0; left &= left - 1) {
    sets.push_back(left & -left);
  }
  return sets;
}

std::unique_ptr<Backend> make_cpu_backend(const Schedule& schedule, const TensorSource* source) {
  const std::vector<int64_t> sets = cpu_instruction_sets();
  if (sets.empty()) fail("this processor lacks AVX2, which Strait needs; use a newer machine");
  hwy::GetChosenTarget().Update(sets.front());
  return std::make_unique<cpu::CpuBackend>(schedule, source);
}

}  // namespace strait
