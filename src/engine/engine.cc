#include "engine/engine.h"

#include <utility>

#include "engine/sizing.h"

namespace strait {

static_assert(Scheduler::kMaxStepsInFlight <= Backend::kMaxStepsInFlight);

Engine::Engine(Schedule schedule, const TensorSource* tensors, const EngineOptions& /*options*/,
               const BackendWrapper& wrap)
    : Engine(std::move(schedule), tensors, 1) {
  if (wrap) backend_ = wrap(std::move(backend_));
  if (schedule_.options.device != Device::kCpu) steps_in_flight_ = Scheduler::kMaxStepsInFlight;
}

Engine::Engine(Schedule schedule, const TensorSource* tensors, int steps_in_flight)
    : schedule_(std::move(schedule)),
      backend_(make_backend(schedule_, tensors)),
      scheduler_(schedule_.options.limits, schedule_.plan.vocabulary, is_recurrent(schedule_.plan)),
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
