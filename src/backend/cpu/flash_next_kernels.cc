// The kernels that only Flash-Next needs. Highway compiles this file once for each instruction set,
// as it does kernels.cc.

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "backend/cpu/kernels.h"
#include "backend/cpu/ring.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/flash_next_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include <hwy/contrib/math/fast_math-inl.h>
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
#include "backend/cpu/vectors-inl.h"
#include "backend/cpu/tiles-inl.h"
#include "backend/cpu/key_panel-inl.h"
#include "backend/cpu/indexer-inl.h"
#include "backend/cpu/residual_streams-inl.h"
// clang-format on

namespace strait::cpu::HWY_NAMESPACE {

template <class T>
constexpr NamedKernel kFlashNextKernels[] = {
    {"convolve", convolve<T>},
    {"embed_ngrams", embed_ngrams<T>},
    {"gate_streams", gate_streams<T>},
    {"inject", inject<T>},
    {"mix_streams", mix_streams<T>},
    {"pool_keys", pool_keys<T>},
    {"select_blocks", select_blocks<T>},
    {"silu", scaled_silu<T>},
    {"store_block_keys", store_block_keys<T>},
};

KernelTable flash_next_table(DType dtype) {
  if (dtype == DType::kBF16) return kFlashNextKernels<BF16>;
  return dtype == DType::kF32 ? kFlashNextKernels<float> : KernelTable();
}

}  // namespace strait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strait::cpu {

HWY_EXPORT(flash_next_table);

KernelTable flash_next_kernels(DType dtype) {
  return HWY_DYNAMIC_DISPATCH(flash_next_table)(dtype);
}

}  // namespace strait::cpu
#endif
