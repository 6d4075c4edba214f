#pragma once

// Marks the few functions that host code and CUDA kernels share.
#ifdef __CUDACC__
#define STRAIT_PORTABLE __host__ __device__
#else
#define STRAIT_PORTABLE
#endif

namespace strait {

template <class T>
STRAIT_PORTABLE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
STRAIT_PORTABLE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace strait
