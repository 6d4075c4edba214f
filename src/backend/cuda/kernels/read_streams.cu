// A hyper-connection's read for up to eight rows: [Inject or SelectOutputs] Norm Project Silu
// Project MixStreams. Both products are so short that only latency counts, so one kernel holds all
// their weights on the chip before its input arrives. For the first product a block takes one
// stream's columns of one tile, which is also all that it needs for the norm. For the second it
// takes 32 columns of the result, with a warp on each stream of each half.
#include "backend/cuda/device/held_tile.cuh"
#include "backend/cuda/device/streams.cuh"
#include "backend/cuda/exchange.h"
#include "backend/cuda/kernels/kernels.h"
namespace strait::cuda {
namespace {

constexpr int kWarps = kCudaHeldWidth / kCudaHeldColumns;
constexpr int kThreads = kWarps * kWarp;
constexpr int kPairs = kCudaHeldColumns / 2 / kWarp;  // of a row, in each lane
constexpr int kMixColumns = 16 * kWarps / kCudaHeldStreams;

struct Segment {
  WeightView matrix;
  int column;
  int first_tile;
};

struct Arguments {
  // The input is `old` plus a share of `fresh`, which alone comes from the kernel before.
  Rows<Act> old;
  Rows<Act> fresh;
  int fresh_step;                       // from stream to stream
  const StepTables::Output* selection;  // or null to take the rows in order
  Injection injection;
  Rows<Act> injected;
  NormView norm;
  Segment segments[2];
  float factor;
  WeightView up;
  Rows<Act> gates;  // of the Inject to come, if there is one
  int gates_column;
  Rows<Act> out;
  Exchange* exchange;
  int rows;
  int streams;
  int down_blocks;
  int mix_blocks;
  int warp_bytes;  // of shared memory, for weights

  STRAIT_DEVICE Staging staging(int width) const {
    return {reinterpret_cast<Act*>(shared_memory() + kWarps * warp_bytes), rows, width};
  }
};

// Each warp's results for a tile.
using Terms = float[kCudaFewRows][16][kWarps];

// Of a lane's sum i.
STRAIT_DEVICE int row_of(int i) { return 2 * quad_lane() + i % 2; }
STRAIT_DEVICE int feature_of(int i) { return quad() + i / 2 * 8; }

STRAIT_DEVICE float sum_of_four(const float* terms) {
  const float4 four = *reinterpret_cast<const float4*>(terms);
  return (four.x + four.y) + (four.z + four.w);
}

STRAIT_DEVICE float sum_of_warps(const float (&terms)[kWarps]) {
  static_assert(kWarps == 8);
  return sum_of_four(terms) + sum_of_four(terms + 4);
}

template <class T>
STRAIT_DEVICE volatile T& posted(T& word) {
  return word;
}

// A fault is better than a hang, should the writer never come.
template <class Arrived>
STRAIT_DEVICE void poll(Arrived arrived) {
#pragma unroll 1
  for (int tries = 0; !arrived(); ++tries) {
    if (tries == 1 << 24) __trap();
  }
}

// One stream, from the Inject to the staged result of the Norm. Each warp stages the columns that
// it multiplies.
class StreamNorm {
 public:
  // Starts a group of copies.
  STRAIT_DEVICE StreamNorm(const Arguments& a, int stream)
      : a_(a),
        stream_(stream),
        staging_(a.staging(kCudaHeldWidth)),
        first_(threadIdx.x / kWarp * kCudaHeldColumns + 2 * lane_id()) {
    constexpr int kPieces = kCudaHeldColumns / kPiece;
#pragma unroll 1
    for (int i = lane_id(); i < a.rows * kPieces; i += kWarp) {
      const int row = i / kPieces;
      const int column = threadIdx.x / kWarp * kCudaHeldColumns + i % kPieces * kPiece;
      copy_async(shared_address(&staging_.piece(row, column)), a.old[row] + offset() + column,
                 a.old && column < a.out.width);
    }
    commit_copies();
  }

