#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/event.h"
#include "server/transport.h"

namespace strait {
struct EngineLoad;
}

namespace strait::server {

// The Prometheus metrics, under vLLM's names.
class Metrics {
 public:
  Metrics(const std::string& model_name, int context,
          const std::map<std::string, std::string>& cache_config);
  ~Metrics();

  std::string scrape(const EngineLoad& load);

 private:
  friend class ReplyMeter;
  struct Instruments;
  std::unique_ptr<Instruments> instruments_;
};

// Times the replies to one query. Each counts as a request, as in vLLM.
class ReplyMeter {
 public:
  ReplyMeter(Metrics& metrics, int choices, Clock::time_point arrived, Clock::time_point submitted);

  void take(std::span<const Event> events, Clock::time_point now);
  // Counts the replies that have not finished, under "abort" or "error".
  void cut_short(const std::string& reason);

  // Tokens and times, for the log.
  std::string summary() const;

 private:
  struct Choice {
    Clock::time_point started, first_token, last_token;
    int prompt_tokens = 0;
    int tokens = 0;
  };

  void finish(const Choice& choice, const event::Finished& finished, Clock::time_point now);

  Metrics::Instruments& instruments_;
  Clock::time_point arrived_, submitted_;
  std::vector<Choice> choices_;
  int unfinished_;
  int64_t cached_tokens_ = 0;
  const char* last_reason_ = nullptr;
};

}  // namespace strait::server
