#include "cli/measure.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <set>

#include "cli/report.h"
#include "engine/sizing.h"
#include "plan/ledger.h"

namespace strait {
namespace {

constexpr int kWarmUpTokens = 8;
constexpr int kProbedDecodeSteps = 5;

std::vector<Request> make_requests(const Workload& workload, int vocabulary, int run) {
  std::vector<Request> requests(workload.concurrency);
  for (int index = 0; index < workload.concurrency; ++index) {
    Request& request = requests[index];
    request.sampling = workload.sampling;
    request.sampling.seed = random_bits(random_bits(workload.sampling.seed, run), index);
    request.max_tokens = workload.output_length;
    for (int i = 0; i < workload.input_length; ++i) {
      request.prompt.push_back(
          static_cast<int32_t>(random_bits(~request.sampling.seed, i) % vocabulary));
    }
  }
  return requests;
}

template <class T, class Key>
T median(std::vector<T> items, Key key) {
  std::ranges::sort(items, {}, key);
  return items[(items.size() - 1) / 2];
}

struct TimedStep {
  StepSummary summary;
  double seconds = 0;
};

std::vector<TimedStep> run_timed(Engine& engine, const Workload& workload, int run) {
  using Clock = std::chrono::steady_clock;
  std::vector<Request> requests = make_requests(workload, engine.schedule().plan.vocabulary, run);
  std::vector<TimedStep> steps;
  Clock::time_point last = Clock::now();
  for (Request& request : requests) engine.add(std::move(request));
  while (!engine.idle()) {
    engine.step();
    const Clock::time_point now = Clock::now();
    steps.push_back(
        {engine.scheduler().last_completed(), std::chrono::duration<double>(now - last).count()});
    last = now;
  }
  return steps;
}

void add_cost(Work& work, const LaunchCost& cost, int times = 1) {
  work.bytes += static_cast<double>(cost.bytes) * times;
  work.flops += static_cast<double>(cost.flops) * times;
}

Rates rates_of(const Schedule& schedule, const Workload& workload,
               const std::vector<TimedStep>& steps) {
  const auto size_of = [](const StepShape& shape) {
    return std::pair(shape.rows(), shape.drafting * shape.draft_passes);
  };
  StepShape full_batch;
  for (const auto& [summary, seconds] : steps) {
    if (summary.prefill_rows == 0 && size_of(summary.shape) > size_of(full_batch)) {
      full_batch = summary.shape;
    }
  }

  Rates rates;
  double all_seconds = 0;
  int64_t contexts = 0;
  for (const auto& [summary, seconds] : steps) {
    all_seconds += seconds;
    if (summary.prefill_rows > 0) {
      rates.prefill.work.seconds += seconds;
      rates.prefill.tokens += summary.prefill_rows;
      ++rates.prefill.steps;
      add_cost(rates.prefill.work, total_cost(make_ledger(schedule, summary.shape)));
    } else if (size_of(summary.shape) == size_of(full_batch)) {
      rates.decode.work.seconds += seconds;
      rates.decode.tokens += full_batch.rows();
      ++rates.decode.steps;
      contexts += summary.shape.context;
    }
  }
  if (rates.decode.steps > 0) {
    // A decode step's cost is linear in its context, so one ledger stands for all.
    full_batch.context = static_cast<int>(contexts / rates.decode.steps);
    add_cost(rates.decode.work, total_cost(make_ledger(schedule, full_batch)), rates.decode.steps);
  }
  rates.total_tokens_per_second = static_cast<double>(workload.concurrency) *
                                  (workload.input_length + workload.output_length) / all_seconds;
  return rates;
}

double experts_touched(Engine& engine, const StepShape& shape) {
  double touched = 0;
  int layers = 0;
  for (const Op& op : engine.schedule().plan.ops) {
    if (std::holds_alternative<op::Sample>(op)) break;
    if (const auto* route = std::get_if<op::Route>(&op)) {
      const std::vector<float> ids =
          read_value(engine.backend(), engine.schedule(), shape, route->experts);
      touched += static_cast<double>(std::set(ids.begin(), ids.end()).size());
      ++layers;
    }
  }
  return layers > 0 ? touched / layers : 0;
}

std::string product_of(const Plan& plan, const Launch& launch) {
  if (launch.find<op::Sample>() != nullptr) return "tokens";
  if (launch.find<op::Propose>() != nullptr) return "drafts";
  const std::vector<ValueId> writes = operands_of(launch.ops.back()).writes;
  const auto passed_on =
      std::ranges::find_if(writes, [&](ValueId id) { return !plan.values[id].persistent(); });
  return without_layer(plan.values[passed_on != writes.end() ? *passed_on : writes.front()].name);
}

// `runs` has the seconds of each launch, for several steps of one shape.
std::vector<KernelTime> group_by_kernel(const Schedule& schedule, const StepShape& shape,
                                        const std::vector<std::vector<double>>& runs) {
  const std::vector<Launch>& launches = schedule.program_for(shape.rows()).launches;
  const Ledger ledger = make_ledger(schedule, shape);
  std::vector<KernelTime> kernels;
  for (size_t index = 0; index < launches.size(); ++index) {
    const Launch& launch = launches[index];
    if (!is_asked_for(launch, shape) ||
        rows_of(Extent::kRows, launch.rows, shape_for(launch, shape)) == 0)
      continue;
    const std::string makes = product_of(schedule.plan, launch);
    auto group = std::ranges::find_if(kernels, [&](const KernelTime& time) {
      return time.kernel == launch.kernel && time.makes == makes;
    });
    if (group == kernels.end()) group = kernels.insert(group, {std::string(launch.kernel), makes});

    std::vector<double> seconds;
    seconds.reserve(runs.size());
    for (const std::vector<double>& run : runs) seconds.push_back(run[index]);
    ++group->calls;
    group->work.seconds += median(seconds, std::identity());
    add_cost(group->work, ledger.launches[index]);
  }
  std::ranges::sort(kernels, std::greater(), [](const auto& time) { return time.work.seconds; });
  return kernels;
}

// Steps of one shape, run one at a time so that each can be looked into.
class ProbeSeries {
 public:
  ProbeSeries(Engine& engine, bool profile) : engine_(engine), profile_(profile) {}

