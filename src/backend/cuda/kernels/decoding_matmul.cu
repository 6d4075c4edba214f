// Products with many rows that neither Hopper's direct kernel nor cuBLASLt takes: F16, F32, FP8
// with a bf16 input, and on other cards all experts and bricks. A block multiplies 128 weight rows
// by up to 128 activation rows. Where that makes too few blocks, those of a cluster share the
// columns.
#include "backend/cuda/device/weight_layouts.cuh"
#include "backend/cuda/kernels/products.h"

namespace strait::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kPanels = kCudaTileRows / 64;
constexpr int kRowsAThread = kCudaTileRows * 8 / kThreads;
constexpr int kResultStride = 16 * kWarps + kPiece;

struct Arguments : Product {
  int rows;            // of a dense product
  ExpertTiles sorted;  // of a routed one
  int splits;          // the blocks of a cluster
  int stages;
  int stage_bytes;
  int strip_bytes;  // of the input: few rows leave room for more stages
};

// A stage of the pipeline has the input's strips, each 128 bytes wide, then every warp's weights.
template <class Layout>
struct Stage {
  static constexpr int kStrips = Layout::kColumns / kPanelWidth;

  // The tensor cores read whole panels, and so past a short strip, but never past its stage.
  static int bytes(int strip_bytes) {
    const int weights = round_up(kWarps * Layout::kStageBytes, 1024);
    return kStrips * strip_bytes +
           std::max(weights, round_up(strip_bytes, kPanelBytes) - strip_bytes);
  }

  template <int kActivePanels, class Meanwhile>
  STRAIT_DEVICE static void add(Accumulator (&sums)[kPanels], const std::byte* stage,
                                int strip_bytes, const std::byte* weights, Meanwhile meanwhile) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      Strip planes[Layout::kPlanes];
      Layout::decode(weights, strip, planes);
#pragma unroll
      for (Strip& plane : planes) plane.settle();
      const Shared input = shared_address(stage) + strip * strip_bytes;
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

#ifdef STRAIT_HOPPER
// The cluster's first block gets the others' sums added to its own, in a fixed order.
STRAIT_DEVICE void gather_sums(Accumulator (&sums)[kPanels], int count, int rank, int splits) {
  float4* mine = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x;
  const auto for_each_block = [&](auto visit) {
#pragma unroll
    for (int block = 0; block < 8 * kPanels; ++block) {
      if (8 * block < count) visit(sums[block / 8].at[block % 8], mine + block * kThreads);
    }
  };
  __syncthreads();
  if (rank > 0) for_each_block([](const float* s, float4* at) { *at = {s[0], s[1], s[2], s[3]}; });
  sync_cluster();
  if (rank > 0) return;
#pragma unroll 1
  for (int other = 1; other < splits; ++other) {
    for_each_block([&](float* s, float4* at) {
      const float4 terms = load_from(other, shared_address(at));
      s[0] += terms.x, s[1] += terms.y, s[2] += terms.z, s[3] += terms.w;
    });
  }
}
#endif

// Turns the sums (weight rows by routes) in shared memory, so that each route is written in one
// run.
STRAIT_DEVICE void write_results(const Arguments& a, Accumulator (&sums)[kPanels], int count,
                                 const int* routes, int weight_block) {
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
      if (const int at = weight_block * width + column; row < count && at < a.width) {
        *reinterpret_cast<uint4*>(a.out.plain[routes[row]] + at) =
            *reinterpret_cast<const uint4*>(results + row * kResultStride + column);
      }
    }
  }
}

