#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/backend.h"

namespace strait {

// `free_bytes` is the memory that is available, within the limits of the process's cgroup.
DeviceInfo probe_cpu();

// The cores that the process may use, by its affinity and its cgroup's quota.
int default_cpu_threads();

// The Highway targets that have kernels and run here, best first. A back end uses the first.
std::vector<int64_t> cpu_instruction_sets();

// As make_backend(), for a schedule that was made for the CPU.
std::unique_ptr<Backend> make_cpu_backend(const Schedule& schedule, const TensorSource* source);

}  // namespace strait
