// Hopper's large FP8 products, for weights with one scale in each square of 128 by 128. The input's
// rows lie on the MMA's fixed axis, so a sum takes one multiply-add to join the f32 ones. A tile is
// 128 input rows by 256 weight rows. The L2 cache could not feed every multiprocessor its own
// weights, so two blocks take the same ones, and each sends its half to both.
#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/narrow.cuh"
#include "backend/cuda/device/turn.cuh"
#include "backend/cuda/kernels/products.h"
#include "backend/cuda/tiling.h"
#include "plan/cuda_packing.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kSide = Fp8Rows::kBlock;
constexpr int kSquareBytes = kSide * kSide;
constexpr int kPair = 2;
constexpr int kStages = 4;
constexpr int kMultiplyingWarps = 8;

struct Arguments {
  CUtensorMap weights;
  CUtensorMap x;
  Product product;
  int rows;
};

struct alignas(1024) Stage {
  std::byte weights[2][kSquareBytes];  // gates and ups, or the halves of a plain run
  std::byte x[kSquareBytes];
  float x_scales[kSide];
  float2 weight_scales;
};

struct Memory {
  Stage stages[kStages];
  Act results[kMultiplyingWarps][8][kSide + kPiece];
};

STRAIT_PORTABLE int weight_tiles(const Product& p) {
  return ceil_div(p.width, p.gated ? kSide : 2 * kSide);
}

STRAIT_PORTABLE int row_pairs(int rows) { return ceil_div(rows, kPair * kSide); }

#ifdef STRAIT_HOPPER

STRAIT_DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared_memory()); }

STRAIT_DEVICE Turn first_turn() { return Turn({sizeof(Stage), kStages}); }

STRAIT_DEVICE Stage& stage_of(const Turn& turn) {
  return *reinterpret_cast<Stage*>(shared_memory() + turn.offset());
}

// visit(first row, first feature)
template <class Visit>
STRAIT_DEVICE void for_each_tile(const Arguments& a, Visit visit) {
  const int across = weight_tiles(a.product);
  const int pairs = row_pairs(a.rows);
#pragma unroll 1
  for (int item = blockIdx.x / kPair; item < across * pairs; item += gridDim.x / kPair) {
    const TilePlace place = TilePlace::of(item, pairs, across, kBandRows / (kPair * kSide));
    visit((place.of_input * kPair + blockIdx.x % kPair) * kSide,
          place.of_weights * (a.product.gated ? kSide : 2 * kSide));
  }
}

// A half past the end repeats the one before.
STRAIT_DEVICE int weight_row(const Product& p, int first_feature, int half) {
  const int plain = first_feature + kSide < p.width ? kSide : 0;
  return p.first_row + first_feature + half * (p.gated ? p.width : plain);
}

// One warp.
STRAIT_DEVICE void copy_tiles(const Arguments& a) {
  const Product& p = a.product;
  const Fp8Rows layout{p.matrix.padded_rows, p.matrix.columns};
  const int half = blockIdx.x % kPair;
  Turn turn = first_turn();
  for_each_tile(a, [&](int first_row, int first_feature) {
    const int row = weight_row(p, first_feature, half);
    const std::byte* weight_scales =
        p.matrix.data + layout.scale_at(weight_row(p, first_feature, lane_id() % 2), 0);
    const float* x_scales[kSide / kWarp];
#pragma unroll
    for (int i = 0; i < kSide / kWarp; ++i)
      x_scales[i] = p.x_scales[min(first_row + i * kWarp + lane_id(), a.rows - 1)];
#pragma unroll 1
    for (int chunk = 0; chunk < p.x.width / kSide; ++chunk, turn.advance()) {
      auto& stage = stage_of(turn);
      turn.await_empty_for_engine();
      if (elect_lane()) {
        turn.full().arrive_expecting(sizeof(stage.weights) + sizeof(stage.x));
        copy_box_to_pair(shared_address(stage.weights[half]), a.weights, row, chunk, turn.full());
        copy_box(shared_address(stage.x), a.x, first_row, chunk, kReadAgain, turn.full());
      }
#pragma unroll
      for (int i = 0; i < kSide / kWarp; ++i) {
        copy_word_async(shared_address(&stage.x_scales[i * kWarp + lane_id()]),
                        x_scales[i] + chunk);
      }
      if (lane_id() < 2) {
        copy_word_async(shared_address(&stage.weight_scales.x + lane_id()), weight_scales);
      }
      turn.full().arrive_after_copies();
      weight_scales += sizeof(float) * layout.rows;
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp's 16 rows of the input by one half's weights.
using Sums = Accumulator[2];

STRAIT_DEVICE void accumulate(Sums (&sums)[2], int chunks, int warp, Turn& turn) {
  Sums products;
#pragma unroll 1
  for (; chunks > 0; --chunks, turn.advance()) {
    const auto& stage = stage_of(turn);
    turn.await_full();
    // From registers, since the MMAs alone would take most of shared memory's rate.
    Strip x;
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      x.at[step] = load_down(shared_address(stage.x), warp, step);
    const float* x_scales = &stage.x_scales[16 * warp + quad()];
    const float2 weight_scales = stage.weight_scales;
    const float scales[2][2] = {{x_scales[0] * weight_scales.x, x_scales[8] * weight_scales.x},
                                {x_scales[0] * weight_scales.y, x_scales[8] * weight_scales.y}};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      run_products([&] { multiply_fp8_square(products, x, shared_address(stage.weights[half])); },
                   Idle{}, products);
      if (half == 1) {
        turn.release();
        if (lane_id() == 0) turn.empty().arrive_in((blockIdx.x + 1) % kPair);
      }
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        sums[half][i / 32].at[i / 4 % 8][i % 4] +=
            products[i / 32].at[i / 4 % 8][i % 4] * scales[half][i / 2 % 2];
      }
    }
  }
}

// Eight rows at a time pass through the warp's own memory, so that half a warp writes each in one
// run. pair_at(block, lower) gives two results as bf16.
template <class PairAt>
STRAIT_DEVICE void write_half(const Arguments& a, int first_row, int first_feature, int warp,
                              PairAt pair_at) {
  auto& results = memory().results[warp];
  const Result& out = a.product.out;
  const int column = lane_id() % 16 * kPiece;
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    __syncwarp();
#pragma unroll
    for (int block = 0; block < kSide / 8; ++block)
      reinterpret_cast<uint32_t&>(results[quad()][8 * block + 2 * quad_lane()]) =
          pair_at(block, lower);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const int row = first_row + 16 * warp + 8 * lower + i + lane_id() / 16;
      const uint4 piece = reinterpret_cast<const uint4&>(results[i + lane_id() / 16][column]);
      if (out.codes) {
        store_whole_warp(out, row, first_feature + column, piece, row < a.rows);
      } else if (row < a.rows) {
        *reinterpret_cast<uint4*>(out.plain[row] + first_feature + column) = piece;
      }
    }
  }
}

