// Hopper's products with many rows, for weights that its tensor cores read as they are stored:
// bf16, and FP8 with an FP8 input. A tile is 256 weight rows by up to 128 activation rows, which
// lie on the axis whose width is free. One warpgroup of a block copies, and two multiply. Blocks
// take tiles in turn; where there are too few, a cluster of blocks shares each tile's columns.
#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/narrow.cuh"
#include "backend/cuda/kernels/products.h"
#include "plan/cuda_packing.h"

namespace strait::cuda {
namespace {

constexpr int kThreads = 3 * kWarpgroup;
constexpr int kHalfRows = 128;  // of a tile's weights: gates, ups, or half of a plain run
constexpr int kTileRows = 2 * kHalfRows;
constexpr int kStages = 4;
constexpr int kMostSplits = 8;
constexpr int kRowsAPass = 32;

struct Arguments {
  CUtensorMap maps[kMostProducts];
  Product products[kMostProducts];
  int count;
  int rows;
  ExpertTiles sorted;
  bool routes_are_new;  // the kernel before wrote them
  bool reads_once;
  int leads[2];  // the most whole stages of weights on their way, in the first lap and later
  int splits;
  int first_tile;
  int end_tile;
};

struct Stage {
  std::byte weights[2][kHalfRows * kPanelRowBytes];
  std::byte x[kCudaTileRows * kPanelRowBytes];
};

struct Tile {
  ExpertTiles::Tile rows;
  int product;
  int first_feature;
  int first_chunk;
  int end_chunk;  // 0 after a block's last tile

#ifdef STRAIT_HOPPER
  // Where a half's rows start in a group of the matrix, or a negative number if it has none.
  STRAIT_DEVICE int weight_row(const Product& p, int half) const {
    const int row = first_feature + half * (p.gated ? p.width : kHalfRows);
    return p.gated || row < p.width ? p.first_row + row : -1;
  }
  STRAIT_DEVICE int route(const Arguments& a, int row) const {
    return a.products[product].routed ? a.sorted.order[rows.first + row] : rows.first + row;
  }
#endif
};

struct Memory {
  union {
    Stage stages[kStages];
    float partials[kCudaTileRows][kTileRows + 4];
  };
  float weight_scales[kStages][kTileRows];
  float x_scales[kStages][kCudaTileRows];
  Act results[kRowsAPass][kTileRows + kPiece];
  int routes[kCudaTileRows];
  Tile tiles[2 * kStages];  // by the turn of their first stage
  uint64_t barriers[2][kStages];
  uint64_t landed[kStages];  // barriers for the weights alone
};

STRAIT_PORTABLE int weight_tiles(const Product& product) {
  return ceil_div(product.width, product.gated ? kHalfRows : kTileRows);
}

STRAIT_PORTABLE int chunks_of(const Product& product) {
  return ceil_div(product.x.width, kPanelRowBytes);
}

#ifdef STRAIT_HOPPER

constexpr int kGatherers = 2 * kWarp;
constexpr int kMultipliers = 2 * kWarpgroup;

STRAIT_DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared_memory()); }

struct Turn : StageTurn<kStages> {
  STRAIT_DEVICE Turn() : StageTurn(memory().barriers) {}

  STRAIT_DEVICE Tile& tile() const { return memory().tiles[count() % (2 * kStages)]; }
  STRAIT_DEVICE Barrier& landed(int back = 0) const {
    return reinterpret_cast<Barrier&>(memory().landed[(count() - back) % kStages]);
  }
  STRAIT_DEVICE void await_landed(int back = 0) const {
    landed(back).await((static_cast<int>(count()) - back + kStages) / kStages - 1);
  }
};

// A block's tiles. While weights stream, each load takes a microsecond, so a warp looks up as many
// tiles at once as it has lanes.
class Tiles {
 public:
  STRAIT_DEVICE explicit Tiles(const Arguments& a)
      : a_(a), routed_tiles_(a.sorted.order != nullptr ? __ldcg(a.sorted.count) : 0) {
    for (int i = 0; i < a.count; ++i) total_ += count_of(a.products[i]);
    total_ = min(total_, a.end_tile);
    // A last round of a few blocks could not keep the memory busy, so all rounds are made equal.
    const int count = total_ - a.first_tile;
    workers_ = ceil_div(count, max(ceil_div<int>(count, gridDim.x / a.splits), 1));
    item_ = blockIdx.x / a.splits < workers_ ? a.first_tile + blockIdx.x / a.splits : total_;
  }

