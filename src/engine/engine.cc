#include "engine/engine.h"

#include <utility>

namespace strait {

static_assert(Scheduler::kMaxStepsInFlight <= Backend::kMaxStepsInFlight);

Engine::Engine(Schedule schedule, const TensorSource* tensors, const EngineOptions& options,
               const EngineHook& hook)
    : schedule_(std::move(schedule)),
      backend_(make_backend(schedule_, tensors)),
      scheduler_(schedule_.options.limits, schedule_.plan.vocabulary,
                 [&] {
                   Policy policy = choose_policy(schedule_, options);
                   if (hook) hook(backend_, policy);
                   return policy;
                 }()),
      steps_in_flight_(steps_in_flight_on(schedule_.options.device)) {}

Engine::Engine(Schedule schedule, const TensorSource* tensors, const Policy& policy,
               int steps_in_flight)
    : schedule_(std::move(schedule)),
      backend_(make_backend(schedule_, tensors)),
      scheduler_(schedule_.options.limits, schedule_.plan.vocabulary, policy),
      steps_in_flight_(steps_in_flight) {}

std::span<const TokenEvent> Engine::step() {
  scheduler_.forget_started();
  while (scheduler_.steps_in_flight() < steps_in_flight_) {
    const Step* step = scheduler_.plan();
    if (step == nullptr) break;
    backend_->submit(*step);
  }
  if (scheduler_.steps_in_flight() == 0) return {};
  return scheduler_.complete(backend_->collect());
}

}  // namespace strait
