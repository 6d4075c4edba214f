#pragma once

#include "backend/cuda/device/hopper.cuh"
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

// A place in the ring.
class Turn {
 public:
  // Each warp opens those of a stage.
  STRAIT_DEVICE static void open_barriers(int warp) {
    if (warp >= kMostStages || lane_id() != 0) return;
    barriers()[warp][0].open(kWarp);
    barriers()[warp][1].open(kWarps);
  }

  STRAIT_DEVICE explicit Turn(const Part& part)
      : stage_bytes_(pinned(part.stage_bytes)),
        end_(pinned(part.stages * part.stage_bytes)),
        barriers_(pinned(shared_address(barriers()))) {}

  STRAIT_DEVICE int lap() const { return lap_; }
  STRAIT_DEVICE int offset() const { return offset_; }
  STRAIT_DEVICE Barrier& full() const { return pointer_to<Barrier>(barriers_)[0]; }
  STRAIT_DEVICE Barrier& empty() const { return pointer_to<Barrier>(barriers_)[1]; }
  STRAIT_DEVICE void advance() {
    const bool wraps = (offset_ += stage_bytes_) == end_;
    barriers_ = wraps ? barriers_ & ~Shared{sizeof(Barriers) - 1} : barriers_ + 2 * sizeof(Barrier);
    if (wraps) offset_ = 0, ++lap_;
  }

 private:
  using Barriers = Barrier[kMostStages][2];

  STRAIT_DEVICE static Barriers& barriers() {
    __shared__ alignas(sizeof(Barriers)) Barriers full_and_empty;
    return full_and_empty;
  }

  int stage_bytes_;
  int end_;
  Shared barriers_;
  int offset_ = 0;
  int lap_ = 0;
};

// In the first stage. The warps that share a copy have their upper halves and then their lower
// ones.
STRAIT_DEVICE Shared place_of_half(const Part& part, int warp, int half) {
  return shared_address(shared_memory()) +
         (warp + (((warp >> part.copy_shift) + half) << part.copy_shift)) * part.half_bytes;
}

STRAIT_DEVICE Shared place_of_scales(int warp) {
  return shared_address(shared_memory()) + kScalesAt + warp * kSpanScaleBytes;
}

// The copying of one item. Four lanes stand for a warp, two on each half of its span.
class Copier {
 public:
  // It works out all that it can, so that little is left between the wait for room and the copy.
  STRAIT_DEVICE Copier(const Part& part, const CUtensorMap& map, TileRows rows, int span,
                       bool exists, const Turn& turn)
      : part_(part),
        map_(map),
        full_(turn.full()),
        row_(quad_lane() < 2 ? rows.upper : rows.lower),
        span_(span),
        exists_(exists),
        target_(place_of_half(part, quad(), quad_lane() / 2) + turn.offset()),
        scales_target_(place_of_scales(quad()) + 16 * quad_lane() + turn.offset()) {
    const WeightView& matrix = part.matrix;
    const int spans = 1 << part.copy_shift;
    if (exists && (lane_id() & (4 * spans - 3)) == 0) {
      bytes_ = part.half_bytes * (matrix.row_bytes > 0 ? spans : min(spans, part.row_spans - span));
    }
    if (matrix.row_bytes == 0) {
      const int across = ceil_div<unsigned>(matrix.columns, Bricks::kColumns);
      bricks_ = matrix.data + int64_t{(row_ >> 3) * across + 2 * span} * (part.half_bytes >> 1);
    } else if (exists && matrix.format != Format::kFloat) {
      scales_ = matrix.data + Fp8Rows{matrix.padded_rows, matrix.row_bytes}.scale_at(
                                  row_ + lane_id() % 2 * 4, 2 * span);
      if (span * kSpanBytes + kCudaChunkBytes < matrix.row_bytes)
        to_next_scales_ = sizeof(float) * matrix.padded_rows;
    }
    asm volatile("" : "+r"(row_), "+r"(target_), "+r"(scales_target_), "+r"(bytes_));
  }

  STRAIT_DEVICE void start() const {
    copy_codes();
    if (scales_ != nullptr) {
      copy_async(scales_target_, scales_, true);
      copy_async(scales_target_ + kSpanScaleBytes / 2, scales_ + to_next_scales_,
                 to_next_scales_ > 0);
    }
    full_.arrive_after_copies();
  }

 private:
#ifdef STRAIT_HOPPER
  STRAIT_DEVICE void copy_codes() const {
    if (bytes_ == 0) return;
    full_.expect(bytes_);
    if (bricks_ != nullptr) return copy_bulk(target_, bricks_, bytes_, kReadOnce, full_);
    copy_box(target_, map_, row_, 2 * span_, kReadOnce, full_);
  }
#else
  // The whole warp copies one half of a span after another.
  STRAIT_DEVICE void copy_codes() const {
    const std::byte* data = part_.matrix.data;
    const int row_bytes = part_.matrix.row_bytes;
    const int64_t mine =
        row_bytes > 0 ? int64_t{row_} * row_bytes + span_ * kSpanBytes : bricks_ - data;
#pragma unroll 1
    for (int lane = 0; lane < kWarp; lane += 2) {
      const auto of_lane = [&](auto value) { return __shfl_sync(kAllLanes, value, lane); };
      if (!of_lane(exists_)) continue;
      const std::byte* source = data + of_lane(mine);
      const Shared target = of_lane(target_);
      const int left = row_bytes - of_lane(span_) * kSpanBytes;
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
  Barrier& full_;
  int row_;
  int span_;
  bool exists_;
  Shared target_;
  Shared scales_target_;
  int bytes_ = 0;  // that the lane asks the copy engine for
  const std::byte* bricks_ = nullptr;
  const std::byte* scales_ = nullptr;
  uint32_t to_next_scales_ = 0;
};

// It asks for few items at a time: with more than 32 KB on their way to each multiprocessor, every
// load of the card queues up behind them. learn_experts() gives lane j the expert of choice j.
template <class LearnExperts>
STRAIT_DEVICE void copy_weights(const Arguments& a, const Share& share,
                                LearnExperts learn_experts) {
  const int first_choice = share.job - share.first_row * a.jobs_a_row;
  const int team = 1 << share.team_shift;
  const int group_items = a.parts[share.first_part].group_items;
  Turn turn(a.parts[share.first_part]);
  Turn oldest = turn;
  int on_their_way = 0;
  const int experts = learn_experts();
#pragma unroll 1
  for (int group = 0; group < share.items; group += group_items) {
#pragma unroll 1
    for (int index = share.first_part; index < share.first_part + a.added_parts; ++index) {
      const Part& part = a.parts[index];
#pragma unroll 1
      for (int first = 0; first < part.spans; first += team) {
        const int span = first + (quad() & (team - 1));
        const int choice = quotient(span, part.row_spans);
        const int expert = __shfl_sync(kAllLanes, experts, first_choice + choice);
#pragma unroll 1
        for (int item = group; item < min(group + group_items, share.items); ++item) {
          const int tile = share.tile(item, quad());
          const Copier copier(
              part, a.maps[index], part.tiling.rows_of(tile, part.routed ? expert : 0),
              span - choice * part.row_spans, span < part.spans && tile < share.tiles, turn);
          if (on_their_way < (turn.lap() == 0 ? part.early_lead : part.lead)) {
            ++on_their_way;
          } else {
            oldest.full().await(oldest.lap());
            oldest.advance();
          }
          turn.empty().await(turn.lap() - 1);
          copier.start();
          turn.advance();
        }
      }
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace strait::cuda::short_product
