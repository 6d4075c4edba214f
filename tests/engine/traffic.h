#pragma once

#include <cstdint>
#include <functional>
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
        scheduler(engine.scheduler()) {}

  std::function<RequestId(Request)> add;
  std::function<void(RequestId)> cancel;
  std::function<std::span<const TokenEvent>()> step;
  const Scheduler& scheduler;
};

struct Outcome {
  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  Finish finish = Finish::kNotYet;
};

// On an idle engine.
Outcome run_alone(const EngineView& engine, Request request);

// Knows how a sequence goes on, and lies about one token in `lie_period`.
std::shared_ptr<DraftSource> drafts_from(std::vector<int32_t> sequence, int lie_period);

inline constexpr int kTrafficContext = 256;

// Of a few rows or many, and with so few pages that they run out.
Limits tight_limits(uint32_t seed);
// Enough for any one request in a single step.
Limits lone_limits();

struct Played {
  Request request;
  Outcome alone;
  Outcome outcome;
  bool cancelled = false;
};

// Sends requests that score, draft, stop early, get cancelled or go on with a conversation, at
// random moments. Each also runs on `lone`, cold and without drafts.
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
