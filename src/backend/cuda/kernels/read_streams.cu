// A hyper-connection's read for up to eight rows: [Inject or SelectOutputs] Norm Project Silu
// Project MixStreams, in two kernels. The first product has few rows and many columns, so a block
// takes one stream's columns of one tile, which is also all that it needs for the norm.
#include "backend/cuda/device/short_product.cuh"
#include "backend/cuda/device/streams.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

using namespace short_product;  // NOLINT(google-build-using-namespace)

// These products are short enough to wait only for latency, so a lone row gets no code of its own.
template <class Layout>
struct AnyRows : Layout {
  static constexpr bool kHasLoneRow = false;
};

struct Segment {
  MappedMatrix matrix;
  int column;
  int first_tile;
};

struct DownArguments {
  Input input;  // the first stream
  Injection injection;
  Rows<Act> update;  // absent without an Inject
  Rows<Act> injected;
  Segment segments[2];
  Rows<float> partials;  // the product's result for each stream
  int streams;
  int tiles;
};

template <class Layout>
STRAIT_DEVICE void project_stream(const DownArguments& a, const Segment& segment, int stream,
                                  int tile) {
  const int width = a.input.x.width;
  const int first_column = stream * width;
  const Tiling tiling{segment.matrix.rows, 0};
  Input input = a.input;
  input.x.data += first_column;
  input.normed.data += first_column;
  input.norm = of_stream(input.norm, first_column);
  prepare_stream<Layout>(segment.matrix);
  const Stager stager(input);
  Team<Layout> team(input, kWarpsShift, input.rows, tile, 1, tile + 1);
  auto weights = stream_for_block(
      Layout{}, segment.matrix, team.tiles(),
      team.chunks(first_column / Layout::kColumns, (first_column + width) / Layout::kColumns),
      a.input.rings, [=](int index) { return tiling.rows_of(index); });
  const bool stores = blockIdx.x < a.streams;
  const int feature = 16 * tile + team.row_of_tile();
  float* target =
      a.partials[team.row()] + stream * (a.partials.width / a.streams) + segment.column + feature;
  stager.run<Layout>(
      stores, [] { await_previous(); },
      [&](uint4 bits, int row, int column) {
        if (!a.update) return bits;
        bits = a.injection.apply(bits, Piece(a.update[row] + column), row, stream);
        if (stores) *reinterpret_cast<uint4*>(a.injected[row] + first_column + column) = bits;
        return bits;
      });
  weights.run(input.staging(), first_column, [&](int, float4 sums) {
    team.add(tile, sums, 0, [&](float sum) {
      if (feature < tiling.rows) *target = sum;
    });
  });
}

__global__ void __launch_bounds__(kThreads, 2)
    down_kernel(const __grid_constant__ DownArguments a) {
  const int tile = blockIdx.x / a.streams;
  if (tile >= a.tiles) return hold_place();
  const Segment& segment = a.segments[tile >= a.segments[1].first_tile ? 1 : 0];
  with_layout(segment.matrix, [&]<class Layout>(Layout) {
    project_stream<AnyRows<Layout>>(a, segment, blockIdx.x % a.streams, tile - segment.first_tile);
  });
}

struct UpArguments {
  WeightView matrix;
  Rows<float> partials;
  float factor;
  Rows<Act> gates;  // of the Inject to come, if there is one
  int gates_column;
  Rows<Act> normed;
  Rows<Act> out;
  int rows;
  Rings rings;
  int streams;
  int tiles_a_block;
};

// Each warp's share of a tile's results.
using Terms = float[kMostStreams][kCudaFewRows][16];

// Adds up the first product's parts, and stages the Silu's result.
template <class Layout>
STRAIT_DEVICE void stage_hidden(const UpArguments& a, int streams, const Staging& staging) {
  const int stride = a.partials.width / streams;
  const int pieces = round_up(staging.width / kPiece, kWarp);
  for (int i = threadIdx.x; i < a.rows * pieces; i += blockDim.x) {
    const int row = i / pieces;
    const int column = i % pieces * kPiece;
    Piece sum{};
#pragma unroll
    for (int stream = 0; stream < kCudaMaxStreams; ++stream) {
      if (stream >= streams || column >= staging.width) continue;
      const auto* part =
          reinterpret_cast<const float4*>(a.partials[row] + stream * stride + column);
      const float terms[] = {part[0].x, part[0].y, part[0].z, part[0].w,
                             part[1].x, part[1].y, part[1].z, part[1].w};
      sum = Piece::of([&](int n) { return sum[n] + terms[n]; });
    }
    staging.put<Layout>(row, column,
                        Piece::of([&](int n) { return silu(rounded(sum[n]) * a.factor); }).bits());
  }
  // The last threads have the least to stage.
  const int index = blockDim.x - 1 - threadIdx.x;
  if (!a.gates || blockIdx.x > 0 || index >= a.rows * streams) return;
  const int row = index / streams;
  const int gate = index % streams;
  float sum = 0;
#pragma unroll
  for (int stream = 0; stream < kCudaMaxStreams; ++stream)
    sum += stream < streams ? a.partials[row][stream * stride + a.gates_column + gate] : 0;
  a.gates[row][gate] = sum;
}

