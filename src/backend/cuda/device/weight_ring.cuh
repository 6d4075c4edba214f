#pragma once

#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/kernels/short_product.h"
#include "plan/cuda_packing.h"

// The order in which a block of a short product takes its weights, and the warp that copies them.
namespace strait::cuda::short_product {

// A block's share of the work. It takes every `blocks`-th tile from `first_tile` on.
struct Share {
  int first_part;
  int end_part;
  int job;
  int first_row;  // of the input
  int first_tile;
  int blocks;
  int tiles;  // of the matrix
  int items;  // in all groups of a step
  int tile_shift;

  STRAIT_DEVICE explicit Share(const Arguments& a) : first_part(0) {
#pragma unroll
    for (int i = 1; i < kCudaMaxSegments; ++i) {
      if (blockIdx.x >= a.parts[i].first_block) first_part = i;
    }
    end_part = a.adds_parts ? a.part_count : first_part + 1;
    const Part& part = a.parts[first_part];
    blocks = part.blocks;
    job = quotient(blockIdx.x - part.first_block, blocks);
    first_row = quotient(job, a.jobs_a_row);
    first_tile = blockIdx.x - part.first_block - job * blocks;
    tiles = part.tiling.tiles();
    tile_shift = part.tile_shift;
    items = (quotient(tiles - 1 - first_tile, blocks) >> (kWarpsShift - tile_shift)) + 1;
  }

  // It may be past the end.
  STRAIT_DEVICE int tile(int item, int warp) const {
    return first_tile + ((item * kWarps + warp) >> tile_shift) * blocks;
  }
};

// One step of a group.
struct Cursor {
  int first_item;
  int part;
  int first_expert;
  int first_span;

  STRAIT_DEVICE int expert_of(const Part& p, int warp) const {
    return first_expert + ((warp & ((1 << p.tile_shift) - 1)) >> p.team_shift);
  }
  STRAIT_DEVICE int span_of(const Part& p, int warp) const {
    return first_span + (warp & ((1 << p.team_shift) - 1));
  }
  STRAIT_DEVICE bool has_work(const Part& p, int warp) const {
    return expert_of(p, warp) < p.experts && span_of(p, warp) < p.spans;
  }
  STRAIT_DEVICE int items(const Part& p, const Share& share) const {
    return min(p.group_items, share.items - first_item);
  }

  STRAIT_DEVICE void advance(const Part& p, const Share& share) {
    if ((first_span += 1 << p.team_shift) < p.spans) return;
    first_span = 0;
    if ((first_expert += 1 << (p.tile_shift - p.team_shift)) < p.experts) return;
    first_expert = 0;
    if (++part < share.end_part) return;
    part = share.first_part;
    first_item += p.group_items;
  }
};

// A place in the ring. An item has each team's upper halves and then its lower ones.
struct Turn {
  int stage = 0;
  int lap = 0;

  STRAIT_DEVICE static auto& barriers() {
    __shared__ Barrier full_and_empty[2][kMostStages];
    return full_and_empty;
  }
  STRAIT_DEVICE Barrier& full() const { return barriers()[0][stage]; }
  STRAIT_DEVICE Barrier& empty() const { return barriers()[1][stage]; }
  STRAIT_DEVICE int offset(const Part& p) const { return stage * p.stage_bytes; }
  STRAIT_DEVICE void advance(const Part& p) {
    if (++stage == p.stages) stage = 0, ++lap;
  }

  STRAIT_DEVICE static int place_in_item(const Part& p, int warp, int half) {
    return (warp + ((warp >> p.team_shift) + half << p.team_shift)) * p.half_bytes;
  }
};

// Copies a step's items. Four lanes stand for a warp, two on each half of its span.
class Copier {
 public:
  STRAIT_DEVICE Copier(const Part& part, const CUtensorMap& map, const Cursor& cursor)
      : part_(part),
        map_(map),
        span_(cursor.span_of(part, quad())),
        place_(shared_address(shared_memory()) + Turn::place_in_item(part, quad(), half())),
        opens_team_(span_ == cursor.first_span && lane_id() % 2 == 0) {}

  STRAIT_DEVICE void copy(TileRows rows, bool exists, const Turn& turn) const {
    const int row = half() == 0 ? rows.upper : rows.lower;
    copy_codes(row, exists, turn);
    const WeightView& matrix = part_.matrix;
    if (exists && matrix.row_bytes > 0 && matrix.format != Format::kFloat) {
      const Fp8Rows layout{matrix.padded_rows, matrix.row_bytes};
      const std::byte* scales = matrix.data + layout.scale_at(row + lane_id() % 2 * 4, 2 * span_);
      const Shared target = shared_address(shared_memory()) + turn.offset(part_) + kScalesAt +
                            quad() * kSpanScaleBytes + 16 * quad_lane();
      copy_async(target, scales, true);
      copy_async(target + kSpanScaleBytes / 2, scales + int64_t{4} * layout.rows,
                 span_ * kSpanBytes + kCudaChunkBytes < matrix.row_bytes);
    }
    turn.full().arrive_after_copies();
  }

