#pragma once

#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/device/turn.cuh"
#include "backend/cuda/kernels/short_product.h"
#include "plan/cuda_packing.h"

// The order in which a block of a short product takes its weights, and the warp that copies them.
namespace strait::cuda::short_product {

// A block's share of the work. It takes every `blocks`-th tile from `first_tile` on.
struct Share {
  int first_part = 0;
  int job;
  int first_row;  // of the input
  int first_tile;
  int blocks;
  int tiles;  // of the matrix
  int items;  // in all groups of a step
  int team_shift;

  STRAIT_DEVICE explicit Share(const Arguments& a, int index = blockIdx.x) {
    int block = index;
#pragma unroll
    for (int i = 1; i < kCudaMaxSegments; ++i) {
      if (index >= a.first_blocks[i]) first_part = i, block = index - a.first_blocks[i];
    }
    const Part& part = a.parts[first_part];
    blocks = part.blocks;
    job = quotient(block, blocks);
    first_row = quotient(job, a.jobs_a_row);
    first_tile = block - job * blocks;
    tiles = part.tiling.tiles();
    team_shift = part.team_shift;
    items = (quotient(tiles - 1 - first_tile, blocks) >> (kWarpsShift - team_shift)) + 1;
  }

  // It may be past the end.
  STRAIT_DEVICE int tile(int item, int warp) const {
    return first_tile + ((item * kWarps + warp) >> team_shift) * blocks;
  }
};

STRAIT_DEVICE Turn first_turn(const Part& part) {
  Turn turn({part.stage_bytes, part.stages});
  turn.pin();
  return turn;
}

// In the first stage. The warps that share a copy have their upper halves and then their lower
// ones.
STRAIT_DEVICE Shared place_of_half(const Part& part, int warp, int half) {
  return shared_address(shared_memory()) +
         (warp + (((warp >> part.copy_shift) + half) << part.copy_shift)) * part.half_bytes;
}

STRAIT_DEVICE Shared place_of_scales(int warp) {
  return shared_address(shared_memory()) + kScalesAt + warp * kSpanScaleBytes;
}

// Copies a part's items. Four lanes stand for a warp, two on each half of its span. One warp must
// keep up with the memory, so little is left to work out for each item.
class Copier {
 public:
  STRAIT_DEVICE Copier(const Part& part, const CUtensorMap& map)
      : part_(part),
        map_(map),
        tiling_{pinned(part.tiling.rows), pinned(part.tiling.gated)},
        is_bricks_(pinned(part.matrix.is_bricks())),
        target_(place_of_half(part, quad(), half_)),
        scales_target_(place_of_scales(quad()) + 16 * quad_lane()),
        scale_rows_(pinned(part.matrix.scale_row(-1))),
        row_step_(pinned(is_bricks_ ? ceil_div<unsigned>(part.matrix.columns, Bricks::kColumns) *
                                          (part.half_bytes >> 1)
                                    : 4)) {}

  // At a span of a row, in the step to come.
  STRAIT_DEVICE void aim(int span, bool exists) {
    const WeightView& matrix = part_.matrix;
    const int spans = 1 << part_.copy_shift;
    const int before = quad() & (spans - 1);
    span_ = span;
    exists_ = exists;
    // A run of bricks ends with its row, and another expert's may follow.
    const bool opens_run = lane_id() % 2 == 0 && (before == 0 || span == 0);
    const int run = is_bricks_ ? min(spans - before, part_.row_spans - span) : spans;
    bytes_ = opens_run ? run * part_.half_bytes : 0;
    has_scales_ = !is_bricks_ && matrix.format != Format::kFloat;
    source_ = matrix.data + (is_bricks_ ? span * part_.half_bytes
                                        : Fp8Rows{matrix.padded_rows, matrix.row_bytes}.scale_at(
                                              lane_id() % 2 * 4, 2 * span));
    const bool has_second = span * kSpanBytes + kCudaChunkBytes < matrix.row_bytes;
    to_next_scales_ = has_second ? sizeof(float) * matrix.padded_rows : 0;
  }

  // Calls wait() just before it starts.
  template <class Wait>
  STRAIT_DEVICE void copy(int tile, int group, const Turn& turn, Wait wait) const {
    const bool exists = exists_ && 16 * tile < tiling_.rows;
    const int row = tiling_.row_of(tile, half_, group);
    const std::byte* source =
        source_ + uint64_t{unsigned(is_bricks_ ? row >> 3 : row & scale_rows_)} * row_step_;
    asm volatile("" : "+l"(source));
    wait();
    copy_codes(row, source, exists, turn);
    if (has_scales_ && exists) {
      copy_async(scales_target_ + turn.offset(), source, true);
      copy_async(scales_target_ + turn.offset() + kSpanScaleBytes / 2, source + to_next_scales_,
                 to_next_scales_ > 0);
    }
    turn.full().arrive_after_copies();
  }

