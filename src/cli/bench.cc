#include <algorithm>
#include <chrono>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "cli/bench_report.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/measure.h"
#include "engine/sampling_choice.h"
#include "model/model.h"

namespace strait {
namespace {

// All requests of a case are in memory at once.
constexpr int64_t kMostTokensOfACase = 100'000'000;

constexpr int kUsualDrafts = 3;

// Sampling is part of a step's cost, so a model without defaults is not left greedy.
Sampling bench_sampling(const BenchArguments& arguments, const ModelFiles& files) {
  GenerationConfig defaults = files.generation_config();
  if (!defaults.temperature) {
    defaults.temperature = 0.7F;
    defaults.top_k = defaults.top_k.value_or(20);
    defaults.top_p = defaults.top_p.value_or(0.95F);
  }
  Sampling sampling = choose_sampling(arguments.sampling, defaults);
  sampling.seed = arguments.seed;
  return sampling;
}

bool has_experts(const ModelConfig& config) {
  return std::ranges::count(config.layers, FeedForward::kMoe, &LayerConfig::feed_forward) > 0;
}

void make_room_for_cases(BenchArguments& arguments, const ModelConfig& config) {
  EngineOptions& options = arguments.engine;
  const int64_t longest =
      int64_t{std::ranges::max(arguments.input_lengths)} + arguments.output_length;
  const int context = options.max_model_len > 0 ? options.max_model_len : config.context;
  if (longest > context) {
    fail(
        "a request of {} tokens is too long for the context of {}; lower --input-len or "
        "--output-len",
        longest, context);
  }
  const int concurrency = std::ranges::max(arguments.concurrencies);
  if (longest * concurrency > kMostTokensOfACase) {
    fail("a case of {} tokens is past the limit of {}; lower --concurrency or the lengths",
         longest * concurrency, kMostTokensOfACase);
  }
  if (options.max_model_len == 0) options.max_model_len = static_cast<int>(longest);
  if (options.max_num_seqs == 0) options.max_num_seqs = concurrency;
  if (has_experts(config)) options.keep = Keep::kRoutes;
}

// Not getrusage(), whose figure starts from that of the program that launched this one.
int64_t peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  int64_t kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

Findings measure_plain_decoding(const BenchArguments& arguments, const ModelFiles& files,
                                const Sampling& sampling, const Schedule& schedule,
                                std::chrono::steady_clock::time_point start) {
  const Device device = schedule.options.device;
  const DeviceInfo before = *probe_device(device);
  Engine engine(schedule, files.weights(), arguments.engine);
  Findings findings{
      before.name, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count()};
  findings.load_peak_host_bytes = peak_resident_bytes();

  const bool several = arguments.input_lengths.size() * arguments.concurrencies.size() > 1;
  for (const int input_length : arguments.input_lengths) {
    for (const int concurrency : arguments.concurrencies) {
      Case one{{input_length, arguments.output_length, concurrency, sampling}};
      one.rates = measure_rates(engine, one.workload, arguments.repeats);
      if (several) {
        print_dim(fmt::format("{}: prefill {:.1f} tok/s, decode {:.1f} tok/s\n",
                              title_of(one.workload), one.rates.prefill.tokens_per_second(),
                              one.rates.decode.tokens_per_second()));
      }
      if (arguments.profile || has_experts(files.config)) {
        one.probes = probe_steps(engine, one.workload, arguments.profile);
      }
      findings.cases.push_back(std::move(one));
    }
  }

  // Before the ceilings, whose buffers are not the engine's.
  findings.peak_host_bytes = peak_resident_bytes();
  findings.gpu_bytes = before.free_bytes - probe_device(device)->free_bytes;
  findings.ceilings = engine.backend().measure_ceilings();
  return findings;
}

// On an engine of its own, so that the other figures owe nothing to the head.
void measure_rounds(const BenchArguments& arguments, const ModelFiles& files, int drafts,
                    std::vector<Case>& cases) {
  EngineOptions options = arguments.engine;
  options.speculation = {.drafts = drafts, .head_drafts = drafts};
  Schedule schedule = prepare_schedule(files.config, files.tensors.get(), options);
  if (schedule.plan.draft_passes == 0) return;
  Policy policy = choose_policy(schedule, options);
  policy.costs = {};        // which fixes the depth
  policy.rare_tokens = {};  // random tokens are full of them, and English or code is not
  const int steps_in_flight = Engine::steps_in_flight_on(schedule.options.device);
  Engine engine(std::move(schedule), files.weights(), policy, steps_in_flight);
  for (Case& one : cases) {
    Rounds rounds{drafts, measure_rates(engine, one.workload, arguments.repeats)};
    const Phase& phase = rounds.rates.decode;
    if (phase.tokens <= int64_t{phase.steps} * one.workload.concurrency)
      continue;  // no room for any
    if (arguments.profile) rounds.probe = probe_steps(engine, one.workload, true).decode;
    one.rounds = std::move(rounds);
  }
}

}  // namespace

int run_bench(BenchArguments arguments) {
  arguments.engine.prefix_caching = false;  // every prompt is computed in full
  const Speculation speculation = std::exchange(arguments.engine.speculation, {});
  // The cases' sizes are checked against the config, so until that is read one sequence must fit.
  EngineOptions least = arguments.engine;
  least.max_num_seqs = 1;
  const ModelFiles files = open_model(arguments.model, least);
  const Sampling sampling = bench_sampling(arguments, files);
  make_room_for_cases(arguments, files.config);

  const auto start = std::chrono::steady_clock::now();
  const Schedule schedule = prepare_schedule(files.config, files.tensors.get(), arguments.engine);
  Findings findings = measure_plain_decoding(arguments, files, sampling, schedule, start);
  if (speculation.head_drafts > 0 && has_draft_head(files.config, files.tensors.get())) {
    measure_rounds(arguments, files,
                   speculation.expects_head ? speculation.head_drafts : kUsualDrafts,
                   findings.cases);
  }
  print_findings(findings, files.config, schedule, arguments.json);
  return 0;
}

}  // namespace strait
