#include "engine/sizing.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/backend.h"
#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/format_bytes.h"
#include "engine/prefix_tree.h"
#include "model/model.h"

namespace strait {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kHostReserve = 128 * kMebibyte;  // the program, the tokenizer and stacks

// Below these the engine would start and then be of no use.
constexpr int kLeastContext = 1024;
constexpr int kLeastRows = 64;

constexpr int kMostPages = INT32_MAX / kPageTokens;

// What the prefix cache gets by default. On the CPU it competes with the user's other programs.
constexpr int64_t kExtraPageBytes = 2048 * kMebibyte;
constexpr int kMostExtraPages = 2048;
constexpr int kStatesOfASequence = 4;  // the system turn, two forks and the reply's end
constexpr int kMostStates = 256;

// Beside a draft head, a lookup has to be surer to be of use.
constexpr int kLookupMatch = 4;
constexpr int kLookupMatchBesideHead = 12;

struct DeviceSizes {
  int rows;                 // enough to keep the matrix units busy
  int rows_beside_replies;  // few enough to keep streams flowing
  int crowd;                // see Policy; only a GPU is faster in larger steps than those
  int sequences;
  int checked_rows;  // of replies and their drafts; past so many, a row costs as much as it gains
  int64_t lone_logit_bytes;    // of a step that scores the only sequence
  int64_t shared_logit_bytes;  // or one of many, whose pages matter more
  int64_t state_bytes;         // of all saved states
};
constexpr DeviceSizes kCpuSizes{.rows = 512,
                                .rows_beside_replies = 128,
                                .crowd = INT32_MAX,
                                .sequences = 16,
                                .checked_rows = 32,
                                .lone_logit_bytes = 64 * kMebibyte,
                                .shared_logit_bytes = 64 * kMebibyte,
                                .state_bytes = 1024 * kMebibyte};
constexpr DeviceSizes kCudaSizes{.rows = 8192,
                                 .rows_beside_replies = 4096,
                                 .crowd = 8,
                                 .sequences = 256,
                                 .checked_rows = 512,
                                 .lone_logit_bytes = 1024 * kMebibyte,
                                 .shared_logit_bytes = 256 * kMebibyte,
                                 .state_bytes = INT64_MAX};

const DeviceSizes& sizes_of(Device device) {
  return device == Device::kCpu ? kCpuSizes : kCudaSizes;
}

int extra_pages(const Plan& plan, const EngineOptions& options) {
  if (!options.prefix_caching) return 0;
  const double gib = options.prefix_cache_gib;
  if (!(gib >= 0)) fail("--prefix-cache-gib {} is out of range; give a number of GiB", gib);
  const double pages = (gib > 0 ? gib * (1 << 30) : kExtraPageBytes) / page_bytes(plan);
  return static_cast<int>(std::min<double>(pages, gib > 0 ? kMostPages : kMostExtraPages));
}

// The sizes that shrink before pages do.
struct Counts {
  int rows = 0;
  int sequences = 0;
  int states = 0;

  bool operator==(const Counts&) const = default;
};

class Fitter {
 public:
  Fitter(const Plan& plan, int model_context, Device device, const EngineOptions& options)
      : plan_(plan),
        options_(options),
        sizes_(sizes_of(device)),
        context_(options.max_model_len > 0 ? options.max_model_len : model_context) {
    if (context_ > model_context) {
      fail("--max-model-len {} is more than the model's context of {} tokens; lower it", context_,
           model_context);
    }
  }

  // With no more than `most_rows`.
  Counts wanted(int most_rows = INT32_MAX) const {
    const int sequences = options_.max_num_seqs > 0 ? options_.max_num_seqs : sizes_.sequences;
    const int rows = options_.max_num_batched_tokens > 0 ? options_.max_num_batched_tokens
                                                         : std::max(sizes_.rows, sequences);
    Counts counts;
    counts.rows =
        static_cast<int>(std::min<int64_t>({rows, most_rows, int64_t{context_} * sequences}));
    counts.sequences = std::min(sequences, counts.rows);
    if (options_.prefix_caching && is_recurrent(plan_)) {
      const int64_t most = std::clamp<int64_t>(sizes_.state_bytes / slot_bytes(plan_),
                                               kStatesOfASequence, kMostStates);
      counts.states =
          options_.max_saved_states > 0
              ? options_.max_saved_states
              : static_cast<int>(std::min<int64_t>(kStatesOfASequence * sequences, most));
    }
    return counts;
  }