  // Loads the rest of what is older than the kernel before. Lane r keeps what is row r's.
  STRAIT_DEVICE void prepare() {
    const int row = min(lane_id(), a_.rows - 1);
    fresh_at_ = (a_.selection != nullptr ? a_.selection[row].row : row) * a_.fresh.stride +
                stream_ * a_.fresh_step;
    const Act gate = a_.injection.gates ? a_.injection.gates[row][stream_] : Act{};
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      weights_[i] = pair_of(a_.norm.weight, offset() + min(column(i), a_.out.width - 2));
#pragma unroll
    for (float2& pair : weights_) pair = {a_.norm.offset + pair.x, a_.norm.offset + pair.y};
    share_ = a_.injection.gates ? a_.injection.share_for(gate) : 1;
  }

  template <class Wait>
  STRAIT_DEVICE void stage(bool stores, Wait wait) const {
    __shared__ alignas(16) float squares[kCudaFewRows][kWarps];
    uint32_t coming[kPairs] = {};
    const auto source_of = [&](int row) {
      return a_.fresh.data + __shfl_sync(kAllLanes, fresh_at_, row) + first_;
    };
    const auto load = [&](const Act* source) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (holds(i)) coming[i] = reinterpret_cast<const uint32_t*>(source)[kWarp * i];
      }
    };
    const Act* first_source = source_of(0);
    wait();
    load(first_source);
    int row = 0;
#pragma unroll 1
    do {
      const float share = __shfl_sync(kAllLanes, share_, row);
      uint32_t pairs[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float2 old = unpack(staged(row)[kWarp * i]);
        pairs[i] = pack(old.x + share * unpack(coming[i]).x, old.y + share * unpack(coming[i]).y);
      }
      if (row + 1 < a_.rows) load(source_of(row + 1));
      float2 sum{};
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float2 x = unpack(staged(row)[kWarp * i] = pairs[i]);
        sum = {sum.x + x.x * x.x, sum.y + x.y * x.y};
      }
      squares[row][threadIdx.x / kWarp] = reduce_lanes(sum.x + sum.y, Sum{});
    } while (++row < a_.rows);
    __syncthreads();
    if (stores && a_.injected) store(a_.injected.data + offset(), a_.injected.stride);

    row = 0;
#pragma unroll 1
    do {
      const float scale = inverse_rms(a_.norm, sum_of_warps(squares[row]), a_.out.width);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float2 x = unpack(staged(row)[kWarp * i]);
        staged(row)[kWarp * i] = pack(x.x * scale * weights_[i].x, x.y * scale * weights_[i].y);
      }
    } while (++row < a_.rows);
    __syncwarp();
    if (stores) store(a_.exchange->normed[0][stream_], kCudaHeldStreams * kCudaHeldWidth);
  }

 private:
  STRAIT_DEVICE int column(int i) const { return first_ + 2 * kWarp * i; }
  STRAIT_DEVICE int offset() const { return stream_ * a_.out.width; }
  STRAIT_DEVICE bool holds(int i) const { return column(i) < a_.out.width; }

  // The lane's pairs are kWarp apart.
  STRAIT_DEVICE uint32_t* staged(int row) const {
    return reinterpret_cast<uint32_t*>(staging_.data + row * staging_.stride() + first_);
  }

  template <class T>
  STRAIT_DEVICE void store(T* target, int stride) const {
#pragma unroll 1
    for (int row = 0; row < a_.rows; ++row) {
      auto* pairs = reinterpret_cast<uint32_t*>(target + row * stride + first_);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (holds(i)) posted(pairs[kWarp * i]) = staged(row)[kWarp * i];
      }
    }
  }

  const Arguments& a_;
  int stream_;
  Staging staging_;
  int first_;
  int fresh_at_;
  float share_;
  float2 weights_[kPairs];
};