  // Its end_chunk is 0 after the last.
  STRAIT_DEVICE Tile next() {
    if (taken_ == 0) {
      const int item = item_ + lane_id() * workers_;
      own_ = item < total_ ? find(item) : Tile{};
      item_ += kWarp * workers_;
    }
    const auto take = [&](int value) { return __shfl_sync(kAllLanes, value, taken_); };
    const Tile tile{{take(own_.rows.expert), take(own_.rows.first), take(own_.rows.count)},
                    take(own_.product),
                    take(own_.first_feature),
                    take(own_.first_chunk),
                    take(own_.end_chunk)};
    taken_ = (taken_ + 1) % kWarp;
    return tile;
  }

 private:
  STRAIT_DEVICE int row_tiles_of(const Product& p) const {
    return p.routed ? routed_tiles_ : ceil_div(a_.rows, kCudaTileRows);
  }
  STRAIT_DEVICE int count_of(const Product& p) const { return row_tiles_of(p) * weight_tiles(p); }

  STRAIT_DEVICE Tile find(int index) const {
    int product = 0;
    for (; index >= count_of(a_.products[product]); ++product)
      index -= count_of(a_.products[product]);
    const Product& p = a_.products[product];
    // A band of activations stays in the L2 cache while the weights pass.
    constexpr int kBand = 16;
    const int first = index / (kBand * weight_tiles(p)) * kBand;
    const int band = min(kBand, row_tiles_of(p) - first);
    index -= first * weight_tiles(p);
    const int chunks = chunks_of(p);
    const int rank = blockIdx.x % a_.splits;
    return {p.routed ? a_.sorted.tiles[first + index % band]
                     : ExpertTiles::dense_tile(first + index % band, a_.rows),
            product, index / band * (p.gated ? kHalfRows : kTileRows), chunks * rank / a_.splits,
            chunks * (rank + 1) / a_.splits};
  }

  const Arguments& a_;
  int routed_tiles_;
  int total_ = 0;
  int workers_;
  int item_;
  int taken_ = 0;
  Tile own_;
};

// A warp for each half. It fills the stages before the kernel's wait, where it can, and tells the
// multipliers of each tile. It asks for few stages at a time, since every other load of the card
// queues up behind them.
STRAIT_DEVICE void copy_weights(const Arguments& a, int half) {
  if (a.routes_are_new) await_previous();
  Turn turn;
  const uint64_t policy = a.reads_once ? kReadOnce : kReadAgain;
  Tiles tiles(a);
#pragma unroll 1
  for (Tile tile = tiles.next(); tile.end_chunk > 0; tile = tiles.next()) {
    const Product& p = a.products[tile.product];
    const CUtensorMap& map = a.maps[tile.product];
    const Fp8Rows layout{p.matrix.padded_rows, p.matrix.columns};
    const int first = tile.weight_row(p, half);
    const int row = pinned(first < 0 ? -1 : first + tile.rows.expert * p.matrix.rows);
    const int scale_row = row + 4 * lane_id();
    const bool scales_mine = p.x_scales && row >= 0 && scale_row < layout.rows;
    const std::byte* scales =
        p.matrix.data + layout.scale_at(p.matrix.scale_row(scale_row), tile.first_chunk);
    const int scale_step = pinned(4 * layout.rows);
    const bool is_whole = tile.weight_row(p, 1) >= 0;
    turn.await_empty();
    if (half == 0 && lane_id() == 0) turn.tile() = tile;
    __syncwarp();
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, turn.advance()) {
      turn.await_empty();
      if (const int lead = a.leads[turn.lap() == 0 ? 0 : 1]; is_whole && lead < kStages)
        turn.await_landed(lead);
      if (elect_lane()) {
        turn.landed().arrive_expecting(row >= 0 ? kHalfRows * kPanelRowBytes : 0);
        if (row >= 0) {
          copy_box(shared_address(memory().stages[turn.stage()].weights[half]), map, row, chunk,
                   policy, turn.landed());
        }
      }
      if (scales_mine) {
        copy_async(
            shared_address(&memory().weight_scales[turn.stage()][half * kHalfRows + 4 * lane_id()]),
            scales, true);
      }
      if (lane_id() == 0) turn.full().arrive();  // for the tile
      turn.full().arrive_after_copies();
      scales += scale_step;
    }
  }
  turn.await_empty();
  if (lane_id() == 0) {
    turn.tile().end_chunk = 0;
    turn.full().arrive();
  }
  turn.full().arrive();
}

