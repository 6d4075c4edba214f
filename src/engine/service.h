#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/engine.h"
#include "engine/engine_load.h"
#include "engine/event.h"
#include "engine/query.h"
#include "engine/text_model.h"
#include "text/filter_factory.h"

namespace strait {

// The replies to one query while they are made. One thread at a time uses it. Destroying it cancels
// what is left; it must not outlive its service.
class Generation {
 public:
  virtual ~Generation() = default;

  // What has happened since the last call, without waiting. Tokens become text here, so the engine
  // never waits for a reader. Throws a Refusal if the replies cannot go on.
  virtual std::vector<Event> poll() = 0;
  // Whether poll() has given every choice's Finished.
  virtual bool done() const = 0;
};

// Drives an engine on a thread of its own, for queries from any number of threads.
class Service {
 public:
  // All three outlive it. Past `max_waiting` replies that have not started, queries are refused.
  // Without `filters`, so are those with constraints.
  Service(const TextModel& model, Engine& engine, int max_waiting,
          const FilterFactory* filters = nullptr);
  ~Service();

  // Renders, tokenises and compiles grammars on the caller's thread, and throws if the query is
  // refused. `wake` is called on the engine's thread when poll() has news, at most once between two
  // polls and maybe before this returns. It must return at once and leave the generation alone, and
  // is not called once that is destroyed.
  std::unique_ptr<Generation> submit(const Query& query, std::function<void()> wake);

  EngineLoad load() const;
  // What stopped the engine, if anything has.
  std::optional<std::string> fault() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace strait
