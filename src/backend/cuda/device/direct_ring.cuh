#pragma once

#include "backend/cuda/device/direct_tiles.cuh"
#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/turn.cuh"

// The shared memory of a direct product, and the warpgroup that fills it.
namespace strait::cuda::direct {

inline constexpr int kGatherers = 2 * kWarp;
inline constexpr int kMultipliers = 2 * kWarpgroup;
inline constexpr int kRowsAPass = 32;

struct Memory {
  Act results[kRowsAPass][kTileRows + kPiece];
  int routes[kCudaTileRows];
  Tile tiles[2][Ring::kMostStages];   // by the turn of their first stage
  Barrier landed[Ring::kMostStages];  // for the weights alone
};
static_assert(sizeof(Memory) <= kRingAt);

STRAIT_DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared_memory()); }
STRAIT_DEVICE Tile& tile_of(const Turn& turn) {
  return memory().tiles[turn.lap() & 1][turn.stage()];
}
STRAIT_DEVICE Shared stage_of(const Turn& turn) {
  return shared_address(shared_memory()) + kRingAt + turn.offset();
}

STRAIT_DEVICE void open_barriers(int warp) {
  Turn::open_barriers(warp, 2 + kWarpgroup, kMultipliers);
  if (warp < Ring::kMostStages && lane_id() == 0) memory().landed[warp].open(2);
}

// Nothing may let the next kernel start before this; see Arguments::beside_previous.
STRAIT_DEVICE void await_input(const Arguments& a) {
  if (!a.beside_previous) wait_for_previous();
  let_next_start();
}

// The barrier counts the gatherers' copies once they have landed, so wgmma reads them with no
// fence, as it does in FlashAttention-3's paged loop.
STRAIT_DEVICE Shared await_stage(const Turn& turn) {
  turn.await_full();
  memory().landed[turn.stage()].await(turn.lap());
  return stage_of(turn);
}

// One thread tells of a gated tile, once all have written their results.
STRAIT_DEVICE void relay(const Arguments& a, const Tile& tile) {
  asm volatile(
      "red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&a.sorted.tiles[tile.of_input].finished)
      : "memory");
}

// Each block does its gated tiles first, and all get to run (see claim_waiting()), so this ends.
STRAIT_DEVICE void await_relayed(const Arguments& a, const Tile& tile) {
  for (int finished = 0; finished < weight_tiles(a.products[0]);) {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(finished)
                 : "l"(&a.sorted.tiles[tile.of_input].finished)
                 : "memory");
  }
}

// A warp for each half. It fills the stages before the kernel's wait, where it can, and tells the
// multipliers of each tile. It asks for few stages at a time, since every other load of the card
// queues up behind them.
STRAIT_DEVICE void copy_weights(const Arguments& a, int half) {
  if (a.routes_are_new) await_previous();
  Turn turn(a.ring);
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
    const int bytes = pinned(row >= 0 ? a.half_bytes[tile.product] : 0);
    const int box_row = pinned(p.matrix.is_bricks() ? row / Bricks::kRows : row);
    const bool is_whole = tile.weight_row(p, 1) >= 0;
    turn.await_empty();
    if (half == 0 && lane_id() == 0) tile_of(turn) = tile;
    __syncwarp();
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, turn.advance()) {
      turn.await_empty_for_engine();
      if (const int lead = a.leads[turn.lap() == 0 ? 0 : 1]; is_whole && lead < a.ring.stages) {
        const int back = turn.stage() - lead;
        memory().landed[back < 0 ? back + a.ring.stages : back].await(turn.lap() - (back < 0));
      }
      if (elect_lane()) {
        Barrier& landed = memory().landed[turn.stage()];
        landed.arrive_expecting(bytes);
        if (bytes > 0) copy_box(stage_of(turn) + half * bytes, map, box_row, chunk, policy, landed);
      }
      if (scales_mine) {
        copy_async(
            stage_of(turn) + kWeightScalesAt + (half * kHalfRows + 4 * lane_id()) * sizeof(float),
            scales, true);
      }
      if (lane_id() == 0) turn.full().arrive();  // for the tile
      turn.full().arrive_after_copies();
      scales += scale_step;
    }
  }
  turn.await_empty();
  if (lane_id() == 0) {
    tile_of(turn).end_chunk = 0;
    turn.full().arrive();
  }
  turn.full().arrive();
}

// Rows past the end get the first row or keep what is there: they reach only sums that nobody
// reads.
STRAIT_DEVICE void gather_inputs(const Arguments& a, int thread) {
  constexpr int kRowsAtOnce = kGatherers / 8;
  constexpr int kEach = kCudaTileRows / kRowsAtOnce;
  Turn turn(a.ring);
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
    const int strips = pinned(strips_of(p));
    const int first_byte = tile.first_chunk * strips * kPanelRowBytes + thread % 8 * 16;
    int left = pinned(p.x.width) - first_byte;
    const auto* source = reinterpret_cast<const uint4*>(p.x.data + first_byte);
    const float* scales[] = {p.x_scales[own[0]], p.x_scales[own[1]]};
    const bool scaled = pinned(static_cast<bool>(p.x_scales));
    look_ahead();
    if (turn.lap() == 0 && turn.offset() == 0) await_input(a);
    if (a.relay_ratio > 0 && tile.product == a.count - 1) await_relayed(a, tile);
#pragma unroll 1
    for (int chunk = tile.first_chunk; chunk < tile.end_chunk; ++chunk, turn.advance()) {
      Shared target = panel_piece(stage_of(turn) + a.x_at, thread / 8, thread % 8);
      turn.await_empty();
#pragma unroll 1
      for (int strip = 0; strip < strips; ++strip) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          const int done = i * kRowsAtOnce;
          if (done == gathered_rows(done) && done >= count) break;
          const uint32_t pieces = __shfl_sync(kAllLanes, own[i / 8] * stride, i % 8, 8);
          copy_async(target + done * kPanelRowBytes, source + pieces, left > 0);
        }
        target += a.strip_bytes;
        source += kPanelRowBytes / 16;
        left -= kPanelRowBytes;
      }
#pragma unroll
      for (int i = 0; i < kEach / 8; ++i) {
        if (!scaled || own_row(i) >= count) continue;
        copy_word_async(stage_of(turn) + kXScalesAt + own_row(i) * sizeof(float),
                        scales[i] + chunk);
      }
      turn.full().arrive_after_copies();
    }
  }
  turn.await_empty();
  turn.full().arrive();
}

}  // namespace strait::cuda::direct
