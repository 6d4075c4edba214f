#include "engine/traffic.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace strait {
namespace {

constexpr int kRequests = 14;
constexpr int kLongestPrompt = 200;
constexpr uint32_t kFirstCrowdedSeed = 1000;

// How many requests are kept in the engine while more are to come.
int crowd_of(uint32_t seed) { return seed >= kFirstCrowdedSeed ? 11 : 0; }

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

class TestFilter : public TokenFilter {
 public:
  TestFilter(int free, int fails_at) : free_(free), fails_at_(fails_at) {}

  int free_tokens() const override { return std::max(free_ - seen_, 0); }

  void restrict(std::span<uint32_t> mask) override {
    EXPECT_EQ(free_tokens(), 0) << "a mask was made for nothing";
    if (seen_ == fails_at_) throw std::runtime_error("the filter is stuck");
    for (size_t token = 0; token < 32 * mask.size(); ++token) {
      if (token % 3 != hash_ % 3) mask[token / 32] &= ~(1U << token % 32);
    }
  }

  void accept(int32_t token) override {
    EXPECT_TRUE(free_tokens() > 0 || token % 3U == hash_ % 3) << "the mask was not applied";
    hash_ = random_bits(hash_, token);
    ++seen_;
  }

  void mark() override { marked_ = {seen_, hash_}; }
  void rewind() override { std::tie(seen_, hash_) = marked_; }

 private:
  int free_;
  int fails_at_;
  int seen_ = 0;
  uint64_t hash_ = 0;
  std::pair<int, uint64_t> marked_;
};

void note(Outcome& outcome, const TokenEvent& event) {
  EXPECT_GE(outcome.cached_tokens, 0) << "an event came before the start";
  EXPECT_EQ(outcome.finish, Finish::kNotYet) << "an event came after the last";
  outcome.finish = event.finish;
  if (event.finish == Finish::kFilterFailed) return;
  outcome.tokens.push_back(event.token);
  outcome.logprobs.push_back(event.logprob);
  outcome.of_prompt += event.of_prompt ? 1 : 0;
  for (const TokenLogprob& likely : event.top) outcome.top_logprobs.push_back(likely.logprob);
  const auto likelier = std::ranges::count_if(
      event.top, [&](const TokenLogprob& likely) { return likely.logprob > event.logprob; });
  EXPECT_TRUE(event.top.empty() ? event.rank == 0 : event.rank > likelier);
}

// The prompt, and the reply that it got alone.
std::vector<int32_t> whole_text(const Played& played) {
  const std::vector<int32_t>& tokens = played.alone.tokens;
  return joined(played.request.prompt, {tokens.begin() + played.alone.of_prompt, tokens.end()});
}

class Author {
 public:
  Author(uint32_t seed, int vocabulary, const EngineView& lone)
      : random_(seed), in_crowd_(crowd_of(seed) > 0), vocabulary_(vocabulary), lone_(lone) {}

  int pick(int low, int high) { return low + static_cast<int>(random_() % (high - low + 1)); }
  bool one_in(int count) { return pick(1, count) == 1; }

  Played single() {
    return complete({.prompt = tokens(one_in(3) ? pick(2, 9) : pick(10, kLongestPrompt))});
  }

  // Repeats an earlier prompt with its reply, without it, up to a fork point, or up to anywhere.
  Played after(const Played& earlier) {
    std::vector<int32_t> prompt = one_in(3) ? earlier.request.prompt : whole_text(earlier);
    if (one_in(3) && !earlier.request.fork_points.empty()) {
      prompt.resize(earlier.request.fork_points.back());
    }
    if (one_in(4)) prompt.resize(pick(0, static_cast<int>(prompt.size())));
    if (one_in(8)) prompt.resize(prompt.size() / kPageTokens * kPageTokens);
    prompt.resize(std::min<size_t>(prompt.size(), kLongestPrompt));
    const int added = prompt.size() > 1 && one_in(4) ? 0 : pick(2, 40);
    return complete({.prompt = joined(prompt, tokens(added)),
                     .cache_salt = one_in(6) ? "salt" : earlier.request.cache_salt});
  }

 private:
  std::vector<int32_t> tokens(int count) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = pick(0, vocabulary_ - 1);
    return ids;
  }