template <class Layout>
__global__ void __launch_bounds__(kThreads, Layout::kPlanes == 1 ? 2 : 1)
    decoding_kernel(const __grid_constant__ Arguments a) {
  using Stage = Stage<Layout>;
  __shared__ int routes[kCudaTileRows];
  __shared__ int input_rows[kCudaTileRows];
  await_previous();
  if (a.routed && blockIdx.y >= *a.sorted.count) return;
  const ExpertTiles::Tile share =
      a.routed ? a.sorted.tiles[blockIdx.y] : ExpertTiles::dense_tile(blockIdx.y, a.rows);
  if (threadIdx.x < share.count) {
    const int at = share.first + threadIdx.x;
    routes[threadIdx.x] = a.routed ? a.sorted.order[at] : at;
    input_rows[threadIdx.x] = routes[threadIdx.x] / a.routes_a_row;
  }
  __syncthreads();

  const Tiling tiling{a.matrix.rows, a.gated ? a.matrix.rows / 2 : 0};
  const int warp = warp_id();
  const int weights_at = Stage::kStrips * a.strip_bytes + warp * Layout::kStageBytes;
  const int weight_block = blockIdx.x / a.splits;
  const int rank = blockIdx.x % a.splits;
  const int tile = weight_block * kWarps + warp;
  const int all_chunks = ceil_div(a.matrix.columns, Layout::kColumns);
  const int first_chunk = all_chunks * rank / a.splits;
  const int chunks = all_chunks * (rank + 1) / a.splits - first_chunk;
  typename Layout::Source weights(a.matrix, tiling.rows_of(tile, share.expert), first_chunk);
  Pipeline pipeline(chunks, a.stages, [&](int chunk, int stage) {
    const Shared start = shared_address(shared_memory()) + stage * a.stage_bytes;
    weights.fetch(a.matrix, start + weights_at, Copy{});
    weights.advance(a.matrix);
    const int piece = threadIdx.x % 8;
    const int first_byte = (first_chunk + chunk) * Stage::kStrips * kPanelRowBytes + 16 * piece;
#pragma unroll
    for (int i = 0; i < kRowsAThread; ++i) {
      // Rows past the end keep whatever is there: it reaches only sums that nobody reads.
      const int row = threadIdx.x / 8 + i * (kThreads / 8);
      if (row >= share.count) continue;
      const std::byte* source = a.x[input_rows[row]] + first_byte;
#pragma unroll
      for (int strip = 0; strip < Stage::kStrips; ++strip) {
        copy_async(panel_piece(start + strip * a.strip_bytes, row, piece),
                   source + strip * kPanelRowBytes,
                   first_byte + strip * kPanelRowBytes < a.x.width);
      }
    }
  });
  pipeline.prime();
  Accumulator sums[kPanels];
  const auto accumulate = [&]<int kActivePanels>(std::integral_constant<int, kActivePanels>) {
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const std::byte* stage = shared_memory() + pipeline.acquire() * a.stage_bytes;
      Stage::template add<kActivePanels>(sums, stage, a.strip_bytes, stage + weights_at,
                                         [&] { pipeline.refill(); });
    }
  };
  if (share.count <= 64) {
    accumulate(std::integral_constant<int, 1>{});
  } else {
    accumulate(std::integral_constant<int, kPanels>{});
  }
#ifdef STRAIT_HOPPER
  if (a.splits > 1) gather_sums(sums, share.count, rank, a.splits);
  if (rank > 0) return meet_cluster();  // its memory must last until it is read
#endif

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
  if (a.out.plain) write_results(a, sums, share.count, routes, weight_block);
#ifdef STRAIT_HOPPER
  if (a.splits > 1) meet_cluster();
#endif
}

// The size of cluster that gets through so many blocks' work soonest.
int splits_for(Gpu& gpu, const void* kernel, const Arguments& a, int blocks, int chunks) {
  constexpr int kMostSplits = 8;
  constexpr int kChunksToStart = 4;
  const int places = 2 * gpu.multiprocessors;
  if (blocks > 2 * places) return 1;
  int best = 1;
  int least = ceil_div(blocks, places) * (chunks + kChunksToStart);
  for (int splits = 2; splits <= std::min(kMostSplits, chunks / 2); ++splits) {
    const int clusters = gpu.most_clusters(kernel, kThreads, a.stages * a.stage_bytes, splits);
    const int gathering = (splits - 1) * a.strip_bytes / kPanelBytes;
    const int time = ceil_div(blocks, std::max(clusters, 1)) *
                     (ceil_div(chunks, splits) + kChunksToStart + gathering);
    if (time < least) best = splits, least = time;
  }
  return best;
}

}  // namespace

void decoding_matmul(const Call& call, const Product& product, int rows) {
  Arguments a{product, rows};
  int row_tiles = ceil_div(rows, kCudaTileRows);
  if (product.routed) {
    a.sorted = ExpertTiles::of(call);
    row_tiles = cuda_expert_tiles(rows * call.value<int32_t>(call.launch.scratch[0]).width,
                                  product.matrix.padded_rows / product.matrix.rows);
  }
  const int blocks = ceil_div(Tiling{a.matrix.rows, 0}.tiles(), kWarps);
  a.strip_bytes = round_up(std::min(rows, kCudaTileRows), 8) * kPanelRowBytes;
  with_layout(a.matrix, [&]<class Layout>(Layout) {
    const auto* kernel = reinterpret_cast<const void*>(decoding_kernel<Layout>);
    a.stage_bytes = Stage<Layout>::bytes(a.strip_bytes);
    a.stages = std::clamp((call.gpu.shared_bytes / 2 - 2048) / a.stage_bytes, 2, kMaxStages);
    a.splits = a.routed || !call.schedule.options.hopper
                   ? 1
                   : splits_for(call.gpu, kernel, a, blocks * row_tiles,
                                ceil_div(a.matrix.columns, Layout::kColumns));
    call.gpu.launch(kernel, dim3(blocks * a.splits, row_tiles), kThreads, a.stages * a.stage_bytes,
                    &a, true, a.splits);
  });
}

}  // namespace strait::cuda
