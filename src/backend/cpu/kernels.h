#pragma once

#include <span>
#include <string_view>

#include "backend/backend.h"
#include "backend/cpu/context.h"

namespace strait::cpu {

// The Highway targets that the kernels are compiled for.
extern const int64_t kCompiledTargets;

using Kernel = void (*)(const Context&, const Launch&);

struct NamedKernel {
  std::string_view name;
  Kernel kernel;
};
using KernelTable = std::span<const NamedKernel>;

// Those that are compiled apart from the rest. find_kernel() looks here too.
KernelTable flash_next_kernels(DType dtype);
KernelTable copying_kernels();

// The kernel of this name for a model dtype, in the instruction set that Highway has chosen.
Kernel find_kernel(std::string_view name, DType dtype);

// Times plain reads of `memory`, and multiplications that stay in registers.
Ceilings measure_ceilings(Pool& pool, std::span<const std::byte> memory, const Plan& plan);

}  // namespace strait::cpu