// Rows past the end get the first row or keep what is there: they reach only sums that nobody
// reads.
STRAIT_DEVICE void gather_inputs(const Arguments& a, int thread) {
  constexpr int kRowsAtOnce = kGatherers / 8;
  constexpr int kEach = kCudaTileRows / kRowsAtOnce;
  Turn turn;
  if (a.routes_are_new) await_previous();
  // A thread looks up two rows, a tile ahead, and learns the others from the seven beside it.
  const auto own_row = [&](int i) { return (8 * i + thread % 8) * kRowsAtOnce + thread / 8; };
  Tiles tiles(a);
  Tile coming;
  int routes[kEach / 8];
  const auto look_ahead = [&] {
    coming = tiles.next();
#pragma unroll
    for (int i = 0; i < kEach / 8; ++i)
      routes[i] = own_row(i) < coming.rows.count ? coming.route(a, own_row(i)) : 0;
  };
  look_ahead();
#pragma unroll 1
  while (coming.end_chunk > 0) {
    const Tile tile = coming;
    const Product& p = a.products[tile.product];
    const int count = tile.rows.count;
    const int own[] = {routes[0] / p.routes_a_row, routes[1] / p.routes_a_row};
    const int stride = pinned(p.x.stride / 16);
    const int first_byte = tile.first_chunk * kPanelRowBytes + thread % 8 * 16;
    int left = pinned(p.x.width) - first_byte;
    const auto* source = reinterpret_cast<const uint4*>(p.x.data + first_byte);
    const float* scales[] = {p.x_scales[own[0]], p.x_scales[own[1]]};
    const bool scaled = pinned(static_cast<bool>(p.x_scales));
    look_ahead();
    if (turn.count() == 0) await_previous();
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, turn.advance()) {
      const Shared target =
          panel_piece(shared_address(memory().stages[turn.stage()].x), thread / 8, thread % 8);
      turn.await_empty();
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        if ((i == 2 || i % 4 == 0) && i * kRowsAtOnce >= count) break;
        const uint32_t offset = __shfl_sync(kAllLanes, own[i / 8] * stride, i % 8, 8);  // in pieces
        copy_async(target + i * kRowsAtOnce * kPanelRowBytes, source + offset, left > 0);
      }
#pragma unroll
      for (int i = 0; i < kEach / 8; ++i) {
        if (!scaled || own_row(i) >= count) continue;
        copy_word_async(shared_address(&memory().x_scales[turn.stage()][own_row(i)]),
                        scales[i] + chunk);
      }
      turn.full().arrive_after_copies();
      source += kPanelRowBytes / 16;
      left -= kPanelRowBytes;
    }
  }
  turn.await_empty();
  turn.full().arrive();
}

// A warpgroup's sums: its panel of each half's weight rows, by two panels of activation rows.
using Sums = Accumulator[2][2];

// The row of a half that a lane's sums at[..][0] belong to.
STRAIT_DEVICE int feature_of(int warp) { return 16 * warp + quad(); }

STRAIT_DEVICE float2 load_pair_now(const float2* source) {
  float2 pair;
  asm volatile("ld.volatile.shared.v2.f32 {%0,%1}, [%2];"
               : "=f"(pair.x), "=f"(pair.y)
               : "r"(shared_address(source))
               : "memory");
  return pair;
}

// Both scales join a chunk's FP8 sums as they are added in f32.
template <int kColumns, int kEarly>
STRAIT_DEVICE void add_scaled(Accumulator (&sums)[2], const Accumulator (&chunk)[2],
                              float2 weight_scales, const float2 (&early)[kEarly],
                              const float2* x_scales) {
#pragma unroll
  for (int block = 0; block < kColumns / 8; ++block) {
    const float2 pair = block < kEarly ? early[block % kEarly] : x_scales[4 * block];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[block / 8].at[block % 8][i] += chunk[block / 8].at[block % 8][i] *
                                          (i < 2 ? weight_scales.x : weight_scales.y) *
                                          (i % 2 == 0 ? pair.x : pair.y);
    }
  }
}

