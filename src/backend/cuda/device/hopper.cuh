#pragma once

#include "backend/cuda/device/barrier.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "backend/cuda/mapped_matrix.h"

// What only Hopper has: the copy engine and its barriers, clusters, and products of any width.
#ifdef STRAIT_HOPPER
namespace strait::cuda {

// True in one lane of a whole warp. The compiler then knows that a copy is started only once.
STRAIT_DEVICE bool elect_lane() {
  int elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Policies of the L2 cache, as createpolicy makes them. What a step reads only once leaves first.
inline constexpr uint64_t kReadOnce = 0x12F0000000000000;
inline constexpr uint64_t kReadAgain = 0x1000000000000000;

// Sizes and addresses are multiples of 16.
STRAIT_DEVICE void copy_bulk(Shared target, const void* source, int bytes, uint64_t policy,
                             Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(done.address()), "l"(policy)
      : "memory");
}

STRAIT_DEVICE void copy_box(Shared target, const CUtensorMap& map, int row, int chunk,
                            uint64_t policy, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(row), "r"(chunk), "r"(done.address()), "l"(policy)
      : "memory");
}

// The same into both blocks of a cluster of two, each of which is told by its own barrier.
STRAIT_DEVICE void copy_box_to_pair(Shared target, const CUtensorMap& map, int row, int chunk,
                                    Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {0, %2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(row), "r"(chunk), "r"(done.address()), "h"(uint16_t{0b11})
      : "memory");
}

// Brings memory only as far as the L2 cache.
STRAIT_DEVICE void prefetch_bulk(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(source),
               "r"(bytes), "l"(kReadOnce));
}
STRAIT_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// For all threads of the cluster that have not ended. It orders no stores.
STRAIT_DEVICE void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The same, after which all see what each has written to its own shared memory. A full fence would
// take a microsecond.
STRAIT_DEVICE void sync_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  meet_cluster();
}

// From the shared memory of another block of the cluster.
STRAIT_DEVICE float4 load_from(int rank, Shared source) {
  float4 four;
  asm volatile(
      "{.reg .b32 far; mapa.shared::cluster.u32 far, %4, %5; "
      "ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [far];}"
      : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
      : "r"(source), "r"(rank));
  return four;
}

// The reverse of load_blocks<true>().
STRAIT_DEVICE void store_transposed(Shared row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row),
               "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
               : "memory");
}

// A whole warpgroup gives registers up, or takes those that others have.
template <int kCount>
STRAIT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
STRAIT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

#define STRAIT_EACH_WIDTH          \
  STRAIT_CASE(16, STRAIT_FIRST_8)  \
  STRAIT_CASE(32, STRAIT_FIRST_16) \
  STRAIT_CASE(48, STRAIT_FIRST_24) \
  STRAIT_CASE(64, STRAIT_FIRST_32) \
  STRAIT_CASE(96, STRAIT_FIRST_48) \
  STRAIT_CASE(128, STRAIT_FIRST_64)

// visit(width) with the least of those that has so many columns.
template <class Visit>
STRAIT_DEVICE void with_width(int columns, Visit visit) {
  if (columns <= 16) return visit(std::integral_constant<int, 16>{});
  if (columns <= 32) return visit(std::integral_constant<int, 32>{});
  if (columns <= 48) return visit(std::integral_constant<int, 48>{});
  if (columns <= 64) return visit(std::integral_constant<int, 64>{});
  if (columns <= 96) return visit(std::integral_constant<int, 96>{});
  visit(std::integral_constant<int, 128>{});
}

// The first kColumns of `sums` take left right', over a row of two panels of bf16 or FP8. FP8 sums
// start from 0, since the tensor cores add them up in fewer bits than f32 has.
template <int kColumns, bool kFp8>
STRAIT_DEVICE void multiply_columns(Accumulator (&sums)[2], Shared left, Shared right) {
#define STRAIT_STEP(shape, registers, tail)                                                    \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n" shape \
               " {" registers "}, %64, %65, p, 1, 1" tail ";}"                                 \
               : STRAIT_SUMS(sums[0]), STRAIT_SUMS(sums[1])                                    \
               : "l"(describe(left) + 2 * step), "l"(describe(right) + 2 * step),              \
                 "r"(kFp8 ? step : 1))
#define STRAIT_CASE(columns, registers)                             \
  if constexpr (kColumns == columns && kFp8) {                      \
    STRAIT_STEP(#columns "k32.f32.e4m3.e4m3", registers, "");       \
  } else if constexpr (kColumns == columns) {                       \
    STRAIT_STEP(#columns "k16.f32.bf16.bf16", registers, ", 0, 0"); \
  }
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    STRAIT_EACH_WIDTH
  }
#undef STRAIT_CASE
#undef STRAIT_STEP
}

// The same for one step of bf16, with the left operand in registers.
template <int kColumns>
STRAIT_DEVICE void multiply_columns(Accumulator (&sums)[2], const Fragment& a, Shared right,
                                    int step) {
#define STRAIT_CASE(columns, registers)                                                       \
  if constexpr (kColumns == columns) {                                                        \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" registers \
                 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 0;"                                     \
                 : STRAIT_SUMS(sums[0]), STRAIT_SUMS(sums[1])                                 \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]),                    \
                   "l"(describe(right) + 2 * step));                                          \
  }
  STRAIT_EACH_WIDTH
#undef STRAIT_CASE
}

// The same for 128 columns of FP8, with the left operand in registers.
STRAIT_DEVICE void multiply_fp8_square(Accumulator (&sums)[2], const Strip& left, Shared right) {
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    const Fragment& a = left.at[step];
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %69, 0; "
        "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" STRAIT_FIRST_64
        "}, {%64,%65,%66,%67}, %68, p, 1, 1;}"
        : STRAIT_SUMS(sums[0]), STRAIT_SUMS(sums[1])
        : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(describe(right) + 2 * step),
          "r"(step));
  }
}

}  // namespace strait::cuda
#endif
