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
  WeightView matrix;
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
};

template <class Layout>
STRAIT_DEVICE void project_stream(const DownArguments& a, const Segment& segment) {
  const int stream = blockIdx.y;
  const int width = a.input.x.width;
  const int first_column = stream * width;
  const int tile = static_cast<int>(blockIdx.x) - segment.first_tile;
  const Tiling tiling{segment.matrix.rows, 0};
  Team<Layout> team(kWarpsShift);
  WeightStream weights(Layout{}, segment.matrix, {tile, tile + 1, 1},
                       {first_column / Layout::kColumns + team.member(),
                        (first_column + width) / Layout::kColumns, kWarps},
                       a.input.rings, [=](int index) { return tiling.rows_of(index); });
  Input input = a.input;
  input.x.data += first_column;
  input.normed.data += first_column;
  input.norm = of_stream(input.norm, first_column);
  const bool stores = blockIdx.x == 0;
  stage_input<Layout>(
      input, stores, [] { await_previous(); },
      [&](uint4 bits, int row, int column) {
        if (!a.update) return bits;
        bits = a.injection.apply(bits, Piece(a.update[row] + column), row, stream);
        if (stores) *reinterpret_cast<uint4*>(a.injected[row] + first_column + column) = bits;
        return bits;
      });
  weights.run(
      input.staging() - first_column, width, input.rows, [](int) {},
      [&](int, float4 warp_sums) {
        const float2 sums = team.add_up(input, warp_sums);
        const int feature = 16 * tile + 8 * quad_lane() + quad();
        if (team.member() >= input.rows || quad_lane() >= 2 || feature >= tiling.rows) return;
        const int column = stream * (a.partials.width / gridDim.y) + segment.column + feature;
        a.partials[team.member()][column] = quad_lane() == 0 ? sums.x : sums.y;
      });
}

// The grid is (tiles, streams).
__global__ void __launch_bounds__(kThreads, 2)
    down_kernel(const __grid_constant__ DownArguments a) {
  const Segment& segment = a.segments[blockIdx.x >= a.segments[1].first_tile ? 1 : 0];
  with_layout(segment.matrix,
              [&]<class Layout>(Layout) { project_stream<AnyRows<Layout>>(a, segment); });
}

struct UpArguments {
  Rows<float> partials;
  float factor;
  Rows<Act> gates;  // of the Inject to come, if there is one
  int gates_column;
  WeightView matrix;
  Rows<Act> normed;
  Rows<Act> out;
  int rows;
  Rings rings;
};

// Each stream's share of a tile's results.
using Terms = float[kCudaMaxStreams][kCudaFewRows][16];

// Adds up the first product's parts, and stages the Silu's result.
STRAIT_DEVICE void stage_hidden(const UpArguments& a, int streams, Act* staged) {
  const int rank = a.matrix.columns;
  const int stride = a.partials.width / streams;
  const int quads = StagedRows::padded(rank) / 4;
  for (int i = threadIdx.x; i < a.rows * quads; i += blockDim.x) {
    const int row = i / quads;
    const int column = i % quads * 4;
    float4 sum{};
#pragma unroll
    for (int stream = 0; stream < kCudaMaxStreams; ++stream) {
      if (stream >= streams || column >= rank) continue;
      const auto part =
          *reinterpret_cast<const float4*>(a.partials[row] + stream * stride + column);
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    const auto activate = [&](float x) { return silu(rounded(x) * a.factor); };
    *reinterpret_cast<uint2*>(staged + row * StagedRows::stride(rank) + column) = {
        pack(activate(sum.x), activate(sum.y)), pack(activate(sum.z), activate(sum.w))};
  }
  if (!a.gates || blockIdx.x > 0 || threadIdx.x >= a.rows * streams) return;
  const int row = threadIdx.x / streams;
  const int gate = threadIdx.x % streams;
  float sum = 0;
  for (int stream = 0; stream < streams; ++stream)
    sum += a.partials[row][stream * stride + a.gates_column + gate];
  a.gates[row][gate] = sum;
}

template <class Layout>
STRAIT_DEVICE void mix_tile(const UpArguments& a, Terms& terms) {
  const int streams = blockDim.x / kWarp;
  const int stream = warp_id();
  const int tile = blockIdx.x;
  const Tiling tiling{a.out.width, 0};
  WeightStream weights(Layout{}, a.matrix, {tile, tile + 1, 1},
                       {0, ceil_div(a.matrix.columns, Layout::kColumns), 1}, a.rings,
                       [=](int index) { return tiling.rows_of(index, stream); });
  Act* staged = reinterpret_cast<Act*>(shared_memory() + streams * a.rings.bytes);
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
  stage_hidden(a, streams, staged);
  __syncthreads();
  weights.run(
      staged, a.matrix.columns, a.rows, [](int) {},
      [&](int, float4 four) {
        const float sums[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          terms[stream][row_of(i)][feature_of(i)] =
              static_cast<float>(normed[i]) * sigmoid(rounded(sums[i]));
        }
      });
}

// A block takes 16 columns of the result, with a warp on each stream.
__global__ void __maxnreg__(80) up_kernel(const __grid_constant__ UpArguments a) {
  __shared__ Terms terms;
  with_layout(a.matrix, [&]<class Layout>(Layout) { mix_tile<AnyRows<Layout>>(a, terms); });
  __syncthreads();
  const int streams = blockDim.x / kWarp;
  for (int i = threadIdx.x; i < a.rows * 16; i += blockDim.x) {
    float sum = 0;
    for (int stream = 0; stream < streams; ++stream) sum += terms[stream][i / 16][i % 16];
    a.out[i / 16][16 * blockIdx.x + i % 16] = sum / static_cast<float>(streams);
  }
}

int plain_stage_bytes(const WeightView& matrix) {
  int bytes = 0;
  with_layout(matrix, [&](auto layout) { bytes = layout.kStageBytes; });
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
    *next++ = {matrix, segment.column, tiles};
    tiles += Tiling{matrix.rows, 0}.tiles();
    stage = std::max(stage, plain_stage_bytes(matrix));
  }
  a.input.rings = size_rings(call.gpu, kWarps, a.input.rows * a.input.bytes_a_row(), stage);
  call.start(down_kernel, dim3(tiles, norm.streams), kThreads, a.input.shared_bytes(), a);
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
      .partials = partials,
      .factor = call.op<op::Silu>().factor,
      .gates = call.value(gates),
      .gates_column = static_cast<int>(call.schedule.plan.values[down.outs.back()].column),
      .matrix = call.weight(call.op<op::Project>(1).segments.front().matrix),
      .normed = normed,
      .out = call.value(out),
      .rows = call.rows(out)};
  const int streams = call.op<op::Norm>().streams;
  const int staged = a.rows * StagedRows::stride(a.matrix.columns) * static_cast<int>(sizeof(Act));
  a.rings = size_rings(call.gpu, streams, staged + sizeof(Terms), plain_stage_bytes(a.matrix));
  call.start(up_kernel, a.out.width / 16, streams * kWarp, streams * a.rings.bytes + staged, a);
}

}  // namespace strait::cuda
