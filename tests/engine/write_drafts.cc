// Usage: write_drafts MODEL < PROMPT
// Replies to a prompt of token ids in f32, with the MTP head. For each round it writes a line of
// JSON: the tokens so far, and the head's drafts and their logits. For
// tests/model/test_draft_head.py.

#include <fmt/ranges.h>

#include <iostream>
#include <iterator>

#include "base/error.h"
#include "engine/engine.h"
#include "engine/model_files.h"

namespace strait {
namespace {

constexpr int kDrafts = 3;

void write_drafts(const std::string& model) {
  // The prompt goes in several chunks.
  const EngineOptions options{.dtype = DType::kF32,
                              .threads = 1,
                              .max_num_batched_tokens = 23,
                              .speculation = {.drafts = kDrafts, .head_drafts = kDrafts},
                              .keep = Keep::kEverything};
  const ModelFiles files = open_model({model}, options);
  const Schedule schedule = prepare_schedule(files.config, files.tensors.get(), options);
  const std::unique_ptr<Backend> backend = make_backend(schedule, files.weights());
  Scheduler scheduler(schedule.options.limits, schedule.plan.vocabulary,
                      {.recurrent = true,
                       .draft_passes = schedule.plan.draft_passes,
                       .rare_tokens = schedule.plan.rare_tokens});

  std::vector<int32_t> tokens{std::istream_iterator<int32_t>(std::cin), {}};
  // So hot that some drafts are accepted.
  scheduler.add({.prompt = tokens, .sampling = {.seed = 1, .temperature = 3}, .max_tokens = 16});
  while (const Step* step = scheduler.plan()) {
    backend->submit(*step);
    const StepResult& result = backend->collect();
    for (const TokenEvent& event : scheduler.complete(result)) tokens.push_back(event.token);
    const StepShape shape = shape_of(*step);
    if (shape.draft_passes < kDrafts) continue;
    std::vector<std::vector<float>> logits;
    for (const Op& op : schedule.plan.ops) {
      if (const auto* propose = std::get_if<op::Propose>(&op)) {
        logits.push_back(read_value(*backend, schedule, shape, propose->logits));
        if (propose->rare.count() == 0) continue;
        const std::vector<float> rare = read_value(*backend, schedule, shape, propose->rare_logits);
        logits.back().insert(logits.back().begin() + propose->rare.first, rare.begin(), rare.end());
      }
    }
    fmt::print("{{\"tokens\": {}, \"drafts\": {}, \"logits\": {}}}\n", tokens,
               result.drafts_of(0, kDrafts), logits);
  }
}

}  // namespace
}  // namespace strait

int main(int argc, char** argv) {
  try {
    if (argc != 2) strait::fail("usage: write_drafts MODEL < PROMPT");
    strait::write_drafts(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
