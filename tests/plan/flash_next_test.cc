// What Flash-Next's streams, indexers and n-gram table move.

#include <gmock/gmock.h>

#include <array>

#include "plan/ledger.h"
#include "plan/real_schedules.h"

namespace strait::flash_next_test {
namespace {

using testing::ElementsAre;

constexpr int kLongContext = 128 * 1024;
constexpr int64_t kMostTokens = 2048 + 3;      // the budget, and an open block
constexpr int64_t kKvBytes = 2 * 2 * 256 * 2;  // of a token in a layer
constexpr int64_t kBlockKeyBytes = 128 * 2;

constexpr StepShape kDecode{
    .short_sequences = 1, .short_rows = 1, .outputs = 1, .context = kLongContext};
constexpr StepShape kBatch{
    .short_sequences = 32, .short_rows = 38, .outputs = 38, .context = kLongContext};
constexpr StepShape kPrefill{
    .long_sequences = 1, .long_rows = 512, .outputs = 1, .context = kLongContext};
constexpr std::array kSteps = {kDecode, kBatch, kPrefill};

class FlashNextLedger : public RealSchedule {
 protected:
  void SetUp() override {
    Limits limits = kServingLimits;
    limits.context = config().context;
    limits.pages = limits.context / kPageTokens;
    schedule_ = make_schedule(record_model(config(), nullptr, DType::kBF16, limits.drafts),
                              {device(), limits, /*threads=*/4});
  }

  Schedule schedule_;
};

TEST_P(FlashNextLedger, MovesTheStreamsAsBf16) {
  for (const StepShape& shape : kSteps) {
    const std::vector<LedgerEntry> all = ending_in(make_ledger(schedule_, shape), "streams");
    EXPECT_EQ(all.size(), 1 + 1 + 2 * 48);  // opened, after the n-grams, and after each block
    for (const LedgerEntry& entry : all) {
      ASSERT_EQ(entry.dtype, DType::kBF16) << entry.name;
      ASSERT_THAT(entry.shape, ElementsAre(shape.rows(), 4 * 2560)) << entry.name;
      ASSERT_LE(entry.bytes_written, shape.rows() * 4 * 2560 * 2) << entry.name;
    }
  }
}

TEST_P(FlashNextLedger, ReadsOnlyTheBudgetOfALongContext) {
  for (const StepShape& shape : kSteps) {
    const std::vector<LedgerEntry> caches = ending_in(make_ledger(schedule_, shape), "attn.cache");
    EXPECT_EQ(caches.size(), 12);
    for (const LedgerEntry& cache : caches) {
      ASSERT_GE(cache.bytes_read, 2048 * kKvBytes) << cache.name;
      ASSERT_LE(cache.bytes_read, shape.rows() * kMostTokens * kKvBytes) << cache.name;
    }
  }
}

TEST_P(FlashNextLedger, ScoresOneKeyABlock) {
  const LedgerEntry keys = ending_in(make_ledger(schedule_, kDecode), "indexer.cache").at(0);
  EXPECT_EQ(keys.dtype, DType::kBF16);
  EXPECT_EQ(keys.bytes_read / kBlockKeyBytes, kLongContext / 4);
  const int64_t token_bytes = 12 * (kKvBytes + kBlockKeyBytes / 4) + sizeof(int32_t);
  EXPECT_EQ(page_bytes(schedule_.plan), kPageTokens * token_bytes);
}

TEST_P(FlashNextLedger, LeavesTheTableInItsFiles) {
  EXPECT_EQ(schedule_.memory.mapped, int64_t{320'001'536} * 160 * 2);
  for (const StepShape& shape : kSteps) {
    const LedgerEntry table =
        ending_in(make_ledger(schedule_, shape), "ngram_embedding.weight").at(0);
    EXPECT_EQ(table.kind, "mapped");
    EXPECT_EQ(table.bytes_read, shape.rows() * 2560 * 2);
  }
}

INSTANTIATE_TEST_SUITE_P(, FlashNextLedger,
                         RealSchedule::of({{"Qwen3.8-Flash-Next", models::qwen3_8_flash_next()}}),
                         RealSchedule::name);

TEST(FlashNext, RebuildsTheReleasedHashFromItsConfig) {
  const Plan plan =
      record_model(models::shallow(models::qwen3_8_flash_next()), nullptr, DType::kBF16, 0);
  const auto is_lookup = [](const Op& op) { return std::holds_alternative<op::EmbedNgrams>(op); };
  const NgramHash& hash =
      std::get<op::EmbedNgrams>(*std::ranges::find_if(plan.ops, is_lookup)).hash;
  EXPECT_THAT(hash.multipliers, ElementsAre(23703573157769, 20109073645365, 8052911324071));
  EXPECT_EQ(hash.head_sizes.front(), 20'000'003);
  EXPECT_EQ(hash.head_sizes.back(), 20'000'171);
  EXPECT_EQ(hash.head_offsets.at(2), 40'000'026);
}

}  // namespace
}  // namespace strait::flash_next_test
