// Products with many rows that cuBLASLt cannot do: experts, which gather and scatter their rows,
// and weights that it cannot read. A block multiplies 128 weight rows by up to 128 activation rows.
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
  Rows<std::byte> x;
  Rows<float> x_scales;  // if x is FP8
  int routes_a_row;      // that share a row of x
  Rows<Act> out;         // one row a route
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

// A stage of the pipeline has the input's strips, each 128 bytes wide, then every warp's weights,
// then the input's scales if it has any.
template <class WeightLayout, int kStripCount, bool kHasScales>
struct Stage {
  using Layout = WeightLayout;
  static constexpr int kStrips = kStripCount;
  static constexpr bool kScaled = kHasScales;
  static constexpr int kWeightsAt = kStrips * kInputBytes;
  static constexpr int kScalesAt = kWeightsAt + kWarps * Layout::kStageBytes;
  static constexpr int kBytes = round_up(kScalesAt + (kScaled ? 4 * kExpertTileRows : 0), 1024);
};

// Decodes the weights to bf16.
template <class Layout>
struct Bf16Product : Stage<Layout, Layout::kColumns / kPanelWidth, false> {
  template <int kActivePanels, class Meanwhile>
  STRAIT_DEVICE static void add(Accumulator (&sums)[kPanels], const std::byte* stage,
                                const std::byte* weights, Meanwhile meanwhile) {
#pragma unroll
    for (int strip = 0; strip < Bf16Product::kStrips; ++strip) {
      Strip planes[Layout::kPlanes];
      Layout::decode(weights, strip, planes);
#pragma unroll
      for (Strip& plane : planes) plane.settle();
      const Shared input = shared_address(stage) + strip * kInputBytes;
      run_products(
          [&] {
#pragma unroll
            for (const Strip& plane : planes) {
#pragma unroll
              for (int panel = 0; panel < kActivePanels; ++panel) {
                multiply<Over::kColumns>(sums[panel], plane, input + panel * kPanelBytes);
              }
            }
          },
          [&] {
            if (strip == 0) meanwhile();
          },
          sums);
    }
  }
};

// Multiplies FP8 by FP8. Both scales join each chunk's sums as they are added in f32.
struct Fp8Product : Stage<Fp8Layout, 1, true> {
  static_assert(op::Quantise::kBlock == Layout::kColumns);

  template <int kActivePanels, class Meanwhile>
  STRAIT_DEVICE static void add(Accumulator (&sums)[kPanels], const std::byte* stage,
                                const std::byte* weights, Meanwhile meanwhile) {
#pragma unroll
    for (int panel = 0; panel < kActivePanels; ++panel) {
      // Loading these again for each panel is cheaper than the registers to keep them in.
      Strip codes;
#pragma unroll
      for (int step = 0; step < kPanelSteps; ++step)
        codes.at[step] = load_down(shared_address(weights), 0, step);
      codes.settle();
      Accumulator chunk;
      run_products(
          [&] { multiply_fp8(chunk, codes.at, shared_address(stage) + panel * kPanelBytes); },
          Idle{}, chunk);
      const float weight_scales[] = {Layout::scale(weights, 0), Layout::scale(weights, 1)};
      const float* scales = reinterpret_cast<const float*>(stage + kScalesAt) + 64 * panel;

#pragma unroll
      for (int block = 0; block < 8; ++block) {
        const float2 pair = reinterpret_cast<const float2*>(scales)[4 * block + quad_lane()];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[panel].at[block][i] +=
              chunk.at[block][i] * weight_scales[i / 2] * (i % 2 == 0 ? pair.x : pair.y);
        }
      }
      if (panel == 0) meanwhile();
    }
  }
};

// Turns the sums (weight rows by routes) in shared memory, so that each route is written in one
// run.
STRAIT_DEVICE void write_results(const Arguments& a, Accumulator (&sums)[kPanels], int count,
                                 const int* routes) {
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
        *reinterpret_cast<uint4*>(a.out[routes[row]] + at) =
            *reinterpret_cast<const uint4*>(results + row * kResultStride + column);
      }
    }
  }
}

