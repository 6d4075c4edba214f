#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "cli/measure.h"

namespace strait {

// The same workload with the MTP head, at a fixed depth. Its decode steps are rounds.
struct Rounds {
  int drafts = 0;
  Rates rates;
  std::optional<StepProbe> probe;
};

struct Case {
  Workload workload;
  Rates rates;
  Probes probes;
  std::optional<Rounds> rounds;
};

struct Findings {
  std::string device_name;
  double load_seconds = 0;
  int64_t load_peak_host_bytes = 0;  // before the first step
  int64_t peak_host_bytes = 0;
  int64_t gpu_bytes = 0;  // by how much the GPU's free memory fell
  Ceilings ceilings;
  std::vector<Case> cases;
};

std::string title_of(const Workload& workload);

void print_findings(const Findings& findings, const ModelConfig& config, const Schedule& schedule,
                    bool as_json);

}  // namespace strait
