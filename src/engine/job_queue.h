#pragma once

#include <cstdint>
#include <map>
#include <memory_resource>
#include <optional>
#include <tuple>

#include "engine/job.h"

namespace strait {

// The jobs that do not run: those that could, most urgent first, and those that follow a running
// job until it has computed a length that they need.
class JobQueue {
 public:
  int size() const { return static_cast<int>(ready_.size() + following_.size()); }
  int ready() const { return static_cast<int>(ready_.size()); }
  Job* front() const { return ready_.empty() ? nullptr : ready_.begin()->second; }

  void push(Job& job) { ready_.emplace(job.urgency(), &job); }
  void erase(const Job& job) {
    ready_.erase(job.urgency());
    following_.erase(place_of(job));
  }

  void follow(Job& job, const Job& leader, int length) {
    erase(job);
    job.wait = {leader.id, length};
    following_.emplace(place_of(job), &job);
  }

  // The least length that a follower of this job waits for.
  std::optional<int> first_awaited(const Job& leader) const {
    const auto first = following_.lower_bound({leader.id, 0, 0});
    if (first == following_.end() || first->second->wait.leader != leader.id) return std::nullopt;
    return first->second->wait.length;
  }

  // Ends the wait of those that need no more than `length`.
  void wake_followers(const Job& leader, int length) {
    const auto first = following_.lower_bound({leader.id, 0, 0});
    const auto last = following_.upper_bound({leader.id, length, INT64_MAX});
    for (auto follower = first; follower != last; ++follower) push(*follower->second);
    following_.erase(first, last);
  }

 private:
  using Place = std::tuple<RequestId, int, RequestId>;

  static Place place_of(const Job& job) { return {job.wait.leader, job.wait.length, job.id}; }

  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::map<Urgency, Job*> ready_{&memory_};
  std::pmr::map<Place, Job*> following_{&memory_};
};

}  // namespace strait
