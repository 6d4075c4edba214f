#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <span>
#include <vector>

#include "engine/scheduler.h"

// Seeded, unruly traffic for an engine, and what each request gives when it runs alone.
namespace strait {

// An engine, whether real or simulated.
struct EngineView {
  template <class T>
  explicit EngineView(T& engine)
      : add([&engine](Request request) { return engine.add(std::move(request)); }),
        cancel([&engine](RequestId id) { engine.cancel(id); }),
        step([&engine] { return engine.step(); }),
        clear_prefix_cache([&engine] { engine.clear_prefix_cache(); }),
        scheduler(engine.scheduler()) {}

  std::function<RequestId(Request)> add;
  std::function<void(RequestId)> cancel;
  std::function<std::span<const TokenEvent>()> step;
  std::function<void()> clear_prefix_cache;
  const Scheduler& scheduler;
};

struct Outcome {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  std::vector<float> top_logprobs;  // of all tokens, one after another
  int of_prompt = 0;                // the first so many tokens
  int cached_tokens = -1;           // until it starts
  Finish finish = Finish::kNotYet;
};

using Outcomes = std::map<RequestId, Outcome>;

// Runs one step and notes what comes of it.
void note_step(const EngineView& engine, Outcomes& outcomes);
Outcomes run_until_idle(const EngineView& engine);

std::vector<int32_t> joined(std::vector<int32_t> front, const std::vector<int32_t>& back);

// On an idle engine.
Outcome run_alone(const EngineView& engine, Request request);

// Knows how a sequence goes on, and lies about one token in `lie_period`.
std::shared_ptr<DraftSource> drafts_from(std::vector<int32_t> sequence, int lie_period);

// After `free` tokens, allows a third of the vocabulary, chosen by all the tokens so far. It throws
// instead of restricting token number `fails_at`.
std::shared_ptr<TokenFilter> make_test_filter(int free, int fails_at = -1);

inline constexpr int kTrafficContext = 256;

// So many seeds of each kind. A crowd runs at a GPU's costs, so its replies rest.
std::vector<uint32_t> traffic_seeds(uint32_t calm, uint32_t crowded);

// Of a few rows or many, and with so few pages that they run out.
Limits tight_limits(uint32_t seed);
// A cache with little room, or now and then none. Drafts are free, but for a crowd.
Policy tight_policy(uint32_t seed, bool recurrent);
// Enough for any one request in a single step.
Limits lone_limits();

struct Played {
  Request request;
  Outcome alone;
  Outcome outcome;
  bool cancelled = false;
};

// Sends requests that score, draft, are steered, stop early, get cancelled, jump the queue, repeat
// a part of an earlier one or come in groups, at random moments. Each also runs on `lone`, cold and
// without drafts. Checks at the end that no page or slot has leaked.
std::vector<Played> play_traffic(uint32_t seed, int vocabulary, const EngineView& engine,
                                 const EngineView& lone);

void expect_tokens_of_lone_runs(const std::vector<Played>& all);

// Adds up what schedulers did, to show that the traffic reached every path.
class Coverage {
 public:
  void add(const SchedulerCounts& counts);
  void expect_every_path() const;

 private:
  SchedulerCounts total_;
};

}  // namespace strait