 private:
#ifdef STRAIT_HOPPER
  STRAIT_DEVICE void copy_codes(int row, const std::byte* bricks, bool exists,
                                const Turn& turn) const {
    if (!exists || bytes_ == 0) return;
    turn.full().expect(bytes_);
    const Shared target = target_ + turn.offset();
    if (is_bricks_) return copy_bulk(target, bricks, bytes_, kReadOnce, turn.full());
    copy_box(target, map_, row, 2 * span_, kReadOnce, turn.full());
  }
#else
  // The whole warp copies one half of a span after another.
  STRAIT_DEVICE void copy_codes(int row, const std::byte* bricks, bool exists,
                                const Turn& turn) const {
    const std::byte* data = part_.matrix.data;
    const int row_bytes = part_.matrix.row_bytes;
    const int64_t mine = is_bricks_ ? bricks - data : int64_t{row} * row_bytes + span_ * kSpanBytes;
#pragma unroll 1
    for (int lane = 0; lane < kWarp; lane += 2) {
      const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      if (!of_lane(exists)) continue;
      const std::byte* source = data + of_lane(mine);
      const Shared target = of_lane(target_) + turn.offset();
      const int left = row_bytes - of_lane(span_) * kSpanBytes;
      for (int at = 16 * lane_id(); at < part_.half_bytes; at += 16 * kWarp) {
        const int down = at / kSpanBytes;
        const int across = at % kSpanBytes;
        if (is_bricks_) {
          copy_async(target + at, source + at, true);
        } else {
          copy_async(panel_piece(target + across / kCudaChunkBytes * 8 * kCudaChunkBytes, down,
                                 across % kCudaChunkBytes / 16),
                     source + down * row_bytes + across, across < left);
        }
      }
    }
  }
#endif

  const Part& part_;
  const CUtensorMap& map_;
  Tiling tiling_;
  bool is_bricks_;
  int half_ = quad_lane() / 2;
  Shared target_;
  Shared scales_target_;
  int scale_rows_;     // a mask
  unsigned row_step_;  // in bytes, to the next row of bricks or of scales
  int span_;
  bool exists_;
  bool has_scales_;
  int bytes_;                // that the lane asks the copy engine for
  const std::byte* source_;  // of the first row's bricks, or its scales
  uint32_t to_next_scales_;
};

// It asks for few items at a time: with more than about 40 KB on their way to each multiprocessor,
// every load of the card queues up behind them. learn_experts() gives lane j the expert of choice
// j.
template <class LearnExperts>
STRAIT_DEVICE void copy_weights(const Arguments& a, const Share& share,
                                LearnExperts learn_experts) {
  const Part& first_part = a.parts[share.first_part];
  const int first_choice = share.job - share.first_row * a.jobs_a_row;
  const int team = 1 << share.team_shift;
  const int group_items = first_part.group_items;
  const int tiles_an_item = share.tile(1, 0) - share.tile(0, 0);
  const int leads[] = {pinned<int>(first_part.early_lead), pinned<int>(first_part.lead)};
  Turn turn = first_turn(first_part);
  Turn oldest = turn;
  int on_their_way = 0;
  const auto await_room = [&] {
    if (on_their_way < (turn.lap() == 0 ? leads[0] : leads[1])) {
      ++on_their_way;
    } else {
      oldest.await_full();
      oldest.advance();
    }
    turn.await_empty_for_engine();
  };
  int experts = 0;
  bool knows_experts = false;
#pragma unroll 1
  for (int group = 0; group < share.items; group += group_items) {
#pragma unroll 1
    for (int index = share.first_part; index < share.first_part + a.added_parts; ++index) {
      const Part& part = a.parts[index];
      const bool routed = pinned(part.routed);
      Copier copier(part, a.maps[index]);
#pragma unroll 1
      for (int first = 0; first < part.spans; first += team) {
        const int span = first + (quad() & (team - 1));
        const int choice = quotient(span, part.row_spans);
        copier.aim(span - choice * part.row_spans, span < part.spans);
        int tile = share.tile(group, quad());
        if (routed && !std::exchange(knows_experts, true)) experts = learn_experts();
        const int expert = routed ? __shfl_sync(kAllLanes, experts, first_choice + choice) : 0;
#pragma unroll 1
        for (int left = min(group_items, share.items - group); left > 0; --left) {
          copier.copy(tile, expert, turn, await_room);
          tile += tiles_an_item;
          turn.advance();
        }
      }
    }
  }
}

}  // namespace strait::cuda::short_product
