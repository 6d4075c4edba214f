#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "backend/cuda/call.h"

#define STRAIT_DEVICE __device__ __forceinline__

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define STRAIT_HOPPER
#endif

namespace strait::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// A kernel that has many branches in one loop defines STRAIT_FRESH_THREAD_ID. The compiler would
// otherwise work out what each of them makes of the id ahead of the loop, and run out of registers.
STRAIT_DEVICE unsigned thread_id() {
#ifdef STRAIT_FRESH_THREAD_ID
  unsigned id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  __builtin_assume(id < 1024);
  return id;
#else
  return threadIdx.x;
#endif
}

STRAIT_DEVICE int lane_id() { return thread_id() % kWarp; }

// Through a shuffle, so that the compiler knows that it is the same in all lanes.
STRAIT_DEVICE int warp_id() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

// Keeps a value that is the same in all lanes in a register. The compiler would rather read a
// kernel's argument again, and after the kernel's wait that mostly misses the constant cache.
template <class T>
STRAIT_DEVICE T pinned(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(pinned(reinterpret_cast<uint64_t>(value)));  // NOLINT
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(pinned(static_cast<int>(value)));
  } else {
    return __shfl_sync(kAllLanes, value, 0);
  }
}

// Each warp brings one line of the kernel's arguments into the constant cache. One after another,
// they would take a tenth of a microsecond each.
template <class Arguments>
STRAIT_DEVICE void touch_arguments(const Arguments& arguments, int warp) {
  constexpr int kLine = 64 / sizeof(int);
  const int line = min(warp, static_cast<int>((sizeof(Arguments) / sizeof(int) - 1) / kLine));
  if (reinterpret_cast<const int*>(&arguments)[line * kLine] == 0x5EED5EED) __nanosleep(1);
}

// A lane's place in an MMA fragment: it holds rows quad() and quad() + 8, and of each eight columns
// 2 * quad_lane() and the next.
STRAIT_DEVICE int quad() { return thread_id() % kWarp / 4; }
STRAIT_DEVICE int quad_lane() { return thread_id() % 4; }

STRAIT_DEVICE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

STRAIT_DEVICE void let_next_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Every kernel calls this before it reads its predecessor's results or writes anything, but see
// direct::Arguments::beside_previous. The next kernel may start then, or sooner by
// Call::may_let_next_start_early(). Before the call a kernel may read weights, the step's tables
// and the cache of earlier steps.
STRAIT_DEVICE void await_previous() {
  wait_for_previous();
  let_next_start();
}

// Of numbers below 2^20, in a fifth of the instructions that integers take.
STRAIT_DEVICE int quotient(int value, int divisor) {
  return static_cast<int>(__fdividef(value + 0.5F, divisor));
}

STRAIT_DEVICE float rounded(float value) { return __bfloat162float(__float2bfloat16(value)); }
STRAIT_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
STRAIT_DEVICE float silu(float x) { return x * sigmoid(x); }