// Adds up the streams' sums, and stages the Silu's result. The first block also writes the gates.
STRAIT_DEVICE void stage_hidden(const Arguments& a, const Exchange::Sums& sums) {
  constexpr int kFours = kCudaHeldColumns / 4 + 1;
  const Staging staging = a.staging(kCudaHeldColumns);
  const int rank = a.up.columns;
#pragma unroll 1
  for (int i = threadIdx.x; i < a.rows * kFours; i += kThreads) {
    const int row = i / kFours;
    const int column = i % kFours * 4;
    const bool of_gates = column == a.gates_column && a.gates && blockIdx.x == 0;
    uint4 parts[kCudaHeldStreams] = {};
    poll([&] {
      uint32_t highest = 0;
#pragma unroll
      for (int stream = 0; stream < kCudaHeldStreams; ++stream) {
        uint4& part = parts[stream];
        if (stream < a.streams && (column < rank || of_gates)) {
          asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
                       : "=r"(part.x), "=r"(part.y), "=r"(part.z), "=r"(part.w)
                       : "l"(&sums[stream][row][column]));
        }
      }
#pragma unroll
      for (const uint4& part : parts)
        highest = max(highest, max(max(part.x, part.y), max(part.z, part.w)));
      return highest != ~0U;
    });
    float total[4] = {};
#pragma unroll
    for (const uint4& part : parts) {
      const uint32_t words[] = {part.x, part.y, part.z, part.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) total[n] += __uint_as_float(words[n]);
    }
    const auto low = [&](int n) { return silu(rounded(total[n]) * a.factor); };
    *reinterpret_cast<uint2*>(staging.data + row * staging.stride() + column) =
        column < rank ? uint2{pack(low(0), low(1)), pack(low(2), low(3))} : uint2{};
    if (!of_gates) continue;
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (n < a.streams) a.gates[row][n] = total[n];
    }
  }
}

// With so many registers, a block fits beside one of a short product.
template <bool kPlain>
__global__ void __maxnreg__(112) read_kernel(const __grid_constant__ Arguments a) {
  __shared__ alignas(16) Terms terms;
  const bool projects = blockIdx.x < a.down_blocks;
  const bool mixes = blockIdx.x < a.mix_blocks;
  const int warp = warp_id();
  const int width = a.out.width;
  const int stream = blockIdx.x % a.streams;
  const Segment& segment = a.segments[blockIdx.x / a.streams >= a.segments[1].first_tile ? 1 : 0];
  const int tile = blockIdx.x / a.streams - segment.first_tile;
  const int mix_stream = warp % kCudaHeldStreams;
  const int mix_column = blockIdx.x * kMixColumns + warp / kCudaHeldStreams * 16;
  const bool warp_mixes = mixes && mix_stream < a.streams && mix_column < width;

  StreamNorm norm(a, stream);
  HeldTile<kPlain> weights(shared_memory() + warp * a.warp_bytes,
                           {segment.matrix, Tiling{segment.matrix.rows, 0}.rows_of(tile),
                            stream * width, projects ? width : 0},
                           warp * HeldTile<kPlain>::kStrips);
  Exchange& exchange = *a.exchange;
  // The launch that wrote it is at least two kernels old.
  const uint32_t turn = posted(exchange.turns[blockIdx.x]);
  norm.prepare();
  weights.move_on({a.up, Tiling{width, 0}.rows_of(mix_column / 16, mix_stream), 0,
                   warp_mixes ? a.up.columns : 0});
  const auto keep = [&](float4 four, auto term) {
    const float sums[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row_of(i) < a.rows) terms[row_of(i)][feature_of(i)][warp] = term(i, sums[i]);
    }
    __syncthreads();
  };
  if (projects) {
    // The last blocks often have nothing to mix.
    norm.stage(/*stores=*/blockIdx.x + a.streams >= a.down_blocks, [] { await_previous(); });
    keep(weights.times(a.staging(kCudaHeldWidth), warp * kCudaHeldColumns),
         [](int, float sum) { return sum; });
    const int row = threadIdx.x / 16;
    const int feature = 16 * tile + threadIdx.x % 16;
    if (row < a.rows && feature < round_up(segment.matrix.rows, 4)) {
      posted(exchange.sums[turn % 2][stream][row][segment.column + feature]) =
          __float_as_uint(sum_of_warps(terms[row][threadIdx.x % 16]));
    }
  } else {
    __syncthreads();  // other warps' copies go where stage_hidden() writes
    await_previous();
  }
  if (!mixes) return;

  constexpr uint16_t kAbsent = 0xFFFF;
  uint16_t normed[4] = {};
  const auto place = [&](int i)->volatile uint16_t& {
    return exchange.normed[row_of(i)][mix_stream][mix_column + feature_of(i)];
  };
  const auto load_normed = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (warp_mixes && row_of(i) < a.rows) normed[i] = place(i);
    }
  };
  load_normed();
  weights.take_last();
  stage_hidden(a, exchange.sums[turn % 2]);
  poll([&] {
    const bool arrived = max(max(normed[0], normed[1]), max(normed[2], normed[3])) != kAbsent;
    if (!arrived) load_normed();
    return arrived;
  });
  __syncthreads();
  keep(weights.times(a.staging(kCudaHeldColumns), 0), [&](int i, float sum) {
    if (warp_mixes) place(i) = kAbsent;
    return __uint_as_float(uint32_t{normed[i]} << 16) * sigmoid(rounded(sum));
  });
  static_assert(kThreads == kCudaFewRows * kMixColumns && kCudaHeldStreams == 4);
  if (const int column = blockIdx.x * kMixColumns + lane_id(); warp < a.rows && column < width) {
    a.out[warp][column] = __fdividef(
        sum_of_four(&terms[warp][lane_id() % 16][lane_id() / 16 * kCudaHeldStreams]), a.streams);
  }

  // The last warps have the least else to do.
  auto* other = reinterpret_cast<uint4*>(exchange.sums[(turn + 1) % 2]);
  const int first = (kThreads - 1 - threadIdx.x) * a.mix_blocks + blockIdx.x;
