#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/engine.h"

// The measurements behind `bench`.
namespace strait {

// Random prompts that all arrive at once, and replies that ignore end tokens.
struct Workload {
  int input_length = 0;
  int output_length = 0;
  int concurrency = 0;
  Sampling sampling;
};

// Time, and what the ledger says was done in it.
struct Work {
  double seconds = 0;
  double bytes = 0;
  double flops = 0;
};

struct Phase {
  Work work;
  int64_t tokens = 0;
  int steps = 0;

  double tokens_per_second() const { return steps > 0 ? tokens / work.seconds : 0; }
};

struct Rates {
  Phase prefill;  // the steps that hold rows of a prompt
  Phase decode;   // of the others, those with the largest batch
  double total_tokens_per_second = 0;
  int64_t preemptions = 0;     // in all runs
  double accepted_drafts = 0;  // of a round, on average
};

// After a warm-up, the median of `repeats` runs for each rate.
Rates measure_rates(Engine& engine, const Workload& workload, int repeats);

struct KernelTime {
  std::string kernel;
  std::string makes;
  int calls = 0;
  Work work;
};

// A close look at one kind of step.
struct StepProbe {
  StepShape shape;
  double experts_touched = 0;       // by a layer, on average; 0 for a dense model
  std::vector<KernelTime> kernels;  // slowest first; empty unless profiled
};

struct Probes {
  std::optional<StepProbe> prefill;  // the first step
  std::optional<StepProbe>
      decode;  // the first few without a prompt's rows, and with drafts if there are any
};

// The schedule of a model with experts must keep its routes.
Probes probe_steps(Engine& engine, const Workload& workload, bool profile);

}  // namespace strait
