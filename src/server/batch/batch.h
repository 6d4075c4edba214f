#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "engine/service.h"
#include "server/api.h"

// Runs a file in OpenAI's batch format through the server's API adapters, without HTTP.
namespace strait::batch {

struct Settings {
  std::string input, output;
  size_t max_line_bytes = 32 << 20;
  // All that changes the replies, beside the requests. A file is resumed only under the same.
  std::string setup;
  // With its text, this seeds a request that has no seed, so that resuming changes no draw.
  std::optional<uint64_t> seed;
};

struct Tally {
  int64_t requests = 0;
  int64_t earlier = 0;  // succeeded in earlier runs
  int64_t succeeded = 0;
  int64_t failed = 0;
  int64_t first_failed_line = 0;
  std::string first_failure;

  int64_t done() const { return earlier + succeeded + failed; }
};

class Batch {
 public:
  // Reads both files and locks the output, so that their faults show before a model loads.
  explicit Batch(Settings settings);
  ~Batch();

  const Tally& tally() const;

  // Gives a result to each request that lacks one, keeping up to `lookahead` replies in the
  // service's queue. It calls `report` on this thread, at least once a second.
  void run(const server::ApiContext& context, Service& service, int lookahead,
           const std::function<void()>& report);

  // Once every request has a result: puts them in the input's order.
  void finish();

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace strait::batch
