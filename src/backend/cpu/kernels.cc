// Highway compiles this file once for each instruction set. The kernels are in the -inl.h files,
// which are included in this order; one translation unit parses Highway only once a set.

#include "backend/cpu/kernels.h"

#include <array>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "backend/cpu/integer_kernels.h"
#include "backend/cpu/ring.h"
#include "base/error.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include <hwy/contrib/math/fast_math-inl.h>
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
#include "backend/cpu/vectors-inl.h"
#include "backend/cpu/streams-inl.h"
#include "backend/cpu/tiles-inl.h"
#include "backend/cpu/fp8-inl.h"
#include "backend/cpu/quantised-inl.h"
#include "backend/cpu/matmul-inl.h"
#include "backend/cpu/rowwise-inl.h"
#include "backend/cpu/key_panel-inl.h"
#include "backend/cpu/kv_pages-inl.h"
#include "backend/cpu/attended_page-inl.h"
#include "backend/cpu/attention-inl.h"
#include "backend/cpu/delta_rows-inl.h"
#include "backend/cpu/delta_chunk-inl.h"
#include "backend/cpu/gdn-inl.h"
#include "backend/cpu/sampling-inl.h"
#include "backend/cpu/ceilings-inl.h"
// clang-format on

namespace strait::cpu::HWY_NAMESPACE {

template struct Multiplier<BF16>;
template struct Multiplier<float>;

template <class T>
constexpr NamedKernel kKernels[] = {
    {"add", add<T>},
    {"add_norm", add_norm<T>},
    {"attend", attend<T, T>},
    {"attend_fp8", attend<T, Fp8>},
    {"combine", combine<T>},
    {"embed", embed<T, op::Embed>},
    {"embed_next", embed<T, op::EmbedNext>},
    {"experts_down", multiply_experts<T, op::ExpertsDown>},
    {"experts_up", multiply_experts<T, op::ExpertsUp>},
    {"gated_norm", gated_norm<T>},
    {"gather", gather<T>},
    {"gdn_step", gdn_step<T>},
    {"norm", norm<T>},
    {"project", project<T>},
    {"project_swiglu", project<T>},
    {"propose", sample<T, op::Propose>},
    {"rotate", rotate<T>},
    {"route", route<T>},
    {"sample", sample<T, op::Sample>},
    {"select_outputs", select_outputs<T>},
    {"sigmoid_gate", sigmoid_gate<T>},
    {"store_kv", store_kv<T, T>},
    {"store_kv_fp8", store_kv<T, Fp8>},
    {"swiglu", swiglu<T>},
};

KernelTable common_table(DType dtype) {
  if (dtype == DType::kBF16) return kKernels<BF16>;
  return dtype == DType::kF32 ? kKernels<float> : KernelTable();
}

}  // namespace strait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strait::cpu {

const int64_t kCompiledTargets = HWY_TARGETS;

HWY_EXPORT(common_table);
HWY_EXPORT(ceilings);

Kernel find_kernel(std::string_view name, DType dtype) {
  for (const KernelTable table :
       {HWY_DYNAMIC_DISPATCH(common_table)(dtype), flash_next_kernels(dtype), copying_kernels()}) {
    const auto found = std::ranges::find(table, name, &NamedKernel::name);
    if (found != table.end()) return found->kernel;
  }
  fail("the CPU has no {} kernel for {}", name, name_of(dtype));
}

Ceilings measure_ceilings(Pool& pool, std::span<const std::byte> memory, const Plan& plan) {
  return HWY_DYNAMIC_DISPATCH(ceilings)(pool, memory, plan);
}

}  // namespace strait::cpu
#endif
