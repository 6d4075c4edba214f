#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "engine/engine_load.h"
#include "engine/mailbox.h"
#include "engine/order.h"

namespace strait {

// Of the prompts of all replies that have not started: 256 MiB of ids.
inline constexpr int64_t kMaxWaitingTokens = int64_t{1} << 26;

// The one thread that drives an engine. It sleeps while there is no work, takes orders between
// steps, and leaves everything but moving tokens to the readers. Any thread may call it.
class EngineThread {
 public:
  // Names a request from before the engine has it. Those of one query are consecutive.
  using Ticket = int64_t;

  // The engine outlives it.
  EngineThread(Engine& engine, int max_waiting);
  ~EngineThread();

  // Throws the Refusal that submit() would for any query, so that no work goes into one.
  void check_room() const;
  // Order i is choice i of the mailbox. Gives the first one's ticket.
  Ticket submit(std::vector<Order> orders, std::shared_ptr<Mailbox> mailbox);
  // Requests that are over are ignored.
  void cancel(Ticket first, int count);

  EngineLoad load() const;
  std::optional<std::string> fault() const;

 private:
  struct Submission {
    Ticket first = 0;
    std::vector<Order> orders;
    std::shared_ptr<Mailbox> mailbox;
  };
  struct Queued {
    int64_t replies = 0;
    int64_t tokens = 0;
  };
  struct Route {
    Ticket ticket = 0;
    std::shared_ptr<Mailbox> mailbox;
    int choice = 0;
    int queued_tokens = 0;  // 0 once it has started
  };

  void require_room(const Queued& more) const;

  void run();
  bool await_work();
  void carry_out_orders();
  void step();
  void post(Route& route, Letter letter);
  void leave_queue(Route& route);
  void forget(RequestId id);
  void publish();
  void fail_all(const std::string& cause);

  Engine& engine_;
  int max_waiting_;

  mutable std::mutex mutex_;  // guards this group
  std::condition_variable ordered_;
  std::vector<Submission> submissions_;
  std::vector<Ticket> cancellations_;
  Ticket next_ticket_ = 0;
  Queued queued_;        // submitted and not started
  int64_t untaken_ = 0;  // replies among them that load_ does not count yet
  EngineLoad load_;
  std::optional<std::string> fault_;
  bool stopping_ = false;

  // Only the thread itself uses this group.
  std::vector<Submission> taken_submissions_;
  std::vector<Ticket> taken_cancellations_;
  std::unordered_map<RequestId, Route> routes_;
  std::unordered_map<Ticket, RequestId> ids_;
  std::vector<std::shared_ptr<Mailbox>> written_;  // to since the last delivery
  Queued dequeued_;                                // since the last publish()
  int64_t taken_ = 0;                              // likewise

  std::thread thread_;
};

}  // namespace strait