#pragma unroll 1
  for (int i = first; i < sizeof(Exchange::Sums) / sizeof(uint4); i += kThreads * a.mix_blocks)
    other[i] = {~0U, ~0U, ~0U, ~0U};
  // Only the first block has heard from all the others.
  const int block = kThreads - 1 - threadIdx.x;
  if (block == blockIdx.x ||
      (blockIdx.x == 0 && block >= a.mix_blocks && block < Exchange::kMostBlocks))
    exchange.turns[block] = turn + 1;
}

}  // namespace

void read_streams(const Call& call) {
  const auto& norm = call.op<op::Norm>();
  const auto& down = call.op<op::Project>();
  const ValueId out = call.op<op::MixStreams>().out;
  Arguments a{.fresh = call.value(norm.x),
              .fresh_step = call.value(out).width,
              .norm = call.norm(norm.norm),
              .factor = call.op<op::Silu>().factor,
              .up = call.weight(call.op<op::Project>(1).segments.front().matrix),
              .gates = call.value(down.outs.size() > 1 ? down.outs.back() : kNoValue),
              .gates_column = static_cast<int>(call.schedule.plan.values[down.outs.back()].column),
              .out = call.value(out),
              .exchange = call.gpu.exchange,
              .rows = call.rows(out),
              .streams = norm.streams};
  if (const auto* select = call.launch.find<op::SelectOutputs>()) {
    a.fresh = call.value(select->x);
    a.selection = call.step.outputs;
  }
  if (const auto* inject = call.launch.find<op::Inject>()) {
    a.old = call.value(inject->streams);
    a.injection = Injection::of(call, *inject);
    a.fresh = call.value(inject->update);
    a.fresh_step = 0;
    a.injected = call.value(inject->out);
  }

  bool plain = true;
  int stage = 0;
  const auto note_format = [&](const WeightView& matrix) {
    plain = plain && matrix.format == Format::kFloat && matrix.dtype == DType::kBF16;
    with_layout(matrix,
                [&]<class Layout>(Layout) { stage = std::max(stage, Layout::kStageBytes); });
  };
  note_format(a.up);
  int tiles = 0;
  Segment* next = a.segments;
  a.segments[1].first_tile = INT_MAX;
  for (const op::Segment& segment : down.segments) {
    const WeightView matrix = call.weight(segment.matrix);
    *next++ = {matrix, segment.column, tiles};
    tiles += Tiling{matrix.rows, 0}.tiles();
    note_format(matrix);
  }
  a.warp_bytes = HeldTile<true>::kBytes + (plain ? 0 : round_up(stage, 128));

  const auto start = [&](int down_blocks, int mix_blocks) {
    a.down_blocks = down_blocks;
    a.mix_blocks = mix_blocks;
    call.start_on_half(
        plain ? read_kernel<true> : read_kernel<false>, std::max(down_blocks, mix_blocks), kThreads,
        kWarps * a.warp_bytes + Staging{nullptr, a.rows, kCudaHeldWidth}.bytes(), a, std::nullopt);
  };
  // Blocks can wait for each other only if all run at once.
  const int mix_blocks = ceil_div(a.out.width, kMixColumns);
  if (call.gpu.blocks_may_wait &&
      std::max(tiles * a.streams, mix_blocks) <= call.gpu.multiprocessors)
    return start(tiles * a.streams, mix_blocks);
  start(tiles * a.streams, 0);
  start(0, mix_blocks);
}

}  // namespace strait::cuda
