#include "cli/batch.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <filesystem>
#include <mutex>

#include "checkpoint/hub/progress.h"
#include "cli/console.h"
#include "cli/help.h"
#include "cli/options.h"
#include "cli/served_model.h"
#include "server/batch/batch.h"
#include "server/notices.h"

namespace strait {
namespace {

using Clock = std::chrono::steady_clock;

// The queue should outlast a pause for the disk or a grammar, even if few sequences run at once.
constexpr int kLeastLookahead = 64;
constexpr std::chrono::seconds kLogInterval{10};

struct BatchArguments : LaunchArguments {
  batch::Settings batch;
};

void add_file(CLI::App& command, const std::string& names, std::string& target,
              const std::string& help) {
  command.add_option(names, target, help)
      ->type_name("FILE")
      ->required()
      ->check([](const std::string& path) {
        const bool remote = path.starts_with("http://") || path.starts_with("https://");
        return remote ? "takes a local file, not a URL" : "";
      });
}

// The flags of vllm run-batch that are about its uploads and its server for metrics.
void add_idle_flags(CLI::App& command, std::vector<std::string>& notices) {
  const auto note = [&notices](const std::string& name) {
    notices.push_back("no effect, since a batch writes only its output file: " + name);
  };
  command.option_defaults()->group("");
  for (const std::string name : {"--output-tmp-dir", "--host", "--port", "--url"}) {
    command.add_option_function<std::string>(name, [=](const std::string&) { note(name); });
  }
  command.add_flag_callback("--enable-metrics", [=] { note("--enable-metrics"); });
  command.add_flag("--disable-log-requests");
  command.add_option("--response-role")->check(CLI::IsMember({"assistant"}));
}

// What would make replies that do not belong in one file. The device and the sizes may change.
std::string describe_setup(const LaunchArguments& arguments) {
  const ModelName& model = arguments.model;
  const TextOptions& text = arguments.text;
  const auto locate = [](const std::string& name) {
    std::error_code not_a_path;
    const std::filesystem::path path = std::filesystem::canonical(name, not_a_path);
    return not_a_path ? name : path.string();
  };
  return fmt::format("{:?} {:?} {} {:?} {:?} {:?} {:?} {:?} {:?} {}", locate(model.name),
                     model.revision, model.dummy_weights, model.quantisation,
                     model.config_overrides, locate(text.chat_template), text.template_variables,
                     text.generation_config, text.generation_overrides,
                     text.seed ? std::to_string(*text.seed) : "");
}

std::optional<BatchArguments> read_batch_flags(std::span<const std::string> words) {
  BatchArguments arguments;
  batch::Settings& settings = arguments.batch;
  CLI::App command(
      "Answers a file of requests in OpenAI's batch format. The same command resumes a run that "
      "was cut short. It also takes the flags of vllm run-batch.",
      "strait batch");
  add_examples(command,
               {"strait batch ORG/MODEL -i requests.jsonl -o results.jsonl",
                "strait batch ORG/MODEL -i in.jsonl -o out.jsonl --served-model-name gpt-4o-mini"});
  command.footer(command.get_footer() + R"(

A line of the input:
  {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Once upon"}})");
  command.option_defaults()->take_last();
  add_idle_flags(command, arguments.notices);
  command.option_defaults()->group("Batch");
  add_file(command, "-i,--input-file,--input", settings.input, "JSON Lines, a request on each");
  add_file(command, "-o,--output-file,--output", settings.output, "Gets a result for each");
  add_number(command, "--max-body-size", settings.max_line_bytes, 1, 1 << 30,
             "Bytes of a line. Default: 32M")
      ->transform(expand_suffix);
  if (!read_launch_flags(command, words, arguments)) return std::nullopt;
  settings.setup = describe_setup(arguments);
  settings.seed = arguments.text.seed;
  return arguments;
}

// A bar on a terminal, and a line now and then in a log.
class BatchProgress {
 public:
  explicit BatchProgress(const batch::Tally& tally)
      : tally_(tally), bar_(tally.earlier, tally.requests, format_count) {}

  void update() {
    const std::scoped_lock lock(mutex_);
    bar_.update(tally_.done());
    if (bar_.is_shown() || Clock::now() - logged_ < kLogInterval) return;
    logged_ = Clock::now();
    print_log(fmt::format("{} of {} requests done, {} failed", tally_.done(), tally_.requests,
                          tally_.failed));
  }

  // For any thread.
  void log(std::string_view line) {
    const std::scoped_lock lock(mutex_);
    bar_.erase();
    print_log(line);
  }

 private:
  static std::string format_count(double count) {
    return fmt::format("{:.{}f}", count, count < 10 && count != std::floor(count) ? 2 : 0);
  }

  const batch::Tally& tally_;
  std::mutex mutex_;
  hub::Progress bar_;
  Clock::time_point logged_ = Clock::now();
};

void run_requests(batch::Batch& batch, const server::ServedModel& model, int lookahead) {
  const Clock::time_point start = Clock::now();
  BatchProgress progress(batch.tally());
  server::Notices notices([&](std::string_view line) { progress.log(line); });
  const server::ApiContext context{model.text, model.names, model.context,
                                   [&](std::string_view text) { notices.add(text); }};
  batch.run(context, model.service, lookahead, [&] { progress.update(); });

  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  const EngineLoad load = model.service.load();
  progress.log(
      fmt::format("{} prompt tokens ({} cached) and {} reply tokens in {:.2f} s: {:.0f} tok/s",
                  load.prompt_tokens, load.cached_tokens, load.reply_tokens, seconds,
                  static_cast<double>(load.prompt_tokens + load.reply_tokens) / seconds));
}

int run_batch(const BatchArguments& arguments, const EngineHook& hook) {
  std::signal(SIGXFSZ, SIG_IGN);  // so that a limit on file sizes is an error, as a full disk is
  print_notices(arguments.notices);
  batch::Batch batch(arguments.batch);  // first, so that a wrong path costs no download
  const batch::Tally& tally = batch.tally();
  if (tally.earlier > 0) {
    print_log(fmt::format("resuming: {} of {} requests are done", tally.earlier, tally.requests));
  }
  if (tally.earlier < tally.requests) {
    with_served_model(arguments, hook, [&](const server::ServedModel& model, const Limits& limits) {
      run_requests(batch, model,
                   std::min(std::max(limits.sequences, kLeastLookahead), arguments.max_waiting));
    });
  }
  batch.finish();

  print_log(fmt::format("{} succeeded and {} failed; the results are in {}",
                        tally.earlier + tally.succeeded, tally.failed, arguments.batch.output));
  if (tally.failed == 0) return 0;
  const std::string first =
      fmt::format("line {}: {}", tally.first_failed_line, tally.first_failure);
  if (tally.failed == tally.requests) fail("every request failed, as on {}", first);
  print_log("the first failure is on " + first);
  return 0;
}

}  // namespace

int batch_main(int argc, char** argv, const EngineHook& hook) {
  return run_reporting([&] {
    const auto arguments = read_batch_flags(std::vector<std::string>(argv + 1, argv + argc));
    return arguments ? run_batch(*arguments, hook) : 0;
  });
}

}  // namespace strait
