// Every kind of step, on small models.

#include <algorithm>
#include <cmath>
#include <map>

#include "ops/checked_run.h"
#include "ops/test_models.h"

namespace strait {
namespace {

Limits limits(int drafts) {
  return {.rows = 420,
          .sequences = 70,
          .outputs = 140,
          .drafts = drafts,
          .context = 1024,
          .pages = 160,
          .slots = 72};
}

// So hot that the noise alone decides: a seed gives the same tokens however the kernels round.
constexpr Sampling kByNoise{.seed = 11, .temperature = 1e6F};

// `turn` in each of the first `count` slots.
std::vector<Turn> in_slots(int count, const Turn& turn) {
  std::vector<Turn> turns(count, turn);
  for (int slot = 0; slot < count; ++slot) turns[slot].slot = slot;
  return turns;
}

class Steps : public DeviceTest {
 protected:
  CheckedRun start(int drafts = 0) const { return {record(drafts), device(), limits(drafts)}; }
};

// What kByNoise draws from positions 0 to `count` - 1.
std::vector<int32_t> learn_draws(CheckedRun& run, int slot, int count) {
  return run.step({{.slot = slot, .rows = count, .outputs = count, .sampling = kByNoise}}).tokens;
}

// A turn whose first `right` drafts are what will be drawn, as are those after the wrong one.
Turn draft(Script& script, const std::vector<int32_t>& draws, Turn turn, int right) {
  const auto first = draws.begin() + script.length(turn.slot) - 1;
  turn.tokens.assign(first, first + turn.rows);
  if (right < turn.drafts) {
    int32_t& wrong = turn.tokens[turn.rows - turn.drafts + right];
    wrong = wrong == 0 ? 1 : wrong - 1;
  }
  turn.sampling = kByNoise;
  return turn;
}

TEST_P(Steps, OfFewRows) {
  CheckedRun run = start();
  // Twice over, which takes the first sequence across a page.
  for (int round = 0; round < 2 * kMaxShortRows; ++round) {
    const int rows = round % kMaxShortRows + 1;
    run.step({{.rows = rows, .outputs = round < kMaxShortRows ? 1 : rows}});
  }
  for (int sequences = 2; sequences <= kMaxShortRows; ++sequences)
    run.step(in_slots(sequences, {}));
  run.step(
      {{.slot = 5, .rows = 3, .outputs = 0}, {.slot = 0, .rows = 2, .outputs = 2}, {.slot = 3}});
  run.step({{.slot = 3, .rows = 5}, {.slot = 5, .rows = 3, .outputs = 0}});
  run.expect_same_when_replayed();
}

// A back end may leave rows pending, and whatever comes next must take in any count of them.
TEST_P(Steps, AfterEveryCountOfPendingRows) {
  CheckedRun run = start();
  constexpr int kSlots = kPendingRows + 2;
  for (const Turn& next : {Turn{.rows = 12}, Turn{.rows = 3, .saves = {{2, kSlots}}}}) {
    run.step(in_slots(kSlots, {.rows = 9, .restart = true}));
    for (int count = kSlots - 1; count > 0; --count) run.step(in_slots(count, {}));
    for (int slot = 0; slot < kSlots; ++slot) {
      Turn turn = next;
      turn.slot = slot;
      run.step({turn});
      if (turn.saves.empty()) continue;
      run.script().hand_over(slot, kSlots);
      run.step({{.slot = kSlots}});
    }
  }
  run.expect_same_when_replayed();
}

TEST_P(Steps, OfManyDecodingSequences) {
  CheckedRun run = start();
  run.step({{.slot = 0, .rows = 130}, {.slot = 7, .rows = 61}, {.slot = 40, .rows = 20}});
  // Sizes recur with other contents, and shrink within what may be one captured graph.
  for (const int sequences : {9, 9, 16, 12, 17, 33, 70, 65, 70, 64, 10}) {
    std::vector<Turn> turns = in_slots(sequences, {});
    std::ranges::rotate(turns, turns.begin() + run.script().pick(0, sequences - 1));
    turns[1].outputs = run.script().pick(0, 1);
    run.step(turns);
  }
  run.step(in_slots(9, {.rows = kMaxShortRows, .outputs = 2}));
  run.step(in_slots(2, {.rows = 5}));
  run.step(in_slots(35, {.rows = 2}));
  run.expect_same_when_replayed();
}

TEST_P(Steps, OfRaggedPrompts) {
  CheckedRun run = start();
  std::vector<int> lengths = {1, 9, 63, 64, 65, 200};
  // The second round goes on from where the first ended, in the middle of chunks and pages.
  for (int round = 0; round < 2; ++round) {
    std::vector<Turn> turns = in_slots(6, {});
    for (Turn& turn : turns) turn.rows = lengths[turn.slot];
    turns[2].outputs = turns[2].rows;
    run.step(turns);
    std::ranges::reverse(lengths);
  }
  run.step(in_slots(6, {}));
  run.step({{.slot = 6, .rows = 9}});
  run.step({{.slot = 6, .rows = 128}});
  run.expect_same_when_replayed();
}

TEST_P(Steps, WithoutOutputs) {
  CheckedRun run = start();
  for (const int rows : {70, 1, 5, 12}) run.step({{.rows = rows, .outputs = 0}});
  run.step(in_slots(11, {.outputs = 0}));
  run.step(in_slots(11, {}));
  run.expect_same_when_replayed();
}

TEST_P(Steps, ThatReuseASlot) {
  CheckedRun run = start(2);
  run.step(in_slots(3, {.rows = 70}));
  // Fewer rows than the convolution has taps, and drafts that are still pending, must leave no
  // trace.
  for (const int rows : {1, 2, 20}) {
    run.step(in_slots(3, {.rows = 3, .drafts = 2}));
    run.step(in_slots(3, {.rows = rows, .restart = true}));
    run.step(in_slots(3, {}));
  }
  run.expect_same_when_replayed();
}

TEST_P(Steps, WithEveryCountOfAcceptedDrafts) {
  for (const int drafts : {1, 3, kMaxDrafts}) {
    CheckedRun run = start(drafts);
    const std::vector<int32_t> draws = learn_draws(run, 3, 140);
    run.step(in_slots(3, {.rows = 45}));
    const Turn guess{.rows = drafts + 1, .drafts = drafts};
    for (int right = drafts; right >= 0; --right) {
      EXPECT_EQ(run.step({draft(run.script(), draws, guess, right)}).accepted.at(0), right);
    }
    // Beside other sequences, a long one among them, and behind more committed rows.
    for (int right = 0; right <= drafts; ++right) {
      const Turn full{.slot = 1, .rows = kMaxShortRows, .drafts = drafts};
      const StepResult result = run.step({draft(run.script(), draws, guess, right),
                                          draft(run.script(), draws, full, drafts - right),
                                          {.slot = 2, .rows = right % 2 == 0 ? 1 : 10}});
      EXPECT_EQ(result.accepted, (std::vector<int32_t>{right, drafts - right, 0}));
    }
    // A stop among accepted drafts takes the rest back.
    run.step({draft(run.script(), draws, guess, drafts)});
    run.script().rewind(0, (drafts + 1) / 2);
    run.step(in_slots(2, {}));
    run.step(in_slots(2, {.rows = 10}));
    run.expect_same_when_replayed();
  }
}

// The prefix cache does this whenever a turn goes on from a reply that ended in a round.
TEST_P(Steps, ThatAreLongRightAfterDrafts) {
  CheckedRun run = start(kMaxDrafts);
  const std::vector<int32_t> draws = learn_draws(run, 3, 80);
  const Turn guess{.rows = kMaxShortRows, .drafts = kMaxDrafts};
  for (int right = 0; right <= kMaxDrafts; ++right) {
    run.step({{.rows = 66, .restart = true}});
    EXPECT_EQ(run.step({draft(run.script(), draws, guess, right)}).accepted.at(0), right);
    // One copy takes back some of the accepted drafts, as after a stop string.
    run.script().fork(0, 0, 1);
    run.script().rewind(1, right / 2);
    run.step({{.slot = 0, .rows = 9, .follow = true}, {.slot = 1, .rows = 12, .saves = {{1, 2}}}});
    run.script().fork(1, 2, 4);
    run.step({{.slot = 0}, {.slot = 1}, {.slot = 4}});
  }
  run.expect_same_when_replayed();
}

TEST_P(Steps, ThatSaveTheState) {
  CheckedRun run = start(2);
  struct Case {
    int before, rows, after;
  };
  for (const auto [before, rows, after] : std::vector<Case>{{0, 1, 1},
                                                            {0, 7, 2},
                                                            {5, 8, 1},
                                                            {5, 3, 3},
                                                            {0, 20, 1},
                                                            {3, 70, 2},
                                                            {3, 70, 64},
                                                            {0, 140, 77},
                                                            {9, 65, 65}}) {
    if (before > 0) run.step({{.rows = before, .restart = true}});
    run.step({{.rows = rows, .restart = before == 0, .saves = {{after, 1}}}});
    run.step({{.slot = 0}});
    run.script().hand_over(0, 1);
    run.step({{.slot = 1, .rows = after % 2 == 0 ? 11 : 2}});
  }

  // Behind accepted drafts and before new ones, in a step where a long sequence saves too.
  const std::vector<int32_t> draws = learn_draws(run, 2, 30);
  run.step({{.slot = 3, .rows = 10}});
  run.step({draft(run.script(), draws, {.slot = 3, .rows = 3, .drafts = 2}, 2)});
  run.step({draft(run.script(), draws, {.slot = 3, .rows = 5, .drafts = 2, .saves = {{2, 4}}}, 1),
            {.slot = 2, .rows = 15, .saves = {{7, 5}}}});
  run.step({{.slot = 2}, {.slot = 3}});
  run.script().hand_over(3, 4);
  run.script().hand_over(2, 5);
  run.step({{.slot = 4, .rows = 9}, {.slot = 5}});
  run.expect_same_when_replayed();
}

TEST_P(Steps, ThatForkFromSeveralSavedStates) {
  CheckedRun run = start(2);
  run.step({{.rows = 5, .saves = {{1, 1}, {4, 2}, {5, 3}}}, {.slot = 30, .rows = 12}});
  run.step(
      {{.rows = 140, .saves = {{2, 4}, {59, 5}, {60, 6}, {123, 7}, {138, 8}, {139, 9}, {140, 10}}},
       {.slot = 30, .rows = 9, .saves = {{3, 31}}}});
  // A state outlasts its forks, so the second round finds what the first did.
  for (const int rows : {1, 20}) {
    std::vector<Turn> turns = {{.slot = 0}, {.slot = 32, .rows = rows}};
    run.script().fork(30, 31, 32);
    for (int saved = 1; saved <= 10; ++saved) {
      run.script().fork(0, saved, 10 + saved);
      turns.push_back({.slot = 10 + saved, .rows = rows});
    }
    run.step(turns);
  }
  // A running sequence can be copied too, with its pending drafts and its last token.
  const std::vector<int32_t> draws = learn_draws(run, 33, 40);
  run.step({draft(run.script(), draws, {.slot = 30, .rows = 3, .drafts = 2}, 1)});
  run.script().fork(30, 30, 34);
  run.step({{.slot = 34, .follow = true}, {.slot = 30}});
  run.expect_same_when_replayed();
}

TEST_P(Steps, QueuedBeforeTheLastResultIsKnown) {
  CheckedRun run = start(3);
  const std::vector<int32_t> draws = learn_draws(run, 12, 100);
  run.step(in_slots(3, {.rows = 60}));
  for (int i = 0; i < 6; ++i) run.step({{.follow = true}});
  for (const int right : {3, 0, 2, 1}) {
    run.step(
        {draft(run.script(), draws, {.slot = 1, .rows = 4, .drafts = 3, .follow = true}, right),
         {.slot = 2, .follow = true}});
  }
  run.step(in_slots(12, {}));
  for (int i = 0; i < 2; ++i) run.step(in_slots(12, {.follow = true}));
  run.step({{.slot = 1, .follow = true}, {.slot = 0, .rows = 70, .follow = true}});
  run.step(in_slots(2, {.follow = true}));
  run.expect_same_when_replayed();
}

// Any valid turn for a slot. `last` is its turn before, if it has had one.
Turn random_turn(Script& script, const std::vector<int32_t>& draws, int slot, const Turn* last) {
  Turn turn{.slot = slot, .restart = script.length(slot) > 120 || script.pick(0, 9) == 0};
  const bool goes_on = last != nullptr && !turn.restart;
  const bool is_short = script.pick(0, 3) > 0;
  turn.rows = is_short ? script.pick(1, kMaxShortRows) : script.pick(kMaxShortRows + 1, 70);
  turn.outputs = script.pick(0, std::min(turn.rows, 3));
  turn.follow = goes_on && last->outputs > 0 && script.pick(0, 1) == 0;
  if (!goes_on || !is_short || script.pick(0, 1) == 0) return turn;
  turn.drafts = script.pick(0, std::min(turn.rows - 1, 4));
  return draft(script, draws, turn, script.pick(0, turn.drafts));
}

class RandomSteps : public Steps {};

TEST_P(RandomSteps, MatchTheReference) {
  constexpr int kSlots = 5;
  CheckedRun run = start(4);
  Script& script = run.script();
  const std::vector<int32_t> draws = learn_draws(run, kSlots, 130);
  std::map<int, Turn> last;
  for (int step = 0; step < 25; ++step) {
    std::vector<Turn> turns;
    const int first = script.pick(0, kSlots - 1);
    for (int i = script.pick(1, kSlots); i > 0; --i) {
      const int slot = (first + i) % kSlots;
      turns.push_back(
          random_turn(script, draws, slot, last.contains(slot) ? &last[slot] : nullptr));
      last[slot] = turns.back();
    }
    run.step(turns);
  }
  run.expect_same_when_replayed();
}

using LongContext = DeviceTest;

TEST_P(LongContext, MatchesTheReference) {
  CheckedRun run(
      record(0), device(),
      {.rows = 2100, .sequences = 12, .outputs = 12, .context = 4096, .pages = 70, .slots = 12});
  run.step({{.rows = 2077}});
  run.step({{.slot = 0}});
  run.step({{.rows = 1030}, {.slot = 1, .rows = 70}});
  run.step({{.rows = 7, .outputs = 7}, {.slot = 1}});
  run.step(in_slots(12, {}));
  run.expect_same_when_replayed();
}

using CrowdedAttention = DeviceTest;

// The sequences' key heads outnumber a GPU's multiprocessors, and the long context is still split.
TEST_P(CrowdedAttention, MatchesTheReference) {
  CheckedRun run(record(0), device(), limits(0));
  run.step({{.rows = 400}});
  run.step({{.slot = 1, .rows = 130}, {.slot = 2, .rows = 63}});
  run.step(in_slots(40, {}));
  run.step(in_slots(40, {.rows = 3}));
  run.expect_same_when_replayed();
}

// With fewer of them a block has three stages, and here enough pages to go round those.
TEST_P(CrowdedAttention, OfLongForksMatchesTheReference) {
  CheckedRun run(record(0), device(), limits(0));
  run.step({{.rows = 400}});
  for (int slot = 1; slot < 20; ++slot) run.script().fork(0, 0, slot);
  run.step(in_slots(20, {}));
  run.step(in_slots(10, {.rows = 3}));
  run.expect_same_when_replayed();
}

// Widens the first GDN's decay gates, so that most rows forget nothing and some forget all. Gives
// the gates' value.
ValueId make_decays_abrupt(Plan& plan) {
  const auto is_gates = [](const Op& op) { return std::holds_alternative<op::DecayGates>(op); };
  const auto gates = std::get<op::DecayGates>(*std::ranges::find_if(plan.ops, is_gates));
  const auto makes_a = [&](const Op& op) {
    const auto* project = std::get_if<op::Project>(&op);
    return project != nullptr && project->outs.back() == gates.a;
  };
  const auto project = std::get<op::Project>(*std::ranges::find_if(plan.ops, makes_a));
  Weight& matrix = plan.weights[project.segments.back().matrix];
  const DummyGenerator usual = dummy_generator(matrix);
  const int64_t heads = plan.values[gates.a].width;
  for (int64_t i = 0; i < int64_t{matrix.rows} * matrix.columns; ++i)
    matrix.computed.push_back(usual(i) *
                              (i / matrix.columns < matrix.rows - heads ? 1.0F : 150.0F));
  plan.weights[gates.a_log].computed.assign(heads, 0);
  plan.weights[gates.dt_bias].computed.assign(heads, -100);
  return gates.out;
}

using AbruptDecays = DeviceTest;

// A chunk that divided by its running product of decays would give NaN here.
TEST_P(AbruptDecays, MayBeZeroInsideAChunk) {
  Plan plan = record(0);
  const ValueId gates = make_decays_abrupt(plan);
  CheckedRun run(plan, device(), limits(0));
  Turn prompt{.rows = 5 * kChunkRows + 7};
  for (int row = 0; row < prompt.rows; ++row)
    prompt.tokens.push_back(run.script().pick(0, plan.vocabulary - 1));

  int zeros_between_ones = 0;
  const auto count_zeros = [&](ValueId id, reference::Table& table) {
    if (id != gates) return;
    const auto decay = [&](int row) { return std::exp(table[row][0]); };
    for (int row = 1; row + 1 < prompt.rows; ++row)
      zeros_between_ones += decay(row - 1) == 1 && decay(row) == 0 && decay(row + 1) == 1 ? 1 : 0;
  };
  reference::Reference(plan, nullptr)
      .forward(Script(limits(0), plan.vocabulary).write({prompt}), plan.ops, count_zeros);
  ASSERT_GE(zeros_between_ones, 5);

  run.step({prompt});
  // Some of these rows leave a zero pending.
  for (int i = 0; i < 6; ++i) run.step({{.rows = 3}});
  run.step({{.rows = 70}});
  run.expect_same_when_replayed();
}

INSTANTIATE_TEST_SUITE_P(, AbruptDecays,
                         testing::ValuesIn(cases({test_models::tiny(), test_models::narrow()},
                                                 InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, Steps,
                         testing::ValuesIn(cases({test_models::tiny(), test_models::narrow(),
                                                  test_models::odd(), test_models::flash(),
                                                  test_models::flash_odd()},
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, RandomSteps,
                         testing::ValuesIn(cases({test_models::tiny(), test_models::narrow(),
                                                  test_models::odd()},
                                                 InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Caches, RandomSteps,
                         testing::ValuesIn(cases(test_models::other_caches(),
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, LongContext,
                         testing::ValuesIn(cases({test_models::narrow()}, InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, CrowdedAttention,
                         testing::ValuesIn(cases(test_models::with_four_key_heads(),
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Sparse, RandomSteps,
                         testing::ValuesIn(cases(test_models::flash_variants(),
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Sparse, LongContext,
                         testing::ValuesIn(cases(test_models::flash_long(),
                                                 InstructionSets::kBest)),
                         case_name);

}  // namespace
}  // namespace strait
