// Highway compiles this file once for each instruction set, as it does kernels.cc.

#include "backend/cpu/integer_kernels.h"

#include <array>
#include <cmath>
#include <cstring>

#include "backend/cpu/context.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/integer_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/cache_control.h>
#include <hwy/contrib/math/fast_math-inl.h>
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
#include "backend/cpu/vectors-inl.h"
#include "backend/cpu/streams-inl.h"
#include "backend/cpu/integer_dot-inl.h"
#include "backend/cpu/integer_codes-inl.h"
#include "backend/cpu/integer_matmul-inl.h"
// clang-format on

namespace strait::cpu::HWY_NAMESPACE {

template <Format kFormat>
constexpr IntegerKernels kernels_of() {
  if constexpr (has_integer_codes(kFormat)) {
    return {multiply_integers<kFormat>, dequantise_steps<kFormat>};
  } else {
    return {};
  }
}

const IntegerKernels* kernels_by_format() {
  static constexpr auto kKernels = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{kernels_of<static_cast<Format>(kIndex)>()...};
  }(std::make_index_sequence<kFormats.size()>());
  return kKernels.data();
}

}  // namespace strait::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace strait::cpu {

HWY_EXPORT(kernels_by_format);
HWY_EXPORT(round_input);
HWY_EXPORT(repeat_dots);

int64_t repeat_int8_dots(int repeats) { return HWY_DYNAMIC_DISPATCH(repeat_dots)(repeats); }

void round_to_int8(const void* x, int count, int block, Int8Row target) {
  HWY_DYNAMIC_DISPATCH(round_input)(x, count, block, target);
}

const IntegerKernels& integer_kernels(Format format) {
  return HWY_DYNAMIC_DISPATCH(kernels_by_format)()[static_cast<size_t>(format)];
}

}  // namespace strait::cpu
#endif