  Limits limits(const Counts& counts) const {
    const int drafts = options_.speculation.drafts;
    Limits limits{.rows = counts.rows,
                  .sequences = counts.sequences,
                  .outputs = std::max(counts.sequences, std::min(counts.sequences * (1 + drafts),
                                                                 sizes_.checked_rows)),
                  .drafts = drafts,
                  .context = context_,
                  .slots = counts.sequences + counts.states};
    if (options_.scores) {
      const int64_t bytes =
          options_.max_num_seqs == 1 ? sizes_.lone_logit_bytes : sizes_.shared_logit_bytes;
      const uint64_t scored = bytes / (plan_.vocabulary * sizeof(float));
      limits.outputs = std::max(limits.outputs, static_cast<int>(std::bit_floor(scored)));
    }
    limits.outputs = std::min(limits.outputs, limits.rows);
    limits.pages = static_cast<int>(std::min<int64_t>(
        int64_t{counts.sequences} * pages_for(context_) + extra_pages(plan_, options_),
        kMostPages));
    return limits;
  }

  int least_pages() const {
    return pages_for(options_.max_model_len > 0 ? context_ : std::min(context_, kLeastContext));
  }

  // Unless the options say otherwise, running sequences get at most a third of the `room` for pages
  // and slots, and saved states a quarter of the rest.
  Counts share_out(Counts counts, int64_t room) const {
    const int64_t slot = slot_bytes(plan_);
    const int64_t slots = (room - least_pages() * page_bytes(plan_)) / slot;
    const auto cut = [](int& count, int64_t share, int64_t fitting, int least) {
      const int64_t most = std::min(std::max<int64_t>(share, 1), fitting);
      count = static_cast<int>(std::min<int64_t>(count, std::max<int64_t>(most, least)));
    };
    if (options_.max_num_seqs == 0) {
      const int states = std::min(counts.states, std::max(options_.max_saved_states, 1));
      cut(counts.sequences, room / slot / 3, slots - states, 1);
    }
    if (options_.max_saved_states == 0) {
      cut(counts.states, (room / slot - counts.sequences) / 4, slots - counts.sequences, 0);
    }
    return counts;
  }

  bool can_halve(int rows) const {
    return options_.max_num_batched_tokens == 0 &&
           rows / 2 >= std::max(kLeastRows, options_.max_num_seqs);
  }

  [[noreturn]] void fail_too_large(const Schedule& schedule, int64_t budget) const;