template <class Product>
__global__ void __launch_bounds__(kThreads, Product::Layout::kPlanes == 1 ? 2 : 1)
    matmul_kernel(const __grid_constant__ Arguments a) {
  using Layout = typename Product::Layout;
  __shared__ int routes[kExpertTileRows];
  __shared__ int input_rows[kExpertTileRows];
  await_previous();
  const Share share = find_share(a);
  if (share.count == 0) return;
  if (threadIdx.x < share.count) {
    const int at = share.first + threadIdx.x;
    routes[threadIdx.x] = a.sorted.order != nullptr ? a.sorted.order[at] : at;
    input_rows[threadIdx.x] = routes[threadIdx.x] / a.routes_a_row;
  }
  __syncthreads();

  const Tiling tiling{a.matrix.rows, a.gated ? a.matrix.rows / 2 : 0};
  const int warp = warp_id();
  const int weights_at = Product::kWeightsAt + warp * Layout::kStageBytes;
  const int tile = blockIdx.x * kWarps + warp;
  typename Layout::Source weights(a.matrix, tiling.rows_of(tile, share.expert), 0);
  const int chunks = ceil_div(a.matrix.columns, Layout::kColumns);
  Pipeline pipeline(chunks, a.stages, [&](int chunk, int stage) {
    const Shared start = shared_address(shared_memory()) + stage * Product::kBytes;
    weights.fetch(a.matrix, start + weights_at + weights.lane_offset(), Copy{});
    weights.advance(a.matrix, 1);
    const int piece = threadIdx.x % 8;
    const int first_byte = chunk * Product::kStrips * kPanelRowBytes + 16 * piece;
#pragma unroll
    for (int i = 0; i < kRowsAThread; ++i) {
      // Rows past the end keep whatever is there: it reaches only sums that nobody reads.
      const int row = threadIdx.x / 8 + i * (kThreads / 8);
      if (row >= share.count) continue;
      const std::byte* source = a.x[input_rows[row]] + first_byte;
#pragma unroll
      for (int strip = 0; strip < Product::kStrips; ++strip) {
        copy_async(panel_piece(start + strip * kInputBytes, row, piece),
                   source + strip * kPanelRowBytes,
                   first_byte + strip * kPanelRowBytes < a.x.width);
      }
    }
    if (Product::kScaled && threadIdx.x < share.count) {
      copy_word_async(start + Product::kScalesAt + 4 * threadIdx.x,
                      a.x_scales[input_rows[threadIdx.x]] + chunk);
    }
  });
  pipeline.prime();
  Accumulator sums[kPanels];
  const auto accumulate = [&]<int kActivePanels>(std::integral_constant<int, kActivePanels>) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const std::byte* stage = shared_memory() + pipeline.acquire() * Product::kBytes;
      Product::template add<kActivePanels>(sums, stage, stage + weights_at,
                                           [&] { pipeline.refill(); });
    }
  };
  if (share.count <= 64) {
    accumulate(std::integral_constant<int, 1>{});
  } else {
    accumulate(std::integral_constant<int, kPanels>{});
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
  const auto start_as = [&]<class Product>(Product) {
    a.stages = std::clamp((call.gpu.shared_bytes / 2 - 2048) / Product::kBytes, 2, kMaxStages);
    const dim3 grid(ceil_div(Tiling{a.matrix.rows, 0}.tiles(), kWarps), row_tiles);
    call.start(matmul_kernel<Product>, grid, kThreads, a.stages * Product::kBytes, a);
  };
  if (a.x_scales) return start_as(Fp8Product{});
  with_layout(a.matrix, [&]<class Layout>(Layout) { start_as(Bf16Product<Layout>{}); });
}

// Views a value that has `parts` results of experts side by side as one row for each.
template <class T>
Rows<T> by_route(Rows<T> value, int parts) {
  return parts == 1 ? value : Rows<T>{value.data, value.width / parts, value.width / parts};
}

template <class ExpertOp>
void start_experts(const Call& call, bool up) {
  const auto& op = call.op<ExpertOp>();
  const int chosen = call.value<int32_t>(op.experts).width;
  const ExpertTiles sorted = ExpertTiles::of(call);
  const auto inputs =
      static_cast<int>(call.schedule.plan.values[op.x].width / call.weight(op.matrix).columns);
  start(call,
        {.matrix = call.weight(op.matrix),
         .gated = up,
         .x = by_route(call.bytes(op.x), inputs),
         .x_scales = by_route(call.value<float>(op.x_scales), inputs),
         .routes_a_row = chosen / inputs,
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
              .x = call.bytes(project.x),
              .x_scales = call.value<float>(project.x_scales),
              .routes_a_row = 1,
              .rows = call.rows(project.x)};
  if (const ValueId first = project.outs.front();
      call.schedule.plan.values[first].dtype == DType::kF32) {
    a.logits = call.value<float>(first);
  } else {
    a.out = call.value(first);
    a.out.data += segment.column - call.schedule.plan.values[first].column;
    a.out.width = a.matrix.rows;
  }
  start(call, a, ceil_div(a.rows, kExpertTileRows));
}

}  // namespace strait::cuda
