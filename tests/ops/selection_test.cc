// The indexer's choice of blocks, on scores that are exact however a kernel sums them.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "backend/backend.h"
#include "base/random.h"
#include "ops/cases.h"
#include "plan/recorder.h"
#include "support/script.h"

namespace strait {
namespace {

constexpr int kVocabulary = 64;
constexpr int kHeads = 4;
constexpr int kSize = 128;
constexpr int kBlock = 4;
constexpr int kHidden = (kHeads + 1) * kSize;

// What the scores of a row are like. Tokens take the kinds in turn.
enum Kind : uint8_t { kTied, kZero, kClustered, kSpread, kKinds };

// A token's embedding is its query heads and then its key, all small integers. Every key starts
// with the same large number, and the second is the only other that is not -1, 0 or 1.
float embedding(int token, int head, int i) {
  const uint64_t bits = random_bits(token, head * kSize + i);
  const auto up_to = [&](int most) { return static_cast<int>(bits % (2 * most + 1)) - most; };
  if (head == kHeads) return i == 0 ? 256 : up_to(i == 1 ? 60 : 1);
  switch (token % kKinds) {
    case kTied:
      return i == kSize - 1 - head ? 1 : 0;
    case kZero:
      return i == 0 ? -1 : 0;
    case kClustered:
      return i == 0 ? 512 : i % 16 == 2 ? up_to(1) : 0;
    default:
      return i == 0 ? 0 : up_to(7);
  }
}

// One sparse attention layer whose indexer gets the embedding unchanged. Its other weights are 0.
Plan record_indexer(DType dtype, int chosen) {
  constexpr int kHeadSize = 32;
  const auto linear = [](const char* name, int rows, int columns = kHidden) {
    return Linear{name, {.name = name, .rows = rows, .columns = columns}};
  };
  Weight table{.name = "table", .rows = kVocabulary, .columns = kHidden};
  for (int i = 0; i < kVocabulary * kHidden; ++i) {
    table.computed.push_back(embedding(i / kHidden, i % kHidden / kSize, i % kSize));
  }
  const RotarySpec still{std::vector<float>(8)};

  Recorder ops(dtype, /*max_drafts=*/0);
  const Act x = ops.embed("embeddings", table);
  const std::vector<Act> in = ops.project_merged(
      x, {linear("indexer.q", kHeads * kSize), linear("indexer.k", kSize), linear("q", kHeadSize),
          linear("k", kHeadSize), linear("v", kHeadSize)});
  const Act queries = ops.rotate("indexer.q_rotated", in[0], kSize, {}, still);
  const Act pooled = ops.pool_keys("indexer.pooled", in[1], kBlock);
  const Act keys = ops.rotate("indexer.k_rotated", pooled, kSize, {}, still, kBlock - 1);
  const BlockChoice choice = ops.select_blocks("blocks", queries, keys, kBlock, chosen);
  const Act q = ops.rotate("q_rotated", in[2], kHeadSize, {}, still);
  const Act k = ops.rotate("k_rotated", in[3], kHeadSize, {}, still);
  const Act core = ops.attend("core", q, k, in[4], kHeadSize, {}, choice);
  const Act sum = ops.add("sum", x, ops.project(core, linear("out", kHidden, kHeadSize)));
  const Act normed = ops.norm("normed", ops.select_outputs("outputs", sum),
                              {{.name = "norm", .columns = kHidden}, 1, 1e-6F});
  const Wide logits = ops.logits(normed, linear("head", kVocabulary).matrix);
  ops.sample(logits);
  Plan plan = std::move(ops).finish();

  Weight& merged = plan.weights[std::get<op::Project>(plan.ops[1]).segments[0].matrix];
  merged.computed.resize(merged.rows * kHidden);
  for (int i = 0; i < kHidden; ++i) merged.computed[i * kHidden + i] = 1;
  return plan;
}

// A block's key is linear in its tokens' keys, so a table by tokens gives every score.
class HostIndexer {
 public:
  HostIndexer() : products_(kVocabulary * kVocabulary) {
    for (int pair = 0; pair < std::ssize(products_); ++pair) {
      for (int i = 0; i < kHeads * kSize; ++i) {
        products_[pair][i / kSize] +=
            static_cast<int>(embedding(pair / kVocabulary, i / kSize, i % kSize) *
                             embedding(pair % kVocabulary, kHeads, i % kSize));
      }
    }
  }

