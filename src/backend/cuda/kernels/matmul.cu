// Products with many rows that cuBLASLt cannot do: experts, which gather and scatter their rows,
// and weights that are not bf16. A block multiplies 128 weight rows by up to 128 activation rows.
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/device/weight_layouts.cuh"
#include "backend/cuda/kernels/expert_tiles.h"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kPanels = kExpertTileRows / 64;
constexpr int kInputBytes = kPanels * kPanelBytes;
constexpr int kRowsAThread = kExpertTileRows * 8 / kThreads;
constexpr int kResultStride = 16 * kWarps + kPiece;

// A route is one (row, choice) pair, numbered row * chosen + choice. A dense product has one a row.
struct Arguments {
  WeightView matrix;
  WeightView bias;
  bool gated;
  Rows<Act> x;
  int routes_a_row;  // that share a row of x
  Rows<Act> out;     // one row a route
  Rows<float> logits;
  int rows;            // of a dense product
  ExpertTiles sorted;  // of an expert product
  int stages;
};

// The block's share of the routes.
struct Share {
  int expert;
  int first;
  int count;
};

STRAIT_DEVICE Share find_share(const Arguments& a) {
  const int tile = blockIdx.y;
  if (a.sorted.order == nullptr) {
    return {0, tile * kExpertTileRows, min(kExpertTileRows, a.rows - tile * kExpertTileRows)};
  }
  Share* found = reinterpret_cast<Share*>(shared_memory());
  bool mine = false;
  for (int expert = threadIdx.x; expert < a.sorted.experts; expert += kThreads) {
    const ExpertTiles::Start start = a.sorted.starts[expert];
    const ExpertTiles::Start end = a.sorted.starts[expert + 1];
    if (start.tile <= tile && tile < end.tile) {
      const int first = start.route + (tile - start.tile) * kExpertTileRows;
      *found = {expert, first, min(kExpertTileRows, end.route - first)};
      mine = true;
    }
  }
  const Share share = __syncthreads_or(mine) != 0 ? *found : Share{};
  __syncthreads();
  return share;
}

template <class Layout, int kActivePanels, class Pipe>
STRAIT_DEVICE void accumulate(Accumulator (&sums)[kPanels], Pipe& pipeline, int chunks) {
  constexpr int kStageBytes = kInputBytes + round_up(kWarps * Layout::kStageBytes, 1024);
  const int weights_at = kInputBytes + warp_id() * Layout::kStageBytes;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const std::byte* stage = shared_memory() + pipeline.acquire() * kStageBytes;
    Strip planes[Layout::kPlanes];
    Layout::decode(stage + weights_at, planes);
#pragma unroll
    for (Strip& plane : planes) plane.settle();
    run_products(
        [&] {
#pragma unroll
          for (const Strip& plane : planes) {
#pragma unroll
            for (int panel = 0; panel < kActivePanels; ++panel) {
              multiply<Over::kColumns>(sums[panel], plane,
                                       shared_address(stage) + panel * kPanelBytes);
            }
          }
        },
        [&] { pipeline.refill(); }, sums);
  }
}

// Turns the sums (weight rows by routes) in shared memory, so that each route is written in one
// run.
STRAIT_DEVICE void write_results(const Arguments& a, Accumulator (&sums)[kPanels], int count,
                                 const int (&routes)[kRowsAThread]) {
  Act* results = reinterpret_cast<Act*>(shared_memory());
  const int columns_a_warp = a.gated ? 8 : 16;
  Act* mine = results + quad() * kResultStride + warp_id() * columns_a_warp + 2 * quad_lane();
  __syncthreads();
#pragma unroll
  for (int block = 0; block < 8 * kPanels; ++block) {
    if (8 * block >= count) break;
    const float (&s)[4] = sums[block / 8].at[block % 8];
    auto* target = reinterpret_cast<uint32_t*>(mine + 8 * block * kResultStride);
    if (a.gated) {
      target[0] = transpose_block(pack(silu(s[0]) * s[2], silu(s[1]) * s[3]));
    } else {
      target[0] = transpose_block(pack(s[0], s[1]));
      target[4] = transpose_block(pack(s[2], s[3]));
    }
  }
  __syncthreads();
  const int width = kWarps * columns_a_warp;
#pragma unroll
  for (int i = 0; i < kRowsAThread; ++i) {
    const int row = threadIdx.x / 8 + i * (kThreads / 8);
    for (int column = threadIdx.x % 8 * kPiece; column < width; column += 8 * kPiece) {
      if (const int at = blockIdx.x * width + column; row < count && at < a.out.width) {
        *reinterpret_cast<uint4*>(a.out[routes[i]] + at) =
            *reinterpret_cast<const uint4*>(results + row * kResultStride + column);
      }
    }
  }
}

