// The indexer: one kernel scores every block that a row sees, and the next takes an exact top-k.
// Rows that see no more blocks than they may choose are never scored.
#include <cub/block/block_scan.cuh>

#include "backend/cuda/device/tensor_cores.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

struct Arguments {
  StepTables step;
  Rows<Act> q;
  Rows<Act> cache;
  int heads;
  int size;
  int block_shift;
  Rows<float> scores;
  Rows<int32_t> out;
  int short_units;

  STRAIT_DEVICE int blocks_at(int position) const { return (position + 1) >> block_shift; }

  // A lane loads runs of 8 elements, and a quad of lanes 32.
  STRAIT_PORTABLE int padded_size() const { return round_up(size, 32); }
  // Of a staged row, in elements. Two rows' runs then fall in different banks.
  STRAIT_PORTABLE int stride() const { return round_up(heads * padded_size(), 64) + 32; }
};

constexpr int kScoreWarps = 8;
constexpr int kTiles = 2;  // of 16 keys, that a warp holds
constexpr int kKeysAWarp = 16 * kTiles;
constexpr int kRuns = kCudaMaxIndexerSize / 32;

// A warp's keys as left operands. The order of the terms is free, so each lane takes whole runs.
struct KeyTiles {
  uint4 runs[kTiles][2][kRuns];

  STRAIT_DEVICE KeyTiles(const Arguments& a, const int32_t* pages, int first, int count) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int position = min(first + 8 * i + quad(), count - 1) << a.block_shift;
      const Act* key = a.cache[pages[position / kPageTokens]] +
                       (position % kPageTokens >> a.block_shift) * a.size;
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const int column = 32 * run + kPiece * quad_lane();
        runs[i / 2][i % 2][run] =
            column < a.size ? __ldcg(reinterpret_cast<const uint4*>(key + column)) : uint4{};
      }
    }
  }

  // Adds one head's scores for eight rows. `q` is that of the lane's row.
  STRAIT_DEVICE void score(const Act* q, int size, float (&scores)[kTiles][4]) const {
    float sums[kTiles][4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (32 * run >= size) break;
      const uint4 x = *reinterpret_cast<const uint4*>(q + 32 * run + kPiece * quad_lane());
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const uint4& upper = runs[tile][0][run];
        const uint4& lower = runs[tile][1][run];
        mma(sums[tile], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        mma(sums[tile], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) scores[i / 4][i % 4] += max(sums[i / 4][i % 4], 0.0F);
  }
};

// The grid is (short sequences and then chunks, shares of the keys).
__global__ void __launch_bounds__(kScoreWarps* kWarp, 2)
    score_kernel(const __grid_constant__ Arguments a) {
  const int unit = blockIdx.x;
  const bool is_short = unit < a.short_units;
  if (is_short && unit >= a.step.header->short_sequences) return await_previous();
  StepTables::Chunk chunk =
      is_short ? StepTables::Chunk{unit} : a.step.chunks[unit - a.short_units];
  const Sequence sequence = a.step.sequences[chunk.sequence];
  if (is_short) chunk = {unit, sequence.first_row, sequence.rows};
  const int count =
      a.blocks_at(sequence.position + chunk.first_row - sequence.first_row + chunk.rows - 1);
  const int first_key = blockIdx.y * kScoreWarps * kKeysAWarp;
  if (count <= a.out.width || first_key >= count) return await_previous();
  const int32_t* pages = a.step.pages + sequence.first_page;
  int first = first_key + warp_id() * kKeysAWarp;
  KeyTiles keys(a, pages, first, count);
  await_previous();

  Act* staged = reinterpret_cast<Act*>(shared_memory());
  const int pieces = a.padded_size() / kPiece;
  for (int i = threadIdx.x; i < chunk.rows * a.heads * pieces; i += blockDim.x) {
    const int row = i / pieces / a.heads;
    const int head = i / pieces % a.heads;
    const int column = i % pieces * kPiece;
    copy_async(shared_address(staged + row * a.stride() + head * a.padded_size() + column),
               a.q[chunk.first_row + row] + head * a.size + column, column < a.size);
  }
  commit_copies();
  // Only the keys of earlier steps were there before the wait.
  if (min(first + kKeysAWarp, count) > a.blocks_at(sequence.position - 1))
    keys = KeyTiles(a, pages, first, count);
  wait_for_copies<0>();
  __syncthreads();

  while (first < count) {
    for (int first_row = 0; first_row < chunk.rows; first_row += 8) {
      const Act* q = staged + min(first_row + quad(), chunk.rows - 1) * a.stride();
      float scores[kTiles][4] = {};
      for (int head = 0; head < a.heads; ++head)
        keys.score(q + head * a.padded_size(), a.size, scores);
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) {
        const int row = first_row + 2 * quad_lane() + i % 2;
        const int key = first + i / 2 * 8 + quad();
        if (row < chunk.rows && key < count)
          a.scores[chunk.first_row + row][key] = scores[i / 4][i % 4];
      }
    }
    first += gridDim.y * kScoreWarps * kKeysAWarp;
    if (first < count) keys = KeyTiles(a, pages, first, count);
  }
}

