// Every kernel at many shapes, through one step of each kind.

#include "ops/checked_run.h"
#include "ops/test_models.h"

namespace strait::shapes_test {
namespace {

constexpr Limits kLimits{.rows = 160,
                         .sequences = 10,
                         .outputs = 24,
                         .drafts = 2,
                         .context = 192,
                         .pages = 20,
                         .slots = 10};

using Shapes = DeviceTest;

TEST_P(Shapes, MatchTheReference) {
  CheckedRun run(record(kLimits.drafts), device(), kLimits);
  run.step({{.slot = 2, .rows = 3}});
  run.step({{.slot = 2}});
  run.step({{.slot = 0, .rows = 67, .outputs = 10}, {.slot = 1, .rows = 9}});
  run.step({{.slot = 0}});
  run.step({{.slot = 1, .rows = 4}, {.slot = 0, .rows = 3, .drafts = 2}, {.slot = 2}});
  run.step({{.slot = 0},
            {.slot = 3, .rows = 2, .outputs = 0},
            {.slot = 1, .rows = 18, .saves = {{5, 4}}}});
  run.script().hand_over(1, 4);
  std::vector<Turn> decodes(kLimits.sequences);
  for (int slot = 0; slot < kLimits.sequences; ++slot) decodes[slot].slot = slot;
  run.step(decodes);

  // A GPU's kernels for many rows have large tiles, and its machine has cores for the reference.
  if (device() == Device::kCuda) {
    run.step({{.slot = 4, .rows = 141, .outputs = 17}, {.slot = 0, .rows = 19}});
    run.step({{.slot = 4, .rows = 8, .outputs = 8}});
  }
  run.expect_same_when_replayed();
}

using LongPrompts = DeviceTest;

// An odd count of tiles of rows, the last of them short, and then an even one.
TEST_P(LongPrompts, MatchTheReference) {
  CheckedRun run(record(0), device(), {.rows = 600, .context = 1024, .pages = 16});
  run.step({{.rows = 530}});
  run.step({{.rows = 400}});
  run.step({{.rows = 40}});
  run.step({{.rows = 3}});
  run.expect_same_when_replayed();
}

using SecondModels = DeviceTest;

// Only the first model on a card may have blocks wait, so the second takes other launches.
TEST_P(SecondModels, MatchTheReference) {
  const CheckedRun first(record(kLimits.drafts), device(), kLimits);
  CheckedRun second(record(kLimits.drafts), device(), kLimits);
  second.step({{.rows = 40}});
  second.step({{.rows = 3}});
  second.expect_same_when_replayed();
}

using RefilledRings = DeviceTest;

// A stage that is refilled while a load from it still waits spoils a few sums, and only now and
// then. memcheck delays loads enough to make that about one step in a hundred.
TEST_P(RefilledRings, GiveTheSameBitsEveryTime) {
  CheckedRun run(record(kLimits.drafts), device(), kLimits);
  run.step({{.rows = 8, .outputs = 8}});
  run.expect_same_when_replayed(/*laps=*/600);
}

INSTANTIATE_TEST_SUITE_P(, RefilledRings,
                         testing::ValuesIn(cases(test_models::with_busy_rings(),
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, SecondModels,
                         testing::ValuesIn(cases(test_models::with_waiting_blocks(),
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, LongPrompts,
                         testing::ValuesIn(cases(test_models::wide_fp8(), InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Small, Shapes,
                         testing::ValuesIn(cases(test_models::small(), InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Formats, Shapes,
                         testing::ValuesIn(cases(test_models::each_format(),
                                                 InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(MixedFormats, Shapes,
                         testing::ValuesIn(cases(test_models::mixed_formats(),
                                                 InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(StreamFormats, Shapes,
                         testing::ValuesIn(cases(test_models::flash_formats(),
                                                 InstructionSets::kBest)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Caches, Shapes,
                         testing::ValuesIn(cases(test_models::other_caches(),
                                                 InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(Real, Shapes,
                         testing::ValuesIn(cases(test_models::real_widths(),
                                                 InstructionSets::kBest)),
                         case_name);

}  // namespace
}  // namespace strait::shapes_test