// A half without weights gets sums that nobody reads.
template <int kColumns, bool kFp8>
STRAIT_DEVICE void accumulate(Sums& sums, int chunks, int warp, Turn& turn) {
  // Narrow tiles leave registers for both halves at once.
  constexpr int kAtOnce = kColumns <= 64 ? 2 : 1;
  Accumulator chunk[kAtOnce][2];
#pragma unroll 1
  for (; chunks > 0; --chunks, turn.advance()) {
    const Stage& stage = memory().stages[turn.stage()];
    const auto multiply_half = [&](int half, Accumulator(&target)[2]) {
      multiply_columns<kColumns, kFp8>(target,
                                       shared_address(stage.weights[half]) + warp / 4 * kPanelBytes,
                                       shared_address(stage.x));
    };
    turn.await_full();
    turn.await_landed();
    if constexpr (kFp8) {
#pragma unroll
      for (int first = 0; first < 2; first += kAtOnce) {
        // Loads are slow while products read shared memory, so as many as registers allow go first.
        float2 weight_scales[kAtOnce];
        float2 early[kColumns < 128 ? kColumns / 8 : 6];
        const auto* x_scales =
            reinterpret_cast<const float2*>(memory().x_scales[turn.stage()]) + quad_lane();
        begin_products();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          multiply_half(first + i, chunk[i]);
          end_products();
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const float* mine =
              &memory().weight_scales[turn.stage()][(first + i) * kHalfRows + feature_of(warp)];
          weight_scales[i] = {mine[0], mine[8]};
        }
#pragma unroll
        for (int i = 0; i < std::size(early); ++i) early[i] = load_pair_now(x_scales + 4 * i);
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          i + 1 < kAtOnce ? await_products<1>() : await_products();
          settle(chunk[i][0]);
          if (kColumns > 64) settle(chunk[i][1]);
          add_scaled<kColumns>(sums[first + i], chunk[i], weight_scales[i], early, x_scales);
        }
      }
    } else {
      run_products(
          [&] {
            multiply_half(0, sums[0]);
            multiply_half(1, sums[1]);
          },
          Idle{}, sums[0], sums[1]);
    }
    __syncwarp();
    if (lane_id() == 0) turn.empty().arrive();
  }
}

template <bool kFp8>
STRAIT_DEVICE void accumulate_rows(int rows, Sums& sums, int chunks, int warp, Turn& turn) {
  if (kFp8 && rows <= 16) return accumulate<16, true>(sums, chunks, warp, turn);
  if (rows <= 32) return accumulate<32, kFp8>(sums, chunks, warp, turn);
  if (rows <= 64) return accumulate<64, kFp8>(sums, chunks, warp, turn);
  if (kFp8 && rows <= 96) return accumulate<96, true>(sums, chunks, warp, turn);
  accumulate<128, kFp8>(sums, chunks, warp, turn);
}

STRAIT_DEVICE void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kMultipliers) : "memory");
}

// A projection's results are rounded before a SwiGlu takes them. An expert's are not.
STRAIT_DEVICE float gate(float by, float up, bool routed) {
  const float2 both = routed ? float2{by, up} : unpack(pack(by, up));
  return silu(both.x) * both.y;
}

// Turns the sums in shared memory, a pass at a time, so that each row is written in one run. A
// gated tile is half as wide, and two of its rows lie side by side there.
template <bool kGated>
STRAIT_DEVICE void write_whole(const Product& p, const Tile& tile, Sums& sums, int warp) {
  constexpr int kBlocksASquare = kGated ? 2 : 1;
  constexpr int kRows = kBlocksASquare * kRowsAPass;
  const int count = tile.rows.count;
  if constexpr (kGated) {
    const bool routed = p.routed;
#pragma unroll
    for (int block = 0; block < 16; ++block) {
      if (block % 2 == 0 && 8 * block >= count) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[0][block / 8].at[block % 8][i];
        sum = gate(sum, sums[1][block / 8].at[block % 8][i], routed);
      }
    }
  }
  const Result out = p.out;
  const int feature = tile.first_feature + lane_id() % (kGated ? 16 : 32) * kPiece;
  const int end = feature < p.width ? count : 0;
  const Shared mine = shared_address(
      &memory()
           .results[lane_id() % 8][lane_id() / 16 * kHalfRows + 16 * warp + lane_id() / 8 % 2 * 8]);
