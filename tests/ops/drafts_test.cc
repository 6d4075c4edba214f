// Steps of models with a draft head.

#include "ops/checked_run.h"
#include "ops/test_models.h"

namespace strait::drafts_test {
namespace {

constexpr int kDrafts = 3;
constexpr Limits kLimits{.rows = 120,
                         .sequences = 12,
                         .outputs = 48,
                         .drafts = kDrafts,
                         .context = 192,
                         .pages = 30,
                         .slots = 14};

// So hot that the noise alone decides, which a draft shares with its check.
constexpr Sampling kByNoise{.seed = 11, .temperature = 1e6F};

// Checks the drafts that the slot holds, before the host has seen them, and proposes the next ones.
Turn round_of(int slot, Sampling sampling = kByNoise, int drafts = kDrafts) {
  Turn turn{.slot = slot,
            .rows = 1 + drafts,
            .drafts = drafts,
            .follow = true,
            .tokens = {kLastSampled},
            .sampling = sampling,
            .draft_passes = kDrafts};
  turn.drafts_rare_tokens = true;
  for (int i = 0; i < drafts; ++i) turn.tokens.push_back(proposed_draft(i));
  return turn;
}

class DraftHead : public DeviceTest {
 protected:
  CheckedRun start() const { return {record(kDrafts), device(), kLimits}; }
};

TEST_P(DraftHead, GoesOnFromEveryCountOfAcceptedDrafts) {
  CheckedRun run = start();
  run.step({{.rows = 40, .outputs = 0}});
  // The rounds cross a page.
  StepResult last = run.step(
      {{.rows = 13, .sampling = kByNoise, .draft_passes = kDrafts, .drafts_rare_tokens = true}});
  for (const int right : {3, 0, 2, 1, 3}) {
    Turn turn = round_of(0);
    if (right < kDrafts) turn.tokens[1 + right] = last.drafts[right] == 0 ? 1 : 0;
    last = run.step({turn});
    EXPECT_EQ(last.accepted.at(0), right);
  }
  Turn ending = round_of(0);
  ending.end_token = last.drafts[0];
  EXPECT_EQ(run.step({ending}).accepted.at(0), 0);
  run.step({{.rows = kMaxShortRows, .draft_passes = 2}});
  run.expect_same_when_replayed();
}

TEST_P(DraftHead, ServesAnyPartOfABatch) {
  CheckedRun run = start();
  std::vector<Turn> turns;
  turns.reserve(kLimits.sequences);
  for (int slot = 0; slot < 11; ++slot) {
    turns.push_back(
        {.slot = slot, .rows = 1 + slot, .sampling = kByNoise, .draft_passes = kDrafts});
  }
  run.step(turns);
  // Some sequences do not propose, and one is in the middle of its prompt.
  for (const int sequences : {11, 2, 3}) {
    turns.clear();
    for (int slot = 0; slot < sequences; ++slot)
      turns.push_back(round_of(slot, kByNoise, kDrafts - slot % 3));
    for (Turn& turn : turns) turn.drafts_rare_tokens = sequences == 3;
    if (sequences == 3) {
      turns.front().draft_passes = 0;
      turns.push_back({.slot = 11, .rows = 20, .outputs = 0, .saves = {{7, 12}}});
    }
    run.step(turns);
  }
  run.script().fork(11, 12, 13);
  run.step({{.slot = 0}, {.slot = 13, .rows = 2, .draft_passes = 1}});
  run.step({{.slot = 0}, {.slot = 11, .outputs = 0}});
  run.expect_same_when_replayed();
}

TEST_P(DraftHead, DrawsWithTheSettingsOfItsSequence) {
  CheckedRun run = start();
  const Sampling greedy{.repetition_penalty = 2, .frequency_penalty = 3, .prompt_length = 5};
  const Sampling filtered{
      .seed = 3, .temperature = 0.7F, .top_k = 5, .top_p = 0.9F, .token_limit = 30};
  run.step({{.slot = 0, .rows = 5, .sampling = greedy, .draft_passes = kDrafts},
            {.slot = 1, .rows = 3, .sampling = filtered, .draft_passes = kDrafts}});
  for (int round = 0; round < 3; ++round) {
    std::vector<Turn> turns = {round_of(0, greedy), round_of(1, filtered)};
    // Each draft then loses to the next only through the penalty for those before it.
    turns[0].biases = {{7, 50}, {8, 50}, {9, 50}};
    turns[1].allowed = {{1, 2}, {3}};
    run.step(turns);
  }
  run.expect_same_when_replayed();
}

INSTANTIATE_TEST_SUITE_P(, DraftHead,
                         testing::ValuesIn(cases(test_models::with_draft_heads(),
                                                 InstructionSets::kBest)),
                         case_name);

}  // namespace
}  // namespace strait::drafts_test