  void choose_options(Request& request) {
    request.score = one_in(7);
    request.max_tokens = request.score && one_in(2) ? 0 : pick(1, one_in(2) ? 24 : 80);
    if (in_crowd_ && request.max_tokens > 0) request.max_tokens += 30;
    request.end_tokens = tokens(pick(0, 4));
    if (one_in(2)) request.sampling = {.seed = random_(), .temperature = 0.8F, .top_k = 20};
    // Even a random head's drafts are then often right, since they share the noise.
    if (one_in(3)) request.sampling = {.seed = random_(), .temperature = 4};
    if (one_in(2)) {
      request.sampling.repetition_penalty = 1.25F;
      request.sampling.presence_penalty = 0.5F;
      request.sampling.frequency_penalty = 0.25F;
    }
    if (one_in(4)) request.min_tokens = pick(0, request.max_tokens);
    if (one_in(4)) request.biases = {{pick(0, 9), 0.125F}, {pick(10, 19), -INFINITY}};
    if (one_in(4)) request.top_logprobs = pick(1, 3);
    if (one_in(in_crowd_ ? 30 : 4)) request.priority = pick(-1, 1);
    const int length = static_cast<int>(request.prompt.size());
    for (int left = one_in(8) ? 12 : pick(0, 2); left > 0; --left) {
      request.fork_points.push_back(std::max(length - pick(0, one_in(2) ? 5 : length), 1));
    }
    std::ranges::sort(request.fork_points);
  }

  Played complete(Request request) {
    choose_options(request);
    const bool filtered = one_in(5);
    const int free = pick(0, 10);
    const int fails_at = one_in(4) ? pick(0, 20) : -1;
    const auto with_filter = [&](Request copy) {
      if (filtered) copy.filter = make_test_filter(free, fails_at);
      return copy;
    };
    Played played{with_filter(request), run_alone(lone_, with_filter(request))};
    if (one_in(3)) {
      // These drafts run on past an end token.
      request.end_tokens.clear();
      played.request.drafts =
          drafts_from(whole_text({request, run_alone(lone_, request)}), pick(2, 8));
    }
    return played;
  }

  std::mt19937 random_;
  bool in_crowd_;  // whose replies rest only if they last, and are equally urgent
  int vocabulary_;
  const EngineView& lone_;
};

// The most tokens of a prompt that other requests with its salt can have computed.
int longest_shared_start(const Played& played, const std::vector<Played>& all) {
  const std::vector<int32_t>& prompt = played.request.prompt;
  int64_t longest = 0;
  for (const Played& other : all) {
    if (&other == &played || other.request.cache_salt != played.request.cache_salt) continue;
    const std::vector<int32_t> text = whole_text(other);
    longest = std::max(longest, std::ranges::mismatch(prompt, text).in1 - prompt.begin());
  }
  return static_cast<int>(longest);
}

void expect_no_leak(const EngineView& engine) {
  engine.clear_prefix_cache();
  EXPECT_EQ(engine.scheduler.cache_usage(), 0);
  EXPECT_EQ(engine.scheduler.cache().pages().in_use(), 0);
  EXPECT_EQ(engine.scheduler.cache().slots().in_use(), 0);
}

}  // namespace

void note_step(const EngineView& engine, Outcomes& outcomes) {
  const std::span<const TokenEvent> events = engine.step();
  for (const StartEvent& start : engine.scheduler.started()) {
    EXPECT_EQ(std::exchange(outcomes[start.request].cached_tokens, start.cached_tokens), -1);
  }
  for (const TokenEvent& event : events) note(outcomes[event.request], event);
}

Outcomes run_until_idle(const EngineView& engine) {
  Outcomes outcomes;
  while (!engine.scheduler.idle()) note_step(engine, outcomes);
  return outcomes;
}

Outcome run_alone(const EngineView& engine, Request request) {
  const RequestId id = engine.add(std::move(request));
  return run_until_idle(engine).at(id);
}

