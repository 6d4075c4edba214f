#include "engine/traffic.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>

namespace strait {
namespace {

constexpr int kRequests = 14;
constexpr int kLongestPrompt = 200;

class KnownDrafts : public DraftSource {
 public:
  KnownDrafts(std::vector<int32_t> sequence, int lie_period)
      : sequence_(std::move(sequence)), lie_period_(lie_period) {}

  int propose(std::span<const int32_t> tokens, std::span<int32_t> drafts) override {
    int count = 0;
    for (size_t at = tokens.size(); at < sequence_.size() && count < std::ssize(drafts); ++at) {
      const bool lie = random_bits(0, at) % lie_period_ == 0;
      drafts[count++] = lie ? static_cast<int32_t>(sequence_[at] == 0) : sequence_[at];
    }
    return count;
  }

 private:
  std::vector<int32_t> sequence_;
  int lie_period_;
};

void note(Outcome& outcome, const TokenEvent& event) {
  EXPECT_EQ(outcome.finish, Finish::kNotYet) << "an event came after the last";
  outcome.tokens.push_back(event.token);
  outcome.logprobs.push_back(event.logprob);
  outcome.finish = event.finish;
}

std::vector<int32_t> joined(std::vector<int32_t> front, const std::vector<int32_t>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

class Author {
 public:
  Author(uint32_t seed, int vocabulary, const EngineView& lone)
      : random_(seed), vocabulary_(vocabulary), lone_(lone) {}

  int pick(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return pick(1, count) == 1; }

  Played single() {
    Request request{.prompt = tokens(one_in(3) ? pick(2, 9) : pick(10, kLongestPrompt))};
    request.score = one_in(6);
    return complete(std::move(request));
  }

  // Repeats the whole last turn, the part that it promised to share, or any part.
  Played turn(const Played* last) {
    std::vector<int32_t> prompt;
    if (last != nullptr) {
      prompt = joined(last->request.prompt, last->outcome.tokens);
      if (one_in(2)) prompt.resize(last->request.shared_prefix);
      if (one_in(6)) prompt.resize(pick(0, static_cast<int>(prompt.size())));
      if (prompt.size() > kLongestPrompt) prompt.clear();
    }
    Request request{.prompt = joined(prompt, tokens(pick(prompt.empty() ? 1 : 0, 40))),
                    .conversation = true};
    request.shared_prefix = std::max(static_cast<int>(request.prompt.size()) - pick(0, 5), 0);
    return complete(std::move(request));
  }

 private:
  std::vector<int32_t> tokens(int count) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = pick(0, vocabulary_ - 1);
    return ids;
  }

  Played complete(Request request) {
    request.max_tokens = pick(1, request.conversation ? 24 : 80);
    request.end_tokens = tokens(pick(0, 4));
    if (one_in(2)) request.sampling = {.seed = random_(), .temperature = 0.8F, .top_k = 20};
    if (one_in(2)) {
      request.sampling.repetition_penalty = 1.25F;
      request.sampling.presence_penalty = 0.5F;
      request.sampling.frequency_penalty = 0.25F;
    }
    Request cold = request;
    cold.conversation = false;
    const Outcome alone = run_alone(lone_, cold);
    if (one_in(2)) {
      // These drafts run on past an end token.
      cold.end_tokens.clear();
      request.drafts = drafts_from(joined(cold.prompt, run_alone(lone_, cold).tokens), pick(2, 8));
    }
    return {std::move(request), alone};
  }

  std::mt19937 random_;
  int vocabulary_;
  const EngineView& lone_;
};

}  // namespace

Outcome run_alone(const EngineView& engine, Request request) {
  Outcome outcome;
  engine.add(std::move(request));
  while (!engine.scheduler.idle()) {
    for (const TokenEvent& event : engine.step()) note(outcome, event);
  }
  return outcome;
}

std::shared_ptr<DraftSource> drafts_from(std::vector<int32_t> sequence, int lie_period) {
  return std::make_shared<KnownDrafts>(std::move(sequence), lie_period);
}

Limits tight_limits(uint32_t seed) {
  constexpr std::array kRows{100, 13, 256, 5, 64, 9, 1};
  const int rows = kRows[seed % kRows.size()];
  const int sequences = std::min(rows, 3 + static_cast<int>(seed % 3));
  return {.rows = rows,
          .sequences = sequences,
          .outputs = std::min(rows, 12),
          .drafts = seed % 4 == 0 ? kMaxShortRows - 1 : 3,
          .context = kTrafficContext,
          .pages = pages_for(kTrafficContext) + static_cast<int>(seed % 5),
          .slots = sequences + 1};
}

Limits lone_limits() {
  return {.rows = kTrafficContext,
          .outputs = kTrafficContext,
          .context = kTrafficContext,
          .pages = pages_for(kTrafficContext)};
}

std::vector<Played> play_traffic(uint32_t seed, int vocabulary, const EngineView& engine,
                                 const EngineView& lone) {
  Author author(seed, vocabulary, lone);
  std::map<RequestId, Played> sent;
  const Played* last_turn = nullptr;
  const auto is_over = [](const Played& played) {
    return played.cancelled || played.outcome.finish != Finish::kNotYet;
  };
  while (sent.size() < kRequests || !engine.scheduler.idle()) {
    const bool turn_due = last_turn == nullptr || is_over(*last_turn);
    if (sent.size() < kRequests && (turn_due || author.one_in(12))) {
      Played played = turn_due ? author.turn(last_turn) : author.single();
      const RequestId id = engine.add(played.request);
      sent[id] = std::move(played);
      if (turn_due) last_turn = &sent[id];
    }
    if (author.one_in(25)) {
      auto& [id, victim] = *std::next(sent.begin(), author.pick(0, std::ssize(sent) - 1));
      engine.cancel(id);
      victim.cancelled = victim.outcome.finish == Finish::kNotYet;
    }
    for (const TokenEvent& event : engine.step()) {
      Played& played = sent.at(event.request);
      EXPECT_FALSE(played.cancelled) << "an event came after the cancellation";
      note(played.outcome, event);
    }
  }
  std::vector<Played> all;
  all.reserve(sent.size());
  for (auto& [id, played] : sent) all.push_back(std::move(played));
  return all;
}

void expect_tokens_of_lone_runs(const std::vector<Played>& all) {
  for (const Played& played : all) {
    std::vector<int32_t> expected = played.alone.tokens;
    if (played.cancelled) expected.resize(played.outcome.tokens.size());
    SCOPED_TRACE(testing::Message()
                 << "prompt of " << played.request.prompt.size() << ", score "
                 << played.request.score << ", conversation " << played.request.conversation
                 << ", drafts " << (played.request.drafts != nullptr));
    ASSERT_EQ(played.outcome.tokens.size(), expected.size());
    ASSERT_EQ(played.outcome.tokens, expected);
    EXPECT_EQ(played.outcome.finish, played.cancelled ? Finish::kNotYet : played.alone.finish);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(played.outcome.logprobs[i], played.alone.logprobs[i], 1e-3);
    }
  }
}

void Coverage::add(const SchedulerCounts& counts) {
  total_.reused_tokens += counts.reused_tokens;
  total_.preemptions += counts.preemptions;
  total_.drafts += counts.drafts;
  total_.accepted_drafts += counts.accepted_drafts;
}

void Coverage::expect_every_path() const {
  EXPECT_GT(total_.reused_tokens, 0);
  EXPECT_GT(total_.preemptions, 0);
  EXPECT_GT(total_.accepted_drafts, 0);
  EXPECT_GT(total_.drafts, total_.accepted_drafts);
}

}  // namespace strait