  // For the row of the last token.
  std::vector<int> choose(std::span<const int32_t> tokens, size_t chosen) const {
    std::vector<std::pair<int, int>> ranked(tokens.size() / kBlock);
    for (int block = 0; block < std::ssize(ranked); ++block) {
      ranked[block] = {-score(tokens.back(), tokens.subspan(block * kBlock, kBlock)), block};
    }
    const auto end = ranked.begin() + static_cast<ptrdiff_t>(std::min(chosen, ranked.size()));
    std::nth_element(ranked.begin(), end, ranked.end());
    std::vector<int> blocks;
    for (const auto& [negated, block] : std::span(ranked.begin(), end)) blocks.push_back(block);
    std::sort(blocks.begin(), blocks.end());
    blocks.resize(chosen, op::SelectBlocks::kNoBlock);
    return blocks;
  }

 private:
  // kBlock times the op's.
  int score(int query, std::span<const int32_t> block) const {
    int score = 0;
    for (int head = 0; head < kHeads; ++head) {
      int product = 0;
      for (const int32_t token : block) product += products_[query * kVocabulary + token][head];
      score += std::max(product, 0);
    }
    return score;
  }

  std::vector<std::array<int, kHeads>> products_;  // by the query's token, then the key's
};

class Selection : public DeviceTest {
 protected:
  // Prefills a sequence to nearly `context` tokens, beside a short one, and decodes after each
  // chunk. Of a chunk's rows it checks one in `sample`.
  void check(int context, int chunk, int sample) {
    const Limits limits{.rows = chunk + kMaxShortRows,
                        .sequences = 2,
                        .outputs = 2,
                        .context = context,
                        .pages = 2 * context / kPageTokens,
                        .slots = 2};
    const Schedule schedule = make_schedule(record(0), {device(), limits, 3, Keep::kRoutes});
    const auto blocks =
        static_cast<ValueId>(std::ranges::find(schedule.plan.values, "blocks", &Value::name) -
                             schedule.plan.values.begin());
    const int64_t chosen = schedule.plan.values[blocks].width;
    const std::unique_ptr<Backend> backend = make_backend(schedule, nullptr);
    backend->poison(/*cache_too=*/true);
    Script script(limits, kVocabulary);
    const HostIndexer host;
    std::array<std::vector<int32_t>, 2> histories;

    const auto run = [&](const std::vector<Turn>& turns) {
      const Step step = script.write(turns);
      backend->submit(step);
      backend->collect();
      const std::vector<float> lists = read_value(*backend, schedule, shape_of(step), blocks);
      for (const Sequence& sequence : step.sequences) {
        std::vector<int32_t>& history = histories[sequence.slot];
        for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
          history.push_back(step.tokens[row]);
          if (HasFailure() || (sequence.rows > kMaxShortRows && history.size() % sample != 0))
            continue;
          const std::vector<int> want = host.choose(history, chosen);
          const auto [want_at, got_at] =
              std::mismatch(want.begin(), want.end(), &lists[row * chosen]);
          if (want_at == want.end()) continue;
          ADD_FAILURE() << fmt::format(
              "position {} of slot {}, among {} rows, with scores of kind {}: entry {} is {}, want "
              "{}",
              history.size() - 1, sequence.slot, sequence.rows, history.back() % kKinds,
              want_at - want.begin(), *got_at, *want_at);
        }
      }
    };
    while (script.length(0) + chunk + kKinds + kMaxShortRows <= context) {
      run({{.rows = chunk}, {.slot = 1, .rows = kMaxShortRows}});
      for (int kind = 0; kind < kKinds; ++kind) {
        run({{.tokens = {script.pick(0, kVocabulary / kKinds - 1) * kKinds + kind}}});
      }
      run({{.slot = 1}, {.rows = kMaxShortRows - 1}});
    }
  }
};

TestModel indexer(int chosen, std::optional<Device> only_on) {
  return {"flash_indexer", [=](DType dtype, int) { return record_indexer(dtype, chosen); },
          only_on};
}

TEST_P(Selection, IsExact) { check(/*context=*/1280, /*chunk=*/302, /*sample=*/1); }

class LongSelection : public Selection {};

TEST_P(LongSelection, IsExact) { check(/*context=*/131072, /*chunk=*/2036, /*sample=*/101); }

INSTANTIATE_TEST_SUITE_P(, Selection,
                         testing::ValuesIn(cases({indexer(37, {})}, InstructionSets::kAll)),
                         case_name);
INSTANTIATE_TEST_SUITE_P(, LongSelection,
                         testing::ValuesIn(cases({indexer(512, Device::kCuda)},
                                                 InstructionSets::kBest)),
                         case_name);

}  // namespace
}  // namespace strait