template <class Layout>
__global__ void __launch_bounds__(kThreads, Layout::kPlanes == 1 ? 2 : 1)
    matmul_kernel(const __grid_constant__ Arguments a) {
  constexpr int kStageBytes = kInputBytes + round_up(kWarps * Layout::kStageBytes, 1024);
  await_previous();
  const Share share = find_share(a);
  if (share.count == 0) return;

  // A thread copies the same piece of the same few rows in every chunk.
  int routes[kRowsAThread];
  const Act* inputs[kRowsAThread];
#pragma unroll
  for (int i = 0; i < kRowsAThread; ++i) {
    const int at = share.first + min(threadIdx.x / 8 + i * (kThreads / 8), share.count - 1);
    routes[i] = a.sorted.order != nullptr ? a.sorted.order[at] : at;
    inputs[i] = a.x[routes[i] / a.routes_a_row] + threadIdx.x % 8 * kPiece;
  }
  const Tiling tiling{a.matrix.rows, a.gated ? a.matrix.rows / 2 : 0};
  const int warp = warp_id();
  const int tile = blockIdx.x * kWarps + warp;
  const TileRows weight_rows = tiling.rows_of(tile, share.expert);
  const int chunks = ceil_div(a.matrix.columns, kPanelWidth);
  Pipeline pipeline(chunks, a.stages, [&](int chunk, int stage) {
    const Shared start = shared_address(shared_memory()) + stage * kStageBytes;
    Layout::fetch(start + kInputBytes + warp * Layout::kStageBytes, a.matrix, weight_rows, chunk);
    const bool valid = chunk * kPanelWidth + threadIdx.x % 8 * kPiece < a.matrix.columns;
#pragma unroll
    for (int i = 0; i < kRowsAThread; ++i) {
      // Rows past the end keep whatever is there: it reaches only sums that nobody reads.
      if (const int row = threadIdx.x / 8 + i * (kThreads / 8); row < share.count) {
        copy_async(panel_piece(start, row, threadIdx.x % 8), inputs[i] + chunk * kPanelWidth,
                   valid);
      }
    }
  });
  pipeline.prime();
  Accumulator sums[kPanels];
  if (share.count <= 64) {
    accumulate<Layout, 1>(sums, pipeline, chunks);
  } else {
    accumulate<Layout, kPanels>(sums, pipeline, chunks);
  }

  if (a.bias.data != nullptr || a.logits) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      sums[panel].for_each([&](float& sum, int half, int column) {
        const int feature = 16 * tile + 8 * half + quad();
        const int row = 64 * panel + column;
        if (feature >= a.matrix.rows || row >= share.count) return;
        if (a.bias.data != nullptr) sum += element(a.bias, feature);
        if (a.logits) a.logits[share.first + row][feature] = sum;
      });
    }
  }
  if (a.out) write_results(a, sums, share.count, routes);
}

void start(const Call& call, Arguments a, int row_tiles) {
  const int stage = kInputBytes + round_up(kWarps * stage_bytes(a.matrix), 1024);
  a.stages = std::clamp((call.gpu.shared_bytes / 2 - 1024) / stage, 2, kMaxStages);
  const dim3 grid(ceil_div(Tiling{a.matrix.rows, 0}.tiles(), kWarps), row_tiles);
  const int shared = std::max<int>(a.stages * stage, kExpertTileRows * kResultStride * sizeof(Act));
  with_layout(a.matrix, [&](auto layout) {
    call.start(matmul_kernel<decltype(layout)>, grid, kThreads, shared, a);
  });
}

// Views a value that has the results of a row's experts side by side as one row a route.
Rows<Act> by_route(Rows<Act> value, int chosen) {
  return {value.data, value.width / chosen, value.width / chosen};
}

template <class ExpertOp>
void start_experts(const Call& call, bool up) {
  const auto& op = call.op<ExpertOp>();
  const int chosen = call.value<int32_t>(op.experts).width;
  const ExpertTiles sorted = ExpertTiles::of(call);
  start(call,
        {.matrix = call.weight(op.matrix),
         .gated = up,
         .x = up ? call.value(op.x) : by_route(call.value(op.x), chosen),
         .routes_a_row = up ? chosen : 1,
         .out = by_route(call.value(op.out), chosen),
         .sorted = sorted},
        sorted.most_tiles(call.rows(op.x) * chosen));
}

}  // namespace

void experts_up_matmul(const Call& call) { start_experts<op::ExpertsUp>(call, true); }
void experts_down_matmul(const Call& call) { start_experts<op::ExpertsDown>(call, false); }

void matmul_segment(const Call& call, const op::Project& project, const op::Segment& segment) {
  Arguments a{.matrix = call.weight(segment.matrix),
              .bias = call.weight(segment.bias),
              .x = call.value(project.x),
              .routes_a_row = 1,
              .rows = call.rows(project.x)};
  if (const ValueId first = project.outs.front();
      call.schedule.plan.values[first].dtype == DType::kF32) {
    a.logits = call.value<float>(first);
  } else {
    a.out = call.value(first);
    a.out.data += segment.column;
    a.out.width = a.matrix.rows;
  }
  start(call, a, ceil_div(a.rows, kExpertTileRows));
}

}  // namespace strait::cuda