 private:
  STRAIT_DEVICE static int half() { return quad_lane() / 2; }

  STRAIT_DEVICE const std::byte* bricks_of(int row) const {
    const int across = ceil_div<unsigned>(part_.matrix.columns, Bricks::kColumns);
    return part_.matrix.data + (int64_t{row >> 3} * across + 2 * span_) * (part_.half_bytes / 2);
  }

#ifdef STRAIT_HOPPER
  // The copy engine takes half of all a team's spans at once.
  STRAIT_DEVICE void copy_codes(int row, bool exists, const Turn& turn) const {
    if (!exists || !opens_team_) return;
    const Shared target = place_ + turn.offset(part_);
    if (part_.matrix.row_bytes > 0) {
      turn.full().expect(part_.half_bytes << part_.team_shift);
      copy_box(target, map_, row, 2 * span_, kReadOnce, turn.full());
    } else {
      const int bytes = min(1 << part_.team_shift, part_.spans - span_) * part_.half_bytes;
      turn.full().expect(bytes);
      copy_bulk(target, bricks_of(row), bytes, kReadOnce, turn.full());
    }
  }
#else
  // The whole warp copies one half of a span after another.
  STRAIT_DEVICE void copy_codes(int row, bool exists, const Turn& turn) const {
    const int row_bytes = part_.matrix.row_bytes;
    const std::byte* mine = row_bytes > 0
                                ? part_.matrix.data + int64_t{row} * row_bytes + span_ * kSpanBytes
                                : bricks_of(row);
#pragma unroll 1
    for (int lane = 0; lane < kWarp; lane += 2) {
      if (!__shfl_sync(kAllLanes, exists, lane)) continue;
      const std::byte* source =
          part_.matrix.data + __shfl_sync(kAllLanes, mine - part_.matrix.data, lane);
      const Shared target = __shfl_sync(kAllLanes, place_, lane) + turn.offset(part_);
      const int left = row_bytes - __shfl_sync(kAllLanes, span_, lane) * kSpanBytes;
      for (int at = 16 * lane_id(); at < part_.half_bytes; at += 16 * kWarp) {
        const int down = at / kSpanBytes;
        const int across = at % kSpanBytes;
        if (row_bytes > 0) {
          copy_async(panel_piece(target + across / kCudaChunkBytes * 8 * kCudaChunkBytes, down,
                                 across % kCudaChunkBytes / 16),
                     source + down * row_bytes + across, across < left);
        } else {
          copy_async(target + at, source + at, true);
        }
      }
    }
  }
#endif

  const Part& part_;
  const CUtensorMap& map_;
  int span_;
  Shared place_;
  bool opens_team_;
};

// Lane j brings the expert of choice j. It asks for few items at a time: with more than 32 KB on
// their way to each multiprocessor, every load of the card queues up behind them.
STRAIT_DEVICE void copy_weights(const Arguments& a, const Share& share, int chosen_expert) {
  const int first_choice = share.job - share.first_row * a.jobs_a_row;
  Turn turn;
  Turn oldest;
  int on_their_way = 0;
#pragma unroll 1
  for (Cursor cursor{0, share.first_part}; cursor.first_item < share.items;) {
    const Part& part = a.parts[cursor.part];
    const Copier copier(part, a.maps[cursor.part], cursor);
    const int expert =
        __shfl_sync(kAllLanes, chosen_expert, first_choice + cursor.expert_of(part, quad()));
    const bool has_work = cursor.has_work(part, quad());
#pragma unroll 1
    for (int item = 0; item < cursor.items(part, share); ++item, ++on_their_way) {
      const int tile = share.tile(cursor.first_item + item, quad());
      const TileRows rows = part.tiling.rows_of(tile, part.routed ? expert : 0);
      if (on_their_way >= (turn.lap == 0 ? part.early_lead : part.lead)) {
        oldest.full().await(oldest.lap);
        oldest.advance(part);
        --on_their_way;
      }
      turn.empty().await(turn.lap - 1);
      copier.copy(rows, has_work && tile < share.tiles, turn);
      turn.advance(part);
    }
    cursor.advance(part, share);
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace strait::cuda::short_product
