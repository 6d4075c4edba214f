#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backend/backend.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "engine/sizing.h"

namespace strait {

// Lets a test wrap the back end and change the policy, before the first step.
using EngineHook = std::function<void(std::unique_ptr<Backend>&, Policy&)>;

// A loaded model that turns requests into tokens. One thread drives it.
class Engine {
 public:
  // A GPU gets its next step before the last one's result is read. The CPU does not: the host is
  // the device there, so working ahead would hide nothing, hold a token back and run one step past
  // the end of each reply.
  static int steps_in_flight_on(Device device) {
    return device == Device::kCpu ? 1 : Scheduler::kMaxStepsInFlight;
  }

  // Loads the weights, or makes dummy ones if `tensors` is null.
  Engine(Schedule schedule, const TensorSource* tensors, const EngineOptions& options = {},
         const EngineHook& hook = {});
  Engine(Schedule schedule, const TensorSource* tensors, const Policy& policy, int steps_in_flight);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  RequestId add(Request request) { return scheduler_.add(std::move(request)); }
  void cancel(RequestId id) { scheduler_.cancel(id); }
  void clear_prefix_cache() { scheduler_.clear_prefix_cache(); }
  bool idle() const { return scheduler_.idle(); }

  // Finishes one step. Its events, of which there may be none, are valid until the next call.
  std::span<const TokenEvent> step();
  // The requests that left the queue in that call, before any of its events.
  std::span<const StartEvent> started() const { return scheduler_.started(); }

  const Schedule& schedule() const { return schedule_; }
  const Scheduler& scheduler() const { return scheduler_; }
  // For benchmarks, while the engine is idle and caches no prefixes.
  Backend& backend() { return *backend_; }

 private:
  Schedule schedule_;
  std::unique_ptr<Backend> backend_;
  Scheduler scheduler_;
  int steps_in_flight_;
};

}  // namespace strait