 private:
  const Plan& plan_;
  const EngineOptions& options_;
  const DeviceSizes& sizes_;
  int context_;
};

void Fitter::fail_too_large(const Schedule& schedule, int64_t budget) const {
  const Limits& limits = schedule.options.limits;
  const Memory& memory = schedule.memory;
  const bool on_gpu = schedule.options.device == Device::kCuda;
  const int64_t cache = memory.cache - (limits.pages - least_pages()) * page_bytes(plan_);
  const int64_t needed = memory.weights + cache + memory.arena;

  std::vector<std::string> remedies;
  const auto suggest = [&](std::string_view flag, int given, int64_t fitting) {
    if (given > 0 && fitting > 0) remedies.push_back(fmt::format("lower {} to {}", flag, fitting));
  };
  const int64_t slots_over = ceil_div(needed - budget, slot_bytes(plan_));
  suggest("--max-model-len", options_.max_model_len,
          (least_pages() - ceil_div(needed - budget, page_bytes(plan_))) * kPageTokens);
  suggest("--max-num-seqs", options_.max_num_seqs, limits.sequences - slots_over);
  suggest("--max-saved-states", options_.max_saved_states,
          limits.slots - limits.sequences - slots_over);
  if (remedies.empty() && memory.weights < budget) {
    // No one value is enough, or it is the step that is too large.
    const auto name = [&](std::string_view flag, bool helps) {
      if (helps) remedies.push_back(fmt::format("lower {}", flag));
    };
    name("--max-model-len", options_.max_model_len > kLeastContext);
    name("--max-num-seqs", options_.max_num_seqs > 1);
    name("--max-saved-states", options_.max_saved_states > 1);
    name("--max-num-batched-tokens", options_.max_num_batched_tokens > kLeastRows);
  }
  if (remedies.empty()) remedies.emplace_back("use a smaller model or free some memory");
  if (on_gpu && options_.gpu_memory_utilization < 1) {
    remedies.emplace_back("raise --gpu-memory-utilization");
  }
  fail(
      "the model does not fit: it needs {} ({} of weights, {} of cache for {} tokens, {} for a "
      "step) and {} of {} memory can be used; {}",
      format_bytes(needed), format_bytes(memory.weights), format_bytes(cache),
      std::min(limits.context, least_pages() * kPageTokens), format_bytes(memory.arena),
      format_bytes(budget), on_gpu ? "GPU" : "main", fmt::join(remedies, ", or "));
}

}  // namespace

Device choose_device(const EngineOptions& options) {
  if (options.dtype == DType::kF32) {
    if (options.device == Device::kCuda) {
      fail("float32 runs only on the CPU; leave out --dtype float32 or --device cuda");
    }
    return Device::kCpu;
  }
  if (options.device) return *options.device;
  return probe_device(Device::kCuda) ? Device::kCuda : Device::kCpu;
}

int64_t usable_bytes(Device device, int64_t free_bytes, const EngineOptions& options) {
  if (device == Device::kCpu) return std::max<int64_t>(free_bytes - kHostReserve, 0);
  return static_cast<int64_t>(static_cast<double>(free_bytes) * options.gpu_memory_utilization);
}

Schedule fit_schedule(const Plan& plan, int model_context, Device device,
                      const EngineOptions& options, int64_t budget, bool hopper) {
  const Fitter fitter(plan, model_context, device, options);
  const int threads = options.threads > 0 ? options.threads : default_cpu_threads();
  const auto make = [&](const Limits& limits) {
    return make_schedule(plan, {device, limits, threads, options.keep, hopper});
  };
  for (Counts counts = fitter.wanted();; counts = fitter.wanted(counts.rows / 2)) {
    Limits limits = fitter.limits(counts);
    Schedule schedule = make(limits);
    if (schedule.memory.total() <= budget) return schedule;

    // A step may not take more memory than it leaves to the cache.
    const int64_t room = budget - schedule.memory.weights - schedule.memory.arena;
    const bool can_halve = fitter.can_halve(counts.rows) && schedule.memory.weights < budget;
    if (can_halve && schedule.memory.arena > room) continue;

    if (const Counts shared = fitter.share_out(counts, room); shared != counts) {
      limits = fitter.limits(shared);
      schedule = make(limits);
    }
    while (schedule.memory.total() > budget) {
      const int64_t excess = schedule.memory.total() - budget;
      const int64_t pages = limits.pages - ceil_div(excess, page_bytes(plan));
      if (pages < fitter.least_pages()) break;
      limits.pages = static_cast<int>(pages);
      limits.context = std::min(limits.context, limits.pages * kPageTokens);
      schedule = make(limits);
    }
    if (schedule.memory.total() <= budget) return schedule;
    if (!can_halve) fitter.fail_too_large(schedule, budget);
  }
}

Plan record_plan(const ModelConfig& config, const TensorSource* tensors,
                 const EngineOptions& options) {
  const Speculation& speculation = options.speculation;
  return record_model(config, tensors, options.dtype, speculation.drafts, options.kv_dtype,
                      has_draft_head(config, tensors) ? speculation.head_drafts : 0);
}

