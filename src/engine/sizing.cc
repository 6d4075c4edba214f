#include "engine/sizing.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backend/backend.h"
#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "engine/cache_accounts.h"
#include "model/model.h"

namespace strait {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kHostReserve = 128 * kMebibyte;  // the program, the tokenizer and stacks

// Below these the engine would start and then be of no use.
constexpr int kLeastContext = 1024;
constexpr int kLeastRows = 64;

struct DeviceSizes {
  int rows;             // enough to keep the matrix units busy
  int64_t logit_bytes;  // of a step that scores
};
constexpr DeviceSizes kCpuSizes{512, 64 * kMebibyte};
constexpr DeviceSizes kCudaSizes{8192, 1024 * kMebibyte};

Limits wanted_limits(const Plan& plan, int model_context, Device device, EngineOptions options) {
  if (options.max_num_seqs == 0) options.max_num_seqs = device == Device::kCpu ? 16 : 256;
  if (options.max_model_len > model_context) {
    fail("--max-model-len {} is more than the model's context of {} tokens; lower it",
         options.max_model_len, model_context);
  }
  const DeviceSizes& sizes = device == Device::kCpu ? kCpuSizes : kCudaSizes;
  Limits limits;
  limits.drafts = options.max_drafts;
  limits.context = options.max_model_len > 0 ? options.max_model_len : model_context;

  const int decode_rows = options.max_num_seqs * (1 + limits.drafts);
  const int rows = options.max_num_batched_tokens > 0 ? options.max_num_batched_tokens
                                                      : std::max(sizes.rows, decode_rows);
  limits.rows =
      static_cast<int>(std::min<int64_t>(rows, int64_t{limits.context} * options.max_num_seqs));
  limits.sequences = std::min(options.max_num_seqs, limits.rows);
  limits.outputs = decode_rows;
  if (options.scores) {
    const uint64_t scored = sizes.logit_bytes / (plan.vocabulary * sizeof(float));
    limits.outputs = std::max(decode_rows, static_cast<int>(std::bit_floor(scored)));
  }
  limits.outputs = std::min(limits.outputs, limits.rows);
  limits.pages = static_cast<int>(std::min<int64_t>(
      int64_t{limits.sequences} * pages_for(limits.context), INT32_MAX / kPageTokens));
  limits.slots = limits.sequences + (options.conversations && is_recurrent(plan) ? 1 : 0);
  return limits;
}

[[noreturn]] void fail_too_large(const Schedule& schedule, int least_pages, int64_t budget,
                                 const EngineOptions& options) {
  const Limits& limits = schedule.options.limits;
  const Memory& memory = schedule.memory;
  const bool on_gpu = schedule.options.device == Device::kCuda;
  const int64_t cache = memory.cache - (limits.pages - least_pages) * page_bytes(schedule.plan);

  std::string remedy = "use a smaller model or free some memory";
  if (memory.weights < budget) {
    if (options.max_num_batched_tokens > kLeastRows) remedy = "lower --max-num-batched-tokens";
    if (limits.sequences > 1) remedy = "lower --max-num-seqs";
    if (options.max_model_len > kLeastContext) remedy = "lower --max-model-len";
  }
  fail(
      "the model does not fit: it needs {} ({} of weights, {} of cache for {} tokens, {} for a "
      "step) and {} of {} memory can be used; {}{}",
      format_bytes(memory.weights + cache + memory.arena), format_bytes(memory.weights),
      format_bytes(cache), std::min(limits.context, least_pages * kPageTokens),
      format_bytes(memory.arena), format_bytes(budget), on_gpu ? "GPU" : "main", remedy,
      on_gpu && options.gpu_memory_utilization < 1 ? ", or raise --gpu-memory-utilization" : "");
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
                      const EngineOptions& options, int64_t budget, bool fp8_products) {
  Limits limits = wanted_limits(plan, model_context, device, options);
  const int threads = options.threads > 0 ? options.threads : default_cpu_threads();
  const int least_pages = pages_for(
      options.max_model_len > 0 ? limits.context : std::min(limits.context, kLeastContext));
  while (true) {
    Schedule schedule = make_schedule(plan, {device, limits, threads, options.keep, fp8_products});
    const int64_t excess = schedule.memory.total() - budget;
    if (excess <= 0) return schedule;

    const int64_t pages = limits.pages - ceil_div(excess, page_bytes(schedule.plan));
    if (pages >= least_pages) {
      limits.pages = static_cast<int>(pages);
      limits.context = std::min(limits.context, limits.pages * kPageTokens);
    } else if (options.max_num_batched_tokens == 0 && schedule.memory.weights < budget &&
               limits.rows / 2 >= std::max(kLeastRows, limits.sequences)) {
      limits.rows /= 2;
      limits.outputs = std::min(limits.outputs, limits.rows);
    } else {
      fail_too_large(schedule, least_pages, budget, options);
    }
  }
}

Schedule prepare_schedule(const ModelConfig& config, const TensorSource* tensors,
                          const EngineOptions& options) {
  const Plan plan =
      record_model(config, tensors, options.dtype, options.max_drafts, options.kv_dtype);
  const Device device = choose_device(options);
  const std::optional<DeviceInfo> info = probe_device(device);
  if (!info) fail("no usable GPU was found, or this build has no CUDA back end; use --device cpu");
  return fit_schedule(plan, config.context, device, options,
                      usable_bytes(device, info->free_bytes, options), info->fp8_products);
}

std::vector<std::string> describe_cuts(const Schedule& schedule, int model_context,
                                       const EngineOptions& options) {
  const Limits wanted =
      wanted_limits(schedule.plan, model_context, schedule.options.device, options);
  const int context = schedule.options.limits.context;
  if (context == wanted.context) return {};
  return {fmt::format("the context is {} tokens instead of {}, to fit the memory", context,
                      wanted.context)};
}

bool is_recurrent(const Plan& plan) {
  return std::ranges::any_of(
      plan.ops, [](const Op& op) { return std::holds_alternative<op::DeltaRule>(op); });
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, amount < 10 ? 2 : 1, kUnits[unit]);
}

}  // namespace strait
