#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "engine/engine.h"
#include "engine/request_check.h"
#include "engine/text_model.h"

namespace strait {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 30;

// Each window starts with the last token of the one before, so that no token goes unscored.
std::vector<float> score_in_windows(Engine& engine, std::span<const int32_t> tokens) {
  const size_t context = engine.schedule().options.limits.context;
  const bool show_progress = isatty(STDERR_FILENO) != 0;
  std::vector<float> logprobs;
  while (logprobs.size() + 1 < tokens.size()) {
    const auto rest = tokens.subspan(logprobs.size());
    const auto window = rest.first(std::min(context, rest.size()));
    engine.add({.prompt = {window.begin(), window.end()}, .max_tokens = 0, .score = true});
    while (!engine.idle()) {
      for (const TokenEvent& event : engine.step()) logprobs.push_back(event.logprob);
      if (show_progress) {
        print_aside(fmt::format("\r{} of {} tokens", logprobs.size(), tokens.size() - 1));
      }
    }
  }
  if (show_progress) print_aside("\r\033[K");
  return logprobs;
}

}  // namespace

int run_score(ScoreArguments arguments) {
  if (!arguments.file && arguments.token_ids.empty()) {
    fail("there is nothing to score; give --file or --token-ids");
  }
  const std::string text = arguments.file ? read_text(*arguments.file, kMaxFileBytes) : "";
  arguments.engine.scores = true;
  arguments.engine.speculation = {};
  const ModelFiles files = open_model(arguments.model, arguments.engine);
  Schedule schedule = prepare_schedule(files.config, files.tensors.get(), arguments.engine);
  const int context = schedule.options.limits.context;

  // Token ids are one sequence, which has to fit; a text is cut into windows.
  const Request whole{
      .prompt = arguments.file ? load_tokenizer(files).encode(text) : arguments.token_ids,
      .max_tokens = 0,
      .score = true};
  check_request(whole, arguments.file && context > 1 ? INT32_MAX : context,
                files.config.vocabulary);

  Engine engine(std::move(schedule), files.weights());
  const std::vector<float> logprobs = score_in_windows(engine, whole.prompt);
  const double sum = std::accumulate(logprobs.begin(), logprobs.end(), 0.0);
  if (!std::isfinite(sum)) {
    fail("the model's output is not finite; check its weights, or download them again");
  }
  const double perplexity = std::exp(std::min(-sum / static_cast<double>(logprobs.size()), 700.0));
  if (arguments.json) {
    print_out(fmt::format("{{\"logprobs\": [{}], \"perplexity\": {}}}\n", fmt::join(logprobs, ", "),
                          perplexity));
  } else {
    print_out(fmt::format("perplexity {:.4f} over {} tokens, in windows of up to {}\n", perplexity,
                          logprobs.size(), context));
  }
  return 0;
}

}  // namespace strait