Schedule prepare_schedule(const ModelConfig& config, const TensorSource* tensors,
                          const EngineOptions& options) {
  try {
    const Plan plan = record_plan(config, tensors, options);
    const Device device = choose_device(options);
    const std::optional<DeviceInfo> info = probe_device(device);
    if (!info)
      fail("no usable GPU was found, or this build has no CUDA back end; use --device cpu");
    const Speculation& speculation = options.speculation;
    if (speculation.expects_head && speculation.head_drafts > 0 && plan.draft_passes == 0) {
      fmt::print(stderr, "notice: there is no MTP head, so drafts come from prompt lookup alone\n");
    }
    return fit_schedule(plan, config.context, device, options,
                        usable_bytes(device, info->free_bytes, options), info->hopper);
  } catch (const Error& error) {
    if (options.speculation.head_drafts == 0 || !has_draft_head(config, tensors)) throw;
    EngineOptions headless = options;
    headless.speculation.head_drafts = 0;
    Schedule schedule = prepare_schedule(config, tensors, headless);
    fmt::print(stderr, "notice: the MTP head is left out, since with it {}\n", error.what());
    return schedule;
  }
}

Policy choose_policy(const Schedule& schedule, const EngineOptions& options) {
  const Limits& limits = schedule.options.limits;
  Policy policy{.recurrent = is_recurrent(schedule.plan),
                .prefix_caching = options.prefix_caching,
                .costs = estimate_costs(schedule)};
  if (options.max_num_batched_tokens == 0) {
    const DeviceSizes& sizes = sizes_of(schedule.options.device);
    policy.rows_beside_replies = sizes.rows_beside_replies;
    policy.crowd = sizes.crowd;
    if (const StepCosts::Pass& model = policy.costs.model; model.attended_token > 0)
      policy.halving_context = static_cast<int>(std::ceil(model.products / model.attended_token));
  }

  policy.draft_passes = schedule.plan.draft_passes;
  policy.rare_tokens = schedule.plan.rare_tokens;
  if (const Speculation& speculation = options.speculation; speculation.looks_up) {
    const int usual = policy.draft_passes > 0 ? kLookupMatchBesideHead : kLookupMatch;
    policy.lookup_match = speculation.lookup_match > 0 ? speculation.lookup_match : usual;
  }

  // A GPU's memory is taken at the start, so there the cache uses all that is idle. The CPU's is
  // taken as it is touched.
  const bool lazy = schedule.options.device == Device::kCpu;
  if (lazy || options.max_saved_states > 0) policy.saved_states = limits.slots - limits.sequences;
  if (options.prefix_cache_gib > 0) {
    policy.extra_pages = extra_pages(schedule.plan, options);
  } else if (lazy) {
    policy.extra_pages = std::min(extra_pages(schedule.plan, options), limits.pages / 2);
  }
  return policy;
}

std::vector<std::string> describe_cuts(const Schedule& schedule, int model_context,
                                       const EngineOptions& options) {
  const Fitter fitter(schedule.plan, model_context, schedule.options.device, options);
  const Limits wanted = fitter.limits(fitter.wanted());
  const Limits& got = schedule.options.limits;
  std::vector<std::string> cuts;
  const auto note = [&](std::string_view what, int fitted, int whole) {
    if (fitted == whole) return;
    cuts.push_back(fmt::format("to fit the memory, {} from {} to {}", what, whole, fitted));
  };
  note("the context (--max-model-len) is cut", got.context, wanted.context);
  note("the sequences that run at once (--max-num-seqs) are cut", got.sequences, wanted.sequences);
  note("the prefix cache's saved states (--max-saved-states) are cut", got.slots - got.sequences,
       wanted.slots - wanted.sequences);
  note("the rows of a step (--max-num-batched-tokens) are cut", got.rows, wanted.rows);
  return cuts;
}

bool is_recurrent(const Plan& plan) {
  const ValueId progress = std::get<op::Embed>(plan.ops.front()).progress;
  return slot_bytes(plan) > plan.values[progress].row_bytes();
}

}  // namespace strait
