#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/schedule.h"

namespace strait {

// What the hardware reaches on plain loops, measured when asked for.
struct Ceilings {
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

// Runs the steps of one schedule. It allocates when it is made and never in a step.
class Backend {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  virtual ~Backend() = default;

  // Queues a step. The back end keeps no reference to it.
  virtual void submit(const Step& step) = 0;

  // Waits for the oldest queued step. The result is valid until the next call of either function.
  virtual const StepResult& collect() = 0;

  // The rest is for benchmarks and tests, while no step is in flight.

  // Runs a step and gives the seconds that each launch of its program took.
  virtual std::vector<double> profile(const Step& step) = 0;
  virtual Ceilings measure_ceilings() = 0;
  virtual void read_arena(int64_t offset, std::span<std::byte> target) = 0;

  // Sets every bit of the arena, and of the cache if asked, so that a stale read gives NaN.
  virtual void poison(bool cache_too) = 0;
};

struct DeviceInfo {
  std::string name;
  int64_t free_bytes = 0;
  bool hopper = false;  // whether it runs the code with FP8 products, clusters and the copy engine
};

// Empty if there is no such device, or no module for it.
std::optional<DeviceInfo> probe_device(Device device);

// Loads the weights from `source`, or makes dummy ones if it is null. The schedule must outlive
// the back end; the source need not.
std::unique_ptr<Backend> make_backend(const Schedule& schedule, const TensorSource* source);

// A value of the step that ran last, without gaps between rows. It must be stored and kept.
std::vector<float> read_value(Backend& backend, const Schedule& schedule, const StepShape& shape,
                              ValueId value);

}  // namespace strait