template <bool kGated>
STRAIT_DEVICE void multiply_tiles(const Arguments& a, int warp) {
  Turn turn = first_turn();
  for_each_tile(a, [&](int first_row, int first_feature) {
    // nvcc 13.0 leaves the second half of such an array unset, with or without `= {}`.
    Sums sums[2];
    for (Sums& half : sums) half[0] = half[1] = Accumulator{};
    accumulate(sums, a.product.x.width / kSide, warp, turn);
    const auto pair_of_half = [&](int half, int block, int lower) {
      const float (&four)[4] = sums[half][block / 8].at[block % 8];
      return pack(four[2 * lower], four[2 * lower + 1]);
    };
    if constexpr (kGated) {
      write_half(a, first_row, first_feature, warp, [&](int block, int lower) {
        const float2 gates = unpack(pair_of_half(0, block, lower));
        const float2 ups = unpack(pair_of_half(1, block, lower));
        return pack(silu(gates.x) * ups.x, silu(gates.y) * ups.y);
      });
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first_feature + half * kSide >= a.product.width) break;
        write_half(a, first_row, first_feature + half * kSide, warp,
                   [&](int block, int lower) { return pair_of_half(half, block, lower); });
      }
    }
  });
}

#endif

template <bool kGated>
__global__ void __launch_bounds__(kThreads, 1) square_kernel(const __grid_constant__ Arguments a) {
#ifdef STRAIT_HOPPER
  Turn::open_barriers(warp_id(), 1 + kWarp, kMultiplyingWarps * (kWarp + 1));
  fence_for_engines();
  sync_cluster();
  await_previous();
  if (const int warp = warp_id(); warp < kMultiplyingWarps) {
    grow_registers<232>();
    multiply_tiles<kGated>(a, warp);
  } else {
    shrink_registers<40>();
    if (warp == kMultiplyingWarps) copy_tiles(a);
  }
  // The other block may still arrive at this one's barriers.
  meet_cluster();
#endif
}

}  // namespace

int square_tiles(const Product& p, int rows) {
  const bool suits = p.matrix.square_scales && p.x_scales && !p.routed && p.bias.data == nullptr &&
                     p.first_row % kSide == 0 && p.width % kSide == 0 && p.x.width % kSide == 0;
  return suits && rows > kSide ? weight_tiles(p) * kPair * row_pairs(rows) : 0;
}

void square_matmul(const Call& call, const Product& product, int rows) {
  const WeightView x{.data = product.x.data, .padded_rows = rows, .row_bytes = product.x.stride};
  Arguments a{map_matrix(call, product.matrix, kSide, 1), map_matrix(call, x, kSide, 1), product,
              rows};
  const auto* kernel =
      reinterpret_cast<const void*>(product.gated ? square_kernel<true> : square_kernel<false>);
  call.gpu.launch(kernel, std::min(square_tiles(product, rows), call.gpu.multiprocessors & -kPair),
                  kThreads, sizeof(Memory), &a, true, kPair);
}

}  // namespace strait::cuda