constexpr int kSelectThreads = 1024;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
using Scan = cub::BlockScan<uint32_t, kSelectThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// A warp's consecutive share of a row's scores. No score is negative, so their bits sort as they
// do.
class WarpShare {
 public:
  STRAIT_DEVICE WarpShare(const float* scores, int count) : scores_(scores), count_(count) {
    const int each = round_up(ceil_div(count, kSelectThreads / kWarp), kAtOnce);
    first_ = warp_id() * each;
    end_ = min(first_ + each, count);
  }

  // All lanes call visit(first block, four keys) together, in order. Keys past the end are -1.
  template <class Visit>
  STRAIT_DEVICE void for_each_four(Visit visit) const {
    constexpr int kAhead = 4;
    for (int first = first_; first < end_; first += kAhead * kAtOnce) {
      int4 loaded[kAhead];
#pragma unroll
      for (int n = 0; n < kAhead; ++n) {
        const int at = first + n * kAtOnce + 4 * lane_id();
        loaded[n] = at < end_ ? *reinterpret_cast<const int4*>(scores_ + at) : int4{};
      }
#pragma unroll
      for (int n = 0; n < kAhead; ++n) {
        if (first + n * kAtOnce >= end_) break;
        const int at = first + n * kAtOnce + 4 * lane_id();
        const auto key = [&](int bits, int i) { return at + i < count_ ? bits & INT_MAX : -1; };
        const int keys[] = {key(loaded[n].x, 0), key(loaded[n].y, 1), key(loaded[n].z, 2),
                            key(loaded[n].w, 3)};
        visit(at, keys);
      }
    }
  }

 private:
  static constexpr int kAtOnce = 4 * kWarp;

  const float* scores_;
  int count_;
  int first_;
  int end_;
};

// The wanted blocks are those whose key is above `key`, and the first `ties` that equal it.
struct Cut {
  int key;
  int ties;
};

// By counting one digit after another, which needs no list of candidates that could overflow.
STRAIT_DEVICE Cut find_cut(const WarpShare& share, int wanted, Scan::TempStorage& room) {
  __shared__ uint32_t bins[kBins];
  __shared__ Cut found;
  __shared__ bool takes_whole_bin;
  constexpr int kBinsAThread = kBins / kSelectThreads;
  Cut cut{0, wanted};
  for (int known = 31; known > 0;) {
    const int shift = max(known - kDigitBits, 0);
#pragma unroll
    for (int i = 0; i < kBinsAThread; ++i) bins[threadIdx.x + i * kSelectThreads] = 0;
    __syncthreads();
    share.for_each_four([&](int, const int (&keys)[4]) {
#pragma unroll
      for (const int key : keys) {
        if (key >> known == cut.key >> known) atomicAdd(&bins[(key - cut.key) >> shift], 1);
      }
    });
    __syncthreads();
    const int top = kBins - 1 - kBinsAThread * threadIdx.x;
    uint32_t counts[kBinsAThread];
    uint32_t above[kBinsAThread];
#pragma unroll
    for (int i = 0; i < kBinsAThread; ++i) counts[i] = bins[top - i];
    Scan(room).ExclusiveSum(counts, above);
#pragma unroll
    for (int i = 0; i < kBinsAThread; ++i) {
      const int left = cut.ties - static_cast<int>(above[i]);
      if (left <= 0 || left > counts[i]) continue;
      found = {cut.key + ((top - i) << shift), left};
      takes_whole_bin = left == counts[i];
    }
    __syncthreads();
    cut = found;
    if (takes_whole_bin) return {cut.key, wanted};
    known = shift;
  }
  return cut;
}

