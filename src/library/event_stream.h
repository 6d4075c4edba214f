#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "library/loaded_model.h"
#include "strait/strait.h"

namespace strait::library {

// A query's events as the C API shows them. Any number of threads may use one.
class EventStream {
 public:
  using Clock = std::chrono::steady_clock;

  // Submits the query, and throws if it is refused.
  EventStream(std::shared_ptr<LoadedModel> model, const Query& query);

  // As strait_next(), but throws its errors.
  strait_status next(std::optional<Clock::time_point> deadline, const strait_event*& event);
  void cancel();

 private:
  // It points into itself, so it stays where it is made.
  struct KeptEvent {
    explicit KeptEvent(Event event);
    KeptEvent(const KeptEvent&) = delete;

    Event source;
    std::vector<strait_logprob> top;
    strait_event view{};
  };

  strait_status take(const strait_event*& event);
  void ring();

  std::shared_ptr<LoadedModel> model_;

  // The engine's thread takes only this lock, so it never waits while a reader makes text.
  std::mutex bell_mutex_;
  std::condition_variable bell_;
  uint64_t rings_ = 0;

  std::mutex mutex_;  // guards the rest
  std::deque<KeptEvent> events_;
  size_t taken_ = 0;
  std::exception_ptr failure_;
  std::unique_ptr<Generation> generation_;  // null once cancelled; last, since it rings
};

}  // namespace strait::library