std::vector<int32_t> joined(std::vector<int32_t> front, const std::vector<int32_t>& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

std::shared_ptr<TokenFilter> make_test_filter(int free, int fails_at) {
  return std::make_shared<TestFilter>(free, fails_at);
}

std::shared_ptr<DraftSource> drafts_from(std::vector<int32_t> sequence, int lie_period) {
  return std::make_shared<KnownDrafts>(std::move(sequence), lie_period);
}

std::vector<uint32_t> traffic_seeds(uint32_t calm, uint32_t crowded) {
  std::vector<uint32_t> seeds(calm + crowded);
  std::iota(seeds.begin(), seeds.begin() + calm, 0);
  std::iota(seeds.begin() + calm, seeds.end(), kFirstCrowdedSeed);
  return seeds;
}

Limits tight_limits(uint32_t seed) {
  constexpr std::array kRows{100, 13, 256, 5, 64, 9, 1};
  const int crowd = crowd_of(seed);
  const int rows = crowd > 0 ? 128 : kRows[seed % kRows.size()];
  const int sequences = std::max(std::min(rows, 3 + static_cast<int>(seed % 3)), crowd);
  return {
      .rows = rows,
      .sequences = sequences,
      .outputs = std::min(rows, 12 + 3 * crowd),
      .drafts = seed % 4 == 0 ? kMaxShortRows - 1 : 3,
      .context = kTrafficContext,
      .pages = pages_for(kTrafficContext) + static_cast<int>(seed % 5 * (1 + seed % 3)) + 2 * crowd,
      .slots = sequences + 1 + static_cast<int>(seed % 11)};
}

Policy tight_policy(uint32_t seed, bool recurrent) {
  const auto one_in = [seed](int count) { return random_bits(seed, count) % count == 0; };
  constexpr StepCosts kOfAGpu{
      .model = {.fixed = 1, .many = 0.5, .products = 0.01, .device = Device::kCuda}};
  return {.recurrent = recurrent,
          .prefix_caching = !one_in(12),
          .saved_states = one_in(3) ? 2 : INT32_MAX,
          .extra_pages = one_in(6) ? 1 : INT32_MAX,
          .rows_beside_replies = one_in(4) ? 20 : INT32_MAX,
          .draft_passes = recurrent && !one_in(5) ? 3 : 0,
          .lookup_match = one_in(2) ? 1 : 0,
          .costs = crowd_of(seed) > 0 ? kOfAGpu : StepCosts{}};
}

Limits lone_limits() {
  return {.rows = kTrafficContext,
          .outputs = kTrafficContext,
          .context = kTrafficContext,
          .pages = pages_for(kTrafficContext)};
}

std::vector<Played> play_traffic(uint32_t seed, int vocabulary, const EngineView& engine,
                                 const EngineView& lone) {
  const int crowd = crowd_of(seed);
  const int requests = kRequests + 2 * crowd;
  Author author(seed, vocabulary, lone);
  std::vector<Played> sent;  // by id
  Outcomes outcomes;
  const auto any_id = [&] { return author.pick(0, static_cast<int>(sent.size()) - 1); };
  const auto send = [&](Played played) {
    EXPECT_EQ(engine.add(played.request), std::ssize(sent));
    sent.push_back(std::move(played));
  };
  while (std::ssize(sent) < requests || !engine.scheduler.idle()) {
    const auto last = std::ssize(sent) - 1;
    const bool turn_due =
        last < 0 || sent.back().cancelled || outcomes[last].finish != Finish::kNotYet;
    const bool too_few = engine.scheduler.running() + engine.scheduler.waiting() < crowd;
    if (std::ssize(sent) < requests && (turn_due || too_few || author.one_in(12))) {
      if (last < 0 || author.one_in(4)) {
        send(author.single());
      } else {
        send(author.after(sent[turn_due ? last : any_id()]));
      }
      while (author.one_in(3)) send(author.after(sent.back()));
    }
    if (author.one_in(25)) {
      const int id = any_id();
      engine.cancel(id);
      if (!sent[id].cancelled) sent[id].outcome = outcomes[id];
      sent[id].cancelled = outcomes[id].finish == Finish::kNotYet;
    }
    note_step(engine, outcomes);
  }
  for (const auto& [id, outcome] : outcomes) {
    Played& played = sent[id];
    EXPECT_TRUE(!played.cancelled || outcome.tokens == played.outcome.tokens)
        << "an event came after the cancellation";
    played.outcome = outcome;
  }
  expect_no_leak(engine);
  return sent;
}

void expect_tokens_of_lone_runs(const std::vector<Played>& all) {
  for (const Played& played : all) {
    const auto& [request, alone, outcome, cancelled] = played;
    std::vector<int32_t> expected = alone.tokens;
    if (cancelled) expected.resize(outcome.tokens.size());
    SCOPED_TRACE(testing::Message() << "prompt of " << request.prompt.size() << ", score "
                                    << request.score << ", cached " << outcome.cached_tokens
                                    << ", drafts " << (request.drafts != nullptr));
    ASSERT_EQ(outcome.tokens, expected);
    EXPECT_EQ(outcome.finish, cancelled ? Finish::kNotYet : alone.finish);
    EXPECT_LE(outcome.cached_tokens, request.score ? 0 : longest_shared_start(played, all));
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_NEAR(outcome.logprobs[i], alone.logprobs[i], 1e-3);
    }
    ASSERT_EQ(outcome.top_logprobs.size(), expected.size() * request.top_logprobs);
    for (size_t i = 0; i < outcome.top_logprobs.size(); ++i) {
      ASSERT_NEAR(outcome.top_logprobs[i], alone.top_logprobs[i], 1e-3);
    }
  }
}

void Coverage::add(const SchedulerCounts& counts) {
  total_.cached_tokens += counts.cached_tokens;
  total_.preemptions += counts.preemptions;
  total_.rests += counts.rests;
  total_.drafts += counts.drafts;
  total_.accepted_drafts += counts.accepted_drafts;
}

void Coverage::expect_every_path() const {
  EXPECT_GT(total_.cached_tokens, 0);
  EXPECT_GT(total_.preemptions, 0);
  EXPECT_GT(total_.rests, 0);
  EXPECT_GT(total_.accepted_drafts, 0);
  EXPECT_GT(total_.drafts, total_.accepted_drafts);
}

}  // namespace strait