  int steps() const { return steps_; }
  bool takes(const Step& step) const {
    return steps_ == 0 || std::ssize(step.tokens) == probe_.shape.rows();
  }

  void run(const Step& step, Scheduler& scheduler) {
    if (profile_) {
      // A profiled step returns no tokens, so random ones stand in for them.
      runs_.push_back(engine_.backend().profile(step));
      StepResult result;
      result.resize(static_cast<int>(step.targets.size()), static_cast<int>(step.sequences.size()));
      for (int64_t index = 0; std::vector<int32_t>* tokens : {&result.tokens, &result.drafts}) {
        for (int32_t& token : *tokens) {
          token = static_cast<int32_t>(random_bits(steps_, index++) %
                                       engine_.schedule().plan.vocabulary);
        }
      }
      scheduler.complete(result);
    } else {
      engine_.backend().submit(step);
      scheduler.complete(engine_.backend().collect());
    }
    probe_.shape = scheduler.last_completed().shape;
    probe_.experts_touched += experts_touched(engine_, probe_.shape);
    ++steps_;
  }

  std::optional<StepProbe> result() && {
    if (steps_ == 0) return std::nullopt;
    probe_.experts_touched /= steps_;
    if (profile_) probe_.kernels = group_by_kernel(engine_.schedule(), probe_.shape, runs_);
    return std::move(probe_);
  }

 private:
  Engine& engine_;
  bool profile_;
  int steps_ = 0;
  StepProbe probe_;
  std::vector<std::vector<double>> runs_;
};

}  // namespace

Rates measure_rates(Engine& engine, const Workload& workload, int repeats) {
  Workload warm_up = workload;
  warm_up.output_length = std::min(workload.output_length, kWarmUpTokens);
  run_timed(engine, warm_up, 0);

  const SchedulerCounts& counts = engine.scheduler().counts();
  const SchedulerCounts before = counts;
  std::vector<Rates> runs;
  for (int run = 1; run <= repeats; ++run) {
    runs.push_back(rates_of(engine.schedule(), workload, run_timed(engine, workload, run)));
  }
  return {median(runs, [](const Rates& run) { return run.prefill.tokens_per_second(); }).prefill,
          median(runs, [](const Rates& run) { return run.decode.tokens_per_second(); }).decode,
          median(runs, &Rates::total_tokens_per_second).total_tokens_per_second,
          counts.preemptions - before.preemptions,
          static_cast<double>(counts.accepted_drafts - before.accepted_drafts) /
              static_cast<double>(std::max<int64_t>(counts.draft_rounds - before.draft_rounds, 1))};
}

Probes probe_steps(Engine& engine, const Workload& workload, bool profile) {
  const Schedule& schedule = engine.schedule();
  Scheduler scheduler(schedule.options.limits, schedule.plan.vocabulary,
                      engine.scheduler().policy());
  for (Request& request : make_requests(workload, schedule.plan.vocabulary, 0)) {
    scheduler.add(std::move(request));
  }

  ProbeSeries prefill(engine, profile);
  ProbeSeries decode(engine, profile);
  while (!scheduler.idle() && decode.steps() < kProbedDecodeSteps) {
    const int64_t prefilled = scheduler.counts().prefill_rows;
    const Step& step = *scheduler.plan();
    if (prefill.steps() == 0) {
      prefill.run(step, scheduler);
    } else if (scheduler.counts().prefill_rows > prefilled ||
               (schedule.plan.draft_passes > 0 && step.sequences.back().drafts == 0)) {
      engine.backend().submit(step);
      scheduler.complete(engine.backend().collect());
    } else if (decode.takes(step)) {
      decode.run(step, scheduler);
    } else {
      break;
    }
  }
  return {std::move(prefill).result(), std::move(decode).result()};
}

}  // namespace strait