#pragma unroll 1
  for (int first = 0; first < count; first += kRows) {
    if (first > 0) sync_multipliers();
#pragma unroll
    for (int block = 0; block < 16; block += kBlocksASquare) {
      if (8 * block / kRows * kRows != first) continue;
      const float (&left)[4] = sums[0][block / 8].at[block % 8];
      const float (&right)[4] = sums[kGated ? 0 : 1][block / 8].at[block % 8 + kBlocksASquare - 1];
      store_transposed(mine + 8 * block % kRows / kBlocksASquare * sizeof(memory().results[0]),
                       {pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
                        pack(right[2], right[3])});
    }
    sync_multipliers();
    uint4 pieces[kRowsAPass / 8];
    int routes[kRowsAPass / 8];
    const auto row_of = [&](int i) {
      return first + 8 * i * kBlocksASquare + warp + (kGated ? lane_id() / 16 * 8 : 0);
    };
#pragma unroll
    for (int i = 0; i < kRowsAPass / 8; ++i) {
      pieces[i] =
          *reinterpret_cast<const uint4*>(&memory().results[8 * i + warp][lane_id() * kPiece]);
      routes[i] = memory().routes[row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kRowsAPass / 8; ++i) {
      if constexpr (kGated) {
        store_whole_warp(out, routes[i], feature, pieces[i], row_of(i) < end);
      } else if (row_of(i) < end) {
        *reinterpret_cast<uint4*>(out.plain[routes[i]] + feature) = pieces[i];
      }
    }
  }
}

// Each block of the cluster adds up some of the rows, in a fixed order, with half a warp on half of
// a row. This tile is the block's only one, so the stages are free.
STRAIT_DEVICE void write_split(const Product& p, const Tile& tile, Sums& sums, int warp,
                               int splits) {
#pragma unroll
  for (int block = 0; block < 16; ++block) {
    if (8 * block >= tile.rows.count) break;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The second halves of the pieces follow all the first ones, so that loads have no gaps.
      const int piece = i / 4 * (kHalfRows / kPiece) + 2 * warp + i / 2 % 2;
      memory().partials[8 * block + 2 * quad_lane() + i % 2]
                       [quad() / 4 * kHalfRows + 4 * piece + quad() % 4] =
          sums[i / 4][block / 8].at[block % 8][i % 4];
    }
  }
  sync_cluster();
  const int column = lane_id() * kPiece;
#pragma unroll 1
  for (int row = blockIdx.x % splits + warp * splits; row < tile.rows.count; row += 8 * splits) {
    float4 parts[kMostSplits][2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kMostSplits; ++i) {
      if (i / 2 >= splits) continue;
      parts[i / 2][i % 2] = load_from(
          i / 2, shared_address(&memory().partials[row][i % 2 * kHalfRows + 4 * lane_id()]));
    }
    Piece sum{};
#pragma unroll
    for (const auto& [low, high] : parts) {
      const float terms[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      sum = Piece::of([&](int i) { return sum[i] + terms[i]; });
    }
    const int feature = tile.first_feature + column;
    if (p.gated) {
      sum = Piece::of(
          [&](int i) { return gate(sum[i], __shfl_down_sync(kAllLanes, sum[i], 16), false); });
      store_whole_warp(p.out, tile.rows.first + row, feature, sum.bits(),
                       feature < p.width && column < kHalfRows);
    } else if (feature < p.width) {
      sum.store(p.out.plain[tile.rows.first + row] + feature);
    }
  }
  meet_cluster();
}

STRAIT_DEVICE void multiply_tiles(const Arguments& a, int warp) {
  await_previous();
  for (Turn turn;;) {
    turn.await_full();
    if (turn.tile().end_chunk == 0) return;
    const Tile tile = turn.tile();
    const Product& p = a.products[tile.product];
    const int route = threadIdx.x < tile.rows.count ? tile.route(a, threadIdx.x) : 0;
    Sums sums;
    if (p.bias.data != nullptr && tile.first_chunk == 0) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = max(tile.weight_row(p, half), 0) + feature_of(warp);
        const float bias[] = {element(p.bias, min(row, p.matrix.rows - 1)),
                              element(p.bias, min(row + 8, p.matrix.rows - 1))};
        for (Accumulator& each : sums[half])
          each.for_each([&](float& sum, int lower, int) { sum = bias[lower]; });
      }
    }
    const int chunks = tile.end_chunk - tile.first_chunk;
    p.x_scales ? accumulate_rows<true>(tile.rows.count, sums, chunks, warp, turn)
               : accumulate_rows<false>(tile.rows.count, sums, chunks, warp, turn);
    sync_multipliers();
    if (a.splits > 1) return write_split(p, tile, sums, warp, a.splits);
    if (threadIdx.x < kCudaTileRows) memory().routes[threadIdx.x] = route;
    p.gated ? write_whole<true>(p, tile, sums, warp) : write_whole<false>(p, tile, sums, warp);
  }
}

