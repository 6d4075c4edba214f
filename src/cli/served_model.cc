#include "cli/served_model.h"

#include <fmt/ranges.h>

#include "base/format_bytes.h"
#include "cli/console.h"
#include "engine/service.h"
#include "text/grammar/factory.h"

namespace strait {
namespace {

void print_plan(const LaunchArguments& arguments, const ModelConfig& config,
                const Schedule& schedule) {
  const Limits& limits = schedule.options.limits;
  const Memory& memory = schedule.memory;
  print_log(fmt::format("model: {} ({}), on {}", fmt::join(arguments.names, ", "),
                        config.architecture,
                        schedule.options.device == Device::kCuda
                            ? "the GPU"
                            : fmt::format("the CPU, threads {}", schedule.options.threads)));
  print_log(fmt::format("limits: context {}, sequences {}, rows of a step {}, cache of {} tokens{}",
                        limits.context, limits.sequences, limits.rows,
                        int64_t{limits.pages} * kPageTokens,
                        arguments.engine.prefix_caching ? "" : ", no prefix cache"));
  print_log(fmt::format("memory: {} of weights, {} of cache, {} for a step",
                        format_bytes(memory.weights), format_bytes(memory.cache),
                        format_bytes(memory.arena)));
  if (limits.drafts > 0) {
    const int passes = schedule.plan.draft_passes;
    print_log(fmt::format("drafts: {}up to {} by prompt lookup",
                          passes > 0 ? fmt::format("up to {} by the MTP head, or ", passes) : "",
                          limits.drafts));
  }
  print_notices(describe_cuts(schedule, config.context, arguments.engine));
}

// Under vLLM's names, where it has the like.
std::map<std::string, std::string> describe_cache(const EngineOptions& options,
                                                  const Limits& limits) {
  return {
      {"block_size", std::to_string(kPageTokens)},
      {"num_gpu_blocks", std::to_string(limits.pages)},
      {"num_state_slots", std::to_string(limits.slots)},
      {"cache_dtype", options.kv_dtype == DType::kFP8 ? "fp8" : "auto"},
      {"enable_prefix_caching", options.prefix_caching ? "True" : "False"},
      {"gpu_memory_utilization", fmt::to_string(options.gpu_memory_utilization)},
  };
}

}  // namespace

void print_notices(const std::vector<std::string>& notices) {
  for (const std::string& notice : notices) print_log("notice: " + notice);
}

void with_served_model(const LaunchArguments& arguments, const EngineHook& hook,
                       const std::function<void(const server::ServedModel&, const Limits&)>& use) {
  const ModelFiles files = open_model(arguments.model, arguments.engine);
  const TextModel text(files, arguments.text);
  print_notices(check_claims(arguments.claims, files, text));
  if (!text.chat_problem().empty()) print_notices({"chats are refused: " + text.chat_problem()});
  Schedule schedule = prepare_schedule(files.config, files.tensors.get(), arguments.engine);
  print_plan(arguments, files.config, schedule);
  print_log("sampling: " + text.describe_defaults());

  const Limits limits = schedule.options.limits;
  Engine engine(std::move(schedule), files.weights(), arguments.engine, hook);
  const std::unique_ptr<FilterFactory> filters = make_filter_factory(text.tokenizer());
  Service service(text, engine, arguments.max_waiting, filters.get());
  use({text, service, arguments.names, limits.context, describe_cache(arguments.engine, limits)},
      limits);
}

}  // namespace strait
