#pragma once

#include <vector>

#include "plan/schedule.h"

namespace strait {

// Chooses the CPU's kernels. It fills in each program's max_rows and launches.
std::vector<Program> choose_cpu_kernels(Plan& plan, const ScheduleOptions& options);

// The size of a weight as the CPU's kernels lay it out.
int64_t cpu_weight_bytes(const Weight& weight);

}  // namespace strait