// One block a row.
__global__ void __launch_bounds__(kSelectThreads, 1)
    select_kernel(const __grid_constant__ Arguments a) {
  __shared__ Scan::TempStorage room;
  __shared__ int2 of_warps[kSelectThreads / kWarp];
  const StepTables::Row row = a.step.rows[blockIdx.x];
  const int count = a.blocks_at(row.position);
  const int wanted = a.out.width;
  int32_t* out = a.out[blockIdx.x];
  await_previous();
  if (count <= wanted) {
    for (int i = threadIdx.x; i < wanted; i += kSelectThreads)
      out[i] = i < count ? i : op::SelectBlocks::kNoBlock;
    return;
  }
  const WarpShare share(a.scores[blockIdx.x], count);
  const Cut cut = find_cut(share, wanted, room);

  // Keys above the cut count in the low half, and ties in the high half.
  const auto tally = [&](const int (&keys)[4]) {
    int both = 0;
#pragma unroll
    for (const int key : keys) both += key > cut.key ? 1 : key == cut.key ? 1 << 16 : 0;
    return both;
  };
  int2 own{};
  share.for_each_four([&](int, const int (&keys)[4]) {
    const int both = tally(keys);
    own = {own.x + (both & 0xFFFF), own.y + (both >> 16)};
  });
  own = {reduce_lanes(own.x, Sum{}), reduce_lanes(own.y, Sum{})};
  if (lane_id() == 0) of_warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  const int2 earlier = lane_id() < threadIdx.x / kWarp ? of_warps[lane_id()] : int2{};
  int2 before{reduce_lanes(earlier.x, Sum{}), reduce_lanes(earlier.y, Sum{})};

  share.for_each_four([&](int first, const int (&keys)[4]) {
    const int mine = tally(keys);
    const int through = sum_through_lane(mine);
    int above = before.x + ((through - mine) & 0xFFFF);
    int ties = before.y + ((through - mine) >> 16);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (keys[i] > cut.key || (keys[i] == cut.key && ties < cut.ties))
        out[above + min(ties, cut.ties)] = first + i;
      above += keys[i] > cut.key ? 1 : 0;
      ties += keys[i] == cut.key ? 1 : 0;
    }
    const int all = __shfl_sync(kAllLanes, through, kWarp - 1);
    before = {before.x + (all & 0xFFFF), before.y + (all >> 16)};
  });
}

}  // namespace

void select_blocks(const Call& call) {
  const auto& op = call.op<op::SelectBlocks>();
  const Rows<Act> q = call.value(op.q);
  const Arguments a{.step = call.step,
                    .q = q,
                    .cache = call.value(op.cache),
                    .heads = op.heads,
                    .size = q.width / op.heads,
                    .block_shift = std::countr_zero(static_cast<unsigned>(op.block)),
                    .scores = call.value<float>(call.launch.scratch.front()),
                    .out = call.value<int32_t>(op.out),
                    .short_units = call.shape.short_sequences};
  const int units = a.short_units + call.chunks;
  // Enough shares to fill the card, and to even out contexts of different lengths.
  const int shares = std::min(std::max(call.gpu.multiprocessors / units, 8),
                              ceil_div(a.scores.width, kScoreWarps * kKeysAWarp));
  const int rows = call.chunks > 0 ? kChunkRows : kMaxShortRows;
  call.start(score_kernel, dim3(units, shares), kScoreWarps * kWarp,
             rows * a.stride() * static_cast<int>(sizeof(Act)), a);
  call.start(select_kernel, call.shape.rows(), kSelectThreads, 0, a);
}

}  // namespace strait::cuda