#endif

// No schedule asks for it on other cards; see DeviceInfo::fp8_products.
__global__ void __launch_bounds__(kThreads, 1) direct_kernel(const __grid_constant__ Arguments a) {
#ifdef STRAIT_HOPPER
  touch_arguments(a.products, warp_id());
  if (Turn turn; threadIdx.x == 0) {
    turn.open(2 + kWarpgroup, kMultipliers / kWarp);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) turn.landed(stage).open(2);
  }
  publish();
  if (const int warp = warp_id(); warp < kMultipliers / kWarp) {
    grow_registers<224>();
    multiply_tiles(a, warp);
  } else {
    shrink_registers<56>();
    if (threadIdx.x >= kThreads - kGatherers) {
      gather_inputs(a, threadIdx.x % kGatherers);
    } else {
      copy_weights(a, warp % 2);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }
  await_previous();
#endif
}

// The most blocks that each of so many tiles can have, with all of them running at once.
int splits_for(Gpu& gpu, int tiles, int chunks) {
  int splits = std::min({kMostSplits, ceil_div(chunks, 2), gpu.multiprocessors / tiles});
  while (splits > 1 && gpu.most_clusters(reinterpret_cast<const void*>(direct_kernel), kThreads,
                                         sizeof(Memory), splits) < tiles) {
    --splits;
  }
  return std::max(splits, 1);
}

// For so many tiles from a.first_tile on.
void start(Gpu& gpu, Arguments& a, int tiles) {
  const int blocks = std::min(tiles, gpu.multiprocessors) * a.splits;
  // With few rows the memory is the limit, and other kernels still run during the first lap.
  const auto lead = [&](int half_stages) {
    return a.reads_once ? ceil_div(half_stages * gpu.multiprocessors, 2 * blocks) : kStages;
  };
  a.leads[1] = lead(4);
  a.leads[0] = a.routes_are_new ? a.leads[1] : lead(1);
  gpu.launch(reinterpret_cast<const void*>(direct_kernel), blocks, kThreads, sizeof(Memory), &a,
             true, a.splits);
}

}  // namespace

void direct_matmul(const Call& call, std::span<const Product> products, int rows) {
  Arguments a{.count = static_cast<int>(products.size()),
              .rows = rows,
              .routes_are_new = call.launch.find<op::ExpertsUp>() != nullptr,
              .reads_once = rows <= kCudaTileRows,
              .splits = 1,
              .end_tile = INT_MAX};
  int tiles = 0;
  int chunks = INT_MAX;
  for (int i = 0; i < a.count; ++i) {
    a.products[i] = products[i];
    a.maps[i] = map_matrix(call, products[i].matrix, kHalfRows, 1);
    if (products[i].routed) a.sorted = ExpertTiles::of(call);
    tiles += weight_tiles(products[i]) * ceil_div(rows, kCudaTileRows);
    chunks = std::min(chunks, chunks_of(products[i]));
  }
  const int multiprocessors = call.gpu.multiprocessors;
  if (a.sorted.order != nullptr) {
    a.reads_once = rows <= 4 * kCudaTileRows;  // an expert then seldom has two tiles
    return start(call.gpu, a, multiprocessors);
  }
  // A few tiles too many would leave half the card idle. They follow in clusters instead.
  if (tiles > multiprocessors && tiles <= multiprocessors + multiprocessors / kMostSplits) {
    a.end_tile = multiprocessors;
    start(call.gpu, a, multiprocessors);
    a.first_tile = std::exchange(a.end_tile, tiles);
    tiles -= multiprocessors;
  }
  a.splits = splits_for(call.gpu, tiles, chunks);
  start(call.gpu, a, tiles);
}

}  // namespace strait::cuda