template <class Layout>
STRAIT_DEVICE void mix_tile(const UpArguments& a, Terms& terms) {
  const int streams = a.streams;
  const int warp = warp_id();
  const int stream = warp % streams;
  const Tiling tiling{a.out.width, 0};
  const int tile = min(blockIdx.x * a.tiles_a_block + warp / streams, tiling.tiles() - 1);
  WeightStream weights(Layout{}, a.matrix, {tile, tile + 1, 1},
                       {0, ceil_div(a.matrix.columns, Layout::kColumns), 1}, a.rings,
                       [=](int index) { return tiling.rows_of(index, stream); });
  const Staging staging{reinterpret_cast<Act*>(&terms + 1), a.rows, a.matrix.columns};
  await_previous();

  // Sum i of a lane is for this row and this feature of the tile.
  const auto row_of = [](int i) { return 2 * quad_lane() + i % 2; };
  const auto feature_of = [](int i) { return quad() + i / 2 * 8; };
  Act normed[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    normed[i] =
        a.normed[min(row_of(i), a.rows - 1)][stream * a.out.width + 16 * tile + feature_of(i)];
  }
  stage_hidden<Layout>(a, streams, staging);
  __syncthreads();
  weights.run(staging, 0, [&](int, float4 four) {
    const float sums[] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[warp][row_of(i)][feature_of(i)] =
          static_cast<float>(normed[i]) * sigmoid(rounded(sums[i]));
    }
  });
}

// A block takes a few tiles of 16 columns of the result, with a warp on each stream of each.
__global__ void __launch_bounds__(kThreads, 2) up_kernel(const __grid_constant__ UpArguments a) {
  const int first = 16 * blockIdx.x * a.tiles_a_block;
  if (first >= a.out.width) return hold_place();
  Terms& terms = *reinterpret_cast<Terms*>(shared_memory() + blockDim.x / kWarp * a.rings.bytes);
  const int tile = threadIdx.x / kWarp / a.streams;
  const int column = first + 16 * tile + threadIdx.x % 16;
  const int first_row = threadIdx.x / 16 % (2 * a.streams);
  const float share = 1.0F / static_cast<float>(a.streams);
  with_layout(a.matrix, [&]<class Layout>(Layout) { mix_tile<AnyRows<Layout>>(a, terms); });
  __syncthreads();
  for (int row = first_row; row < a.rows && column < a.out.width; row += 2 * a.streams) {
    float sum = 0;
#pragma unroll
    for (int stream = 0; stream < kCudaMaxStreams; ++stream)
      sum += stream < a.streams ? terms[tile * a.streams + stream][row][threadIdx.x % 16] : 0;
    a.out[row][column] = sum * share;
  }
}

int stage_bytes(const WeightView& matrix) {
  int bytes = 0;
  with_layout(matrix, [&](auto layout) { bytes = chunks_of(matrix, layout).bytes; });
  return bytes;
}

void start_down(const Call& call, Rows<float> partials, Rows<Act> normed) {
  const auto& norm = call.op<op::Norm>();
  DownArguments a{.input = {.x = call.value(norm.x),
                            .rows = call.rows(norm.out),
                            .norm = call.norm(norm.norm),
                            .normed = normed},
                  .partials = partials};
  if (const auto* select = call.launch.find<op::SelectOutputs>()) {
    a.input.x = call.value(select->x);
    a.input.selection = call.step.outputs;
  }
  if (const auto* inject = call.launch.find<op::Inject>()) {
    a.injection = Injection::of(call, *inject);
    a.update = call.value(inject->update);
    a.injected = call.value(inject->out);
    // Where the streams start, what is read of them is ignored.
    a.input.x = inject->streams != kNoValue ? call.value(inject->streams) : a.injected;
  }
  a.input.x.width /= norm.streams;

  int tiles = 0;
  int stage = 0;
  Segment* next = a.segments;
  a.segments[1].first_tile = INT_MAX;
  for (const op::Segment& segment : call.op<op::Project>().segments) {
    const WeightView matrix = call.weight(segment.matrix);
    *next++ = {map_for_block(call, matrix, a.input.x.width), segment.column, tiles};
    tiles += Tiling{matrix.rows, 0}.tiles();
    stage = std::max(stage, stage_bytes(matrix));
  }
  a.input.rings = size_rings(call.gpu, kWarps, a.input.other_bytes(a.input.rows), stage, 2 * stage);
  a.streams = norm.streams;
  a.tiles = tiles;
  call.start_on_half(down_kernel, tiles * norm.streams, kThreads, a.input.shared_bytes(), a);
}

}  // namespace

void read_streams(const Call& call) {
  const Rows<float> partials = call.value<float>(call.launch.scratch[0]);
  const Rows<Act> normed = call.value(call.launch.scratch[1]);
  start_down(call, partials, normed);

  const auto& down = call.op<op::Project>();
  const ValueId gates = down.outs.size() > 1 ? down.outs.back() : kNoValue;
  const ValueId out = call.op<op::MixStreams>().out;
  UpArguments a{
      .matrix = call.weight(call.op<op::Project>(1).segments.front().matrix),
      .partials = partials,
      .factor = call.op<op::Silu>().factor,
      .gates = call.value(gates),
      .gates_column = static_cast<int>(call.schedule.plan.values[down.outs.back()].column),
      .normed = normed,
      .out = call.value(out),
      .rows = call.rows(out)};
  a.streams = call.op<op::Norm>().streams;
  const int tiles = a.out.width / 16;
  a.tiles_a_block = std::min(ceil_div(tiles, call.gpu.multiprocessors), kMostStreams / a.streams);
  const int warps = a.tiles_a_block * a.streams;
  const int others = sizeof(Terms) + Staging{nullptr, a.rows, a.matrix.columns}.bytes();
  a.rings = size_rings(call.gpu, warps, others, stage_bytes(a.matrix), 2 * stage_bytes(a.matrix));
  call.start_on_half(up_kernel, ceil_div(tiles, a.tiles_a_block), warps * kWarp,
                     warps * a.rings.bytes + others, a);
}

}  // namespace strait::cuda