STRAIT_DEVICE uint32_t pack(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

STRAIT_DEVICE float2 unpack(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// The elements of one 16-byte access.
inline constexpr int kPiece = 8;

struct Piece {
  float at[kPiece];

  Piece() = default;

  STRAIT_DEVICE explicit Piece(uint4 bits) {
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      at[2 * i] = unpack(pairs[i]).x;
      at[2 * i + 1] = unpack(pairs[i]).y;
    }
  }

  STRAIT_DEVICE explicit Piece(const Act* source)
      : Piece(*reinterpret_cast<const uint4*>(source)) {}

  template <class Element>
  STRAIT_DEVICE static Piece of(Element element) {
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece.at[i] = element(i);
    return piece;
  }

  STRAIT_DEVICE float operator[](int i) const { return at[i]; }

  STRAIT_DEVICE uint4 bits() const {
    return {pack(at[0], at[1]), pack(at[2], at[3]), pack(at[4], at[5]), pack(at[6], at[7])};
  }

  STRAIT_DEVICE void store(Act* target) const { *reinterpret_cast<uint4*>(target) = bits(); }

  // As a tree, whose levels do not wait for each other's terms.
  STRAIT_DEVICE float sum() const {
    return ((at[0] + at[1]) + (at[2] + at[3])) + ((at[4] + at[5]) + (at[6] + at[7]));
  }

  STRAIT_DEVICE float sum_of_squares() const {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sums[i % 2] += at[i] * at[i];
    return sums[0] + sums[1];
  }
};

STRAIT_DEVICE float element(const WeightView& weight, int64_t index) {
  if (weight.dtype == DType::kBF16)
    return reinterpret_cast<const __nv_bfloat16*>(weight.data)[index];
  if (weight.dtype == DType::kF16) return reinterpret_cast<const __half*>(weight.data)[index];
  return reinterpret_cast<const float*>(weight.data)[index];
}

STRAIT_DEVICE float2 pair_of(const WeightView& weight, int first) {
  if (weight.dtype == DType::kBF16)
    return unpack(reinterpret_cast<const uint32_t*>(weight.data)[first / 2]);
  if (weight.dtype == DType::kF16)
    return __half22float2(reinterpret_cast<const __half2*>(weight.data)[first / 2]);
  return reinterpret_cast<const float2*>(weight.data)[first / 2];
}

STRAIT_DEVICE Piece piece_of(const WeightView& weight, int64_t first) {
  if (weight.dtype == DType::kBF16) return Piece(reinterpret_cast<const Act*>(weight.data) + first);
  return Piece::of([&](int i) { return element(weight, first + i); });
}

STRAIT_DEVICE float inverse_rms(const NormView& norm, float sum_of_squares, int width) {
  return rsqrtf(__fdividef(sum_of_squares, width) + norm.epsilon);
}

STRAIT_DEVICE Piece normalised(const Piece& x, float scale, const NormView& norm,
                               const Piece& weight) {
  return Piece::of([&](int i) { return x[i] * scale * (norm.offset + weight[i]); });
}

struct Sum {
  template <class T>
  STRAIT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  STRAIT_DEVICE T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each aligned run of kLanes lanes; all of them get the result.
template <int kLanes = kWarp, class T, class Combine>
STRAIT_DEVICE T reduce_lanes(T value, Combine combine) {
  constexpr bool kWhole = kLanes == kWarp;
  if constexpr (kWhole && std::is_same_v<Combine, Sum> && std::is_same_v<T, int>) {
    return __reduce_add_sync(kAllLanes, value);
  } else if constexpr (kWhole && std::is_same_v<Combine, Max> && std::is_unsigned_v<T> &&
                       sizeof(T) == 8) {
    const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(value >> 32));
    return T{high} << 32 |
           __reduce_max_sync(kAllLanes, value >> 32 == high ? static_cast<uint32_t>(value) : 0);
  } else {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }
}

// The sum over this lane and those below it.
template <class T>
STRAIT_DEVICE T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T lower = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_id() >= distance) value += lower;
  }
  return value;
}

// The largest magnitude in a piece of bf16...
STRAIT_DEVICE float largest_of(uint4 bits) {
  const auto larger = [](uint32_t a, uint32_t b) {
    return __vmaxu2(a & 0x7FFF7FFF, b & 0x7FFF7FFF);
  };
  const uint32_t pair = __vmaxu2(larger(bits.x, bits.y), larger(bits.z, bits.w));
  return __uint_as_float(max(pair << 16, pair & 0xFFFF0000));
}

// ... and in those of this half of the warp.
STRAIT_DEVICE float largest_of_half_warp(uint4 bits) {
  return __uint_as_float(
      __reduce_max_sync(0xFFFF << (lane_id() & 16), __float_as_uint(largest_of(bits))));
}

// Over a block of kThreads, in a fixed order; every thread gets the result.
template <int kThreads, class T, class Combine>
STRAIT_DEVICE T reduce_block(T value, Combine combine) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ T of_warp[kWarps];
  value = reduce_lanes(value, combine);
  __syncthreads();
  if (lane_id() == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return reduce_lanes<kWarps>(of_warp[lane_id() % kWarps], combine);
}

// An integer that sorts as the float does, with -0 equal to 0.
STRAIT_DEVICE uint32_t sort_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

STRAIT_DEVICE float from_sort_key(uint32_t key) {
  return __uint_as_float((key >> 31) != 0 ? key & 0x7FFFFFFF : ~key);
}

}  // namespace strait::cuda
