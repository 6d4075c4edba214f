// Flash attention over pages. A query is a (row, head) pair; a warpgroup takes 64 that share a key
// head, so the heads of a group read each page once. Long sequences are cut by rows. Short ones are
// cut by context, into splits that a second kernel merges. In sparse attention a warpgroup has one
// row, and gathers the tokens that it chose into tiles of a page's size.
#include <numbers>

#include "backend/cuda/device/bit_tricks.cuh"
#include "backend/cuda/device/kv_pages.cuh"
#include "backend/cuda/device/tensor_cores.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

static_assert(kPageTokens == 64, "a page is one panel high");

struct Arguments {
  StepTables step;
  Rows<Act> q;
  KvPages cache;
  int group;  // query heads for each key head
  float scale;
  Rows<Act> gate;
  Rows<Act> out;
  Rows<float> partials;  // only for short sequences
  int splits;
  int stages;
  Rows<int32_t> blocks;  // only in sparse attention
  int block_shift;
  int first_row;

  STRAIT_DEVICE int pages_a_split(int tokens) const {
    return ceil_div(ceil_div(tokens, kPageTokens), splits);
  }

  // How many tokens a row reads.
  STRAIT_DEVICE int tokens_at(int position) const {
    if (!blocks) return position + 1;
    const int dropped = max(((position + 1) >> block_shift) - blocks.width, 0);
    return position + 1 - (dropped << block_shift);
  }

  // A head's weighted sum of values, then its largest score and its sum of weights.
  STRAIT_DEVICE float* partial(int row, int split, int head) const {
    return partials[row * splits + split] + head * (cache.head_size + 4);
  }

  STRAIT_DEVICE void write_pair(int row, int column, float first, float second) const {
    first *= cache.scales.value;
    second *= cache.scales.value;
    if (gate) {
      const float2 gates = unpack(*reinterpret_cast<const uint32_t*>(gate[row] + column));
      first = rounded(first) * sigmoid(gates.x);
      second = rounded(second) * sigmoid(gates.y);
    }
    *reinterpret_cast<uint32_t*>(out[row] + column) = pack(first, second);
  }
};

STRAIT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The running softmax of a lane's two queries, in base 2.
struct Softmax {
  float top[2] = {-1e30F, -1e30F};
  float sum[2] = {};

  // Turns scores into weights, and rescales what has been summed so far.
  template <int kPanels>
  STRAIT_DEVICE void update(Accumulator& scores, float scale, Accumulator (&values)[kPanels]) {
    float best[2] = {-INFINITY, -INFINITY};
    scores.for_each([&](float score, int half, int) { best[half] = max(best[half], score); });
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_top = max(top[half], reduce_lanes<4>(best[half], Max{}) * scale);
      shrink[half] = fast_exp2(top[half] - new_top);
      sum[half] *= shrink[half];
      top[half] = new_top;
    }
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(score * scale - top[half]);
      sum[half] += score;
    });
    if (__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) {
#pragma unroll
      for (Accumulator& panel : values) {
        panel.for_each([&](float& value, int half, int) { value *= shrink[half]; });
      }
    }
  }
};

// A thread's 16-byte runs of a page's keys or values in FP8, which become two pieces each:
// visit(token, first element, offset of the first piece in the tile).
template <int kPanels, class Visit>
STRAIT_DEVICE void for_each_fp8_run(Visit visit) {
  constexpr int kRuns = 4 * kPanels;
  const int run = threadIdx.x % kRuns;
#pragma unroll 4
  for (int token = threadIdx.x / kRuns; token < kPageTokens; token += blockDim.x / kRuns) {
    visit(token, 16 * run, panel_piece(run / 4 * kPanelBytes, token, run % 4 * 2));
  }
}

// What lies past `tokens` may be anything, and even a weight of 0 would let a NaN through.
// token_at(i) is asked only for tokens that exist.
template <int kPanels, class TokenAt>
STRAIT_DEVICE void fetch_tile(const KvPages& cache, Shared tile, int tokens, TokenAt token_at) {
  const int size = cache.head_size;
  if (!cache.fp8) {
    return fetch_panels<kPanels>(tile, tokens, size, threadIdx.x, blockDim.x, [&](int token) {
      return reinterpret_cast<const Act*>(token_at(token));
    });
  }
  for_each_fp8_run<kPanels>([&](int token, int first, int offset) {
    copy_async(tile + offset, token_at(token < tokens ? token : 0) + first,
               token < tokens && first < size);
  });
}

// For the blocks of a row's tiles from `first_tile` on, where each starts among the tokens of all
// pages. The open block comes last.
STRAIT_DEVICE void find_places(const Arguments& a, int row, int position, const int32_t* pages,
                               int first_tile, int tiles, int32_t* places) {
  const int whole = (position + 1) >> a.block_shift;
  const int chosen = min(whole, a.blocks.width);
  const int first = first_tile * kPageTokens >> a.block_shift;
  const int end = min((first_tile + tiles) * kPageTokens >> a.block_shift, chosen + 1);
  for (int i = first + threadIdx.x; i < end; i += blockDim.x) {
    const int start = min((i < chosen ? a.blocks[row][i] : whole) << a.block_shift, position);
    places[i - first] = pages[start / kPageTokens] * kPageTokens + start % kPageTokens;
  }
  __syncthreads();
}

template <int kPanels>
STRAIT_DEVICE void widen_in_place(std::byte* tile) {
  for_each_fp8_run<kPanels>([&](int, int, int offset) {
    const auto widen = [](uint32_t first, uint32_t second) {
      return uint4{widen_fp8(first, kLowBytes), widen_fp8(first, kHighBytes),
                   widen_fp8(second, kLowBytes), widen_fp8(second, kHighBytes)};
    };
    const uint4 codes = *reinterpret_cast<const uint4*>(tile + offset);
    *reinterpret_cast<uint4*>(tile + offset) = widen(codes.x, codes.y);
    *reinterpret_cast<uint4*>(tile + (offset ^ 16)) = widen(codes.z, codes.w);
  });
}

// The rows that a block of the grid's second axis takes. It has none if it only fills a bucket.
template <bool kSparse>
STRAIT_DEVICE StepTables::Chunk my_rows(const Arguments& a) {
  if constexpr (kSparse) {
    const int row = a.first_row + blockIdx.y;
    return {a.step.rows[row].sequence, row, a.step.rows[row].page >= 0 ? 1 : 0};
  }
  // The last chunks have the most to do, so they go first.
  if (!a.partials) return a.step.chunks[gridDim.y - 1 - blockIdx.y];
  if (blockIdx.y >= a.step.header->short_sequences) return {};
  const Sequence& sequence = a.step.sequences[blockIdx.y];
  return {static_cast<int>(blockIdx.y), sequence.first_row, sequence.rows};
}

// The grid is (key heads x blocks of queries; sequences, chunks or sparse rows; splits).
template <int kPanels, bool kSparse>
__global__ void __launch_bounds__(2 * kWarpgroup, 1)
    attend_kernel(const __grid_constant__ Arguments a) {
  constexpr int kTileBytes = kPanels * kPanelBytes;
  const bool split = static_cast<bool>(a.partials);
  const StepTables::Chunk chunk = my_rows<kSparse>(a);
  if (chunk.rows == 0) return await_previous();
  const Sequence sequence = a.step.sequences[chunk.sequence];
  const int first_row = chunk.first_row;
  const int true_position = sequence.position + first_row - sequence.first_row;
  // From here on, a sparse row's positions count only the tokens that it reads.
  const int first_position = kSparse ? a.tokens_at(true_position) - 1 : true_position;
  const int queries = chunk.rows * a.group;
  const int key_head = blockIdx.x % a.cache.heads;
  const int block_query = blockIdx.x / a.cache.heads * (blockDim.x / 2);
  const int end = first_position +
                  (min(block_query + static_cast<int>(blockDim.x) / 2, queries) - 1) / a.group + 1;
  const int pages_a_split = a.pages_a_split(first_position + chunk.rows);
  const int first_page = blockIdx.z * pages_a_split;
  const int pages = min(ceil_div(end, kPageTokens) - first_page, pages_a_split);
  if (block_query >= queries || pages <= 0) return await_previous();

  const int size = a.cache.head_size;
  const int warp = warp_id();
  const Shared q_tile = shared_address(shared_memory()) + warp / 4 * kTileBytes;
  const Shared kv_tiles = shared_address(shared_memory()) + blockDim.x / kWarpgroup * kTileBytes;
  const int32_t* page_table = a.step.pages + sequence.first_page;
  auto* places = reinterpret_cast<int32_t*>(shared_memory() + (1 + 2 * a.stages) * kTileBytes);
  // The choice of blocks is two kernels old.
  if constexpr (kSparse)
    find_places(a, first_row, true_position, page_table, first_page, pages, places);
  int next_page = kSparse ? 0 : page_table[first_page];
  Pipeline pipeline(pages, a.stages, [&](int index, int stage) {
    const int page = next_page;
    if (!kSparse && index + 1 < pages) next_page = page_table[first_page + index + 1];
    const int tokens = end - (first_page + index) * kPageTokens;
    const Shared keys = kv_tiles + 2 * stage * kTileBytes;
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int head = part * a.cache.heads + key_head;
      fetch_tile<kPanels>(a.cache, keys + part * kTileBytes, tokens, [&](int token) {
        if constexpr (!kSparse) return a.cache.keys(page, head) + token * a.cache.token_bytes();
        const unsigned place = places[(index * kPageTokens + token) >> a.block_shift] +
                               (token & ((1 << a.block_shift) - 1));
        return a.cache.keys(place / kPageTokens, head) +
               place % kPageTokens * a.cache.token_bytes();
      });
    }
  });
  // Only a sparse row's last tokens can be the step's own.
  const int past = kSparse ? end - (true_position + 1 - sequence.position) : sequence.position;
  const bool starts_in_the_past = (first_page + max(a.stages - 1, 1)) * kPageTokens <= past;
  if (starts_in_the_past) pipeline.prime();
  await_previous();
  const int group_query = block_query + warp / 4 * 64;
  const auto row_of = [&](int query) { return first_row + query / a.group; };
  const auto head_of = [&](int query) { return key_head * a.group + query % a.group; };
  fetch_panels<kPanels>(q_tile, queries - group_query, size, threadIdx.x % kWarpgroup, kWarpgroup,
                        [&](int i) {
                          const int query = min(group_query + i, queries - 1);
                          return a.q[row_of(query)] + head_of(query) * size;
                        });
  commit_copies();
  if (!starts_in_the_past) pipeline.prime();

  const int my_query = group_query + warp % 4 * 16 + quad();
  const int positions[2] = {first_position + my_query / a.group,
                            first_position + (my_query + 8) / a.group};
  const int unmasked = first_position + block_query / a.group + 1;
  Accumulator values[kPanels];
  Softmax softmax;
  for (int page = first_page; page < first_page + pages; ++page) {
    const int stage = pipeline.acquire([&](int arrived) {
      if (!a.cache.fp8) return;
      std::byte* tiles = shared_memory() + (blockDim.x / kWarpgroup + 2 * arrived) * kTileBytes;
      widen_in_place<kPanels>(tiles);
      widen_in_place<kPanels>(tiles + kTileBytes);
    });
    const Shared keys = kv_tiles + 2 * stage * kTileBytes;
    Accumulator scores;
    run_products(
        [&] {
#pragma unroll
          for (int i = 0; i < kPanels; ++i) {
            multiply_panels(scores, q_tile + i * kPanelBytes, keys + i * kPanelBytes);
          }
        },
        [&] { pipeline.refill(); }, scores);
    if ((page + 1) * kPageTokens > unmasked) {
      scores.for_each([&](float& score, int half, int token) {
        if (page * kPageTokens + token > positions[half]) score = -INFINITY;
      });
    }
    softmax.update(scores, a.scale, values);
    const Strip weights(scores);
    run_products(
        [&] {
#pragma unroll
          for (int i = 0; i < kPanels; ++i) {
            multiply<Over::kRows>(values[i], weights, keys + kTileBytes + i * kPanelBytes);
          }
        },
        Idle{}, values);
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = reduce_lanes<4>(softmax.sum[half], Sum{});
    const int query = my_query + 8 * half;
    if (query >= queries) continue;
    const int row = row_of(query);
    const int head = head_of(query);
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        values[i].for_each_pair([&](float first, float second, int of_half, int column) {
          column += i * kPanelWidth;
          if (of_half == half && column < size) visit(column, first, second);
        });
      }
    };
    if (split) {
      auto* partial = reinterpret_cast<float2*>(a.partial(row, blockIdx.z, head));
      for_each_pair(
          [&](int column, float first, float second) { partial[column / 2] = {first, second}; });
      partial[size / 2] = {softmax.top[half], sum};
    } else {
      const float inverse = 1 / sum;
      for_each_pair([&](int column, float first, float second) {
        a.write_pair(row, head * size + column, first * inverse, second * inverse);
      });
    }
  }
}

constexpr int kMergeColumns = kCudaMaxHeadSize / 2;
constexpr int kMergeParts = 4;

// The grid is (heads, rows). A thread adds up two columns of every fourth split.
__global__ void __launch_bounds__(kMergeColumns* kMergeParts)
    merge_kernel(const __grid_constant__ Arguments a) {
  __shared__ float4 parts[kMergeParts][kMergeColumns];
  const StepTables::Row row = a.step.rows[blockIdx.y];
  const Sequence& sequence = a.step.sequences[row.sequence];
  const int tokens = a.tokens_at(row.position);
  const int splits = (tokens - 1) / kPageTokens /
                         a.pages_a_split(a.blocks ? tokens : sequence.position + sequence.rows) +
                     1;
  await_previous();
  if (row.page < 0) return;
  const int size = a.cache.head_size;
  const int pair = threadIdx.x % kMergeColumns;
  const int part = threadIdx.x / kMergeColumns;

  // Two values, the largest score and the sum of weights.
  float4 total = {0, 0, -1e30F, 0};
  const auto add = [&](float4 other) {
    const float top = max(total.z, other.z);
    const float mine = fast_exp2(total.z - top);
    const float theirs = fast_exp2(other.z - top);
    total = {total.x * mine + other.x * theirs, total.y * mine + other.y * theirs, top,
             total.w * mine + other.w * theirs};
  };
  constexpr int kBatch = 8;
  for (int first = part; first < splits && 2 * pair < size; first += kBatch * kMergeParts) {
    float4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = {0, 0, -1e30F, 0};
      if (const int split = first + i * kMergeParts; split < splits) {
        const auto* partial =
            reinterpret_cast<const float2*>(a.partial(blockIdx.y, split, blockIdx.x));
        batch[i] = {partial[pair].x, partial[pair].y, partial[size / 2].x, partial[size / 2].y};
      }
    }
#pragma unroll
    for (const float4& each : batch) add(each);
  }
  parts[part][pair] = total;
  __syncthreads();
  if (part != 0 || 2 * pair >= size) return;
  for (int other = 1; other < kMergeParts; ++other) add(parts[other][pair]);
  a.write_pair(blockIdx.y, blockIdx.x * size + 2 * pair, total.x / total.w, total.y / total.w);
}

Arguments arguments_of(const Call& call) {
  const auto& attend = call.op<op::Attend>();
  const auto* gate = call.launch.find<op::SigmoidGate>();
  const KvPages cache =
      KvPages::of(call, attend.cache, attend.kv_heads, attend.head_size, attend.scales);
  return {.step = call.step,
          .q = call.value(attend.q),
          .cache = cache,
          .group = attend.heads / attend.kv_heads,
          .scale = cache.scales.key * std::numbers::log2e_v<float> /
                   std::sqrt(static_cast<float>(attend.head_size)),
          .gate = call.value(gate != nullptr ? gate->gate : kNoValue),
          .out = call.value(gate != nullptr ? gate->out : attend.out),
          .splits = 1,
          .stages = 1,
          .blocks = call.value<int32_t>(attend.blocks),
          .block_shift = std::countr_zero(static_cast<unsigned>(attend.block))};
}

int tile_bytes(const Arguments& a) {
  return static_cast<int>(std::bit_ceil<unsigned>(ceil_div(a.cache.head_size, kPanelWidth))) *
         kPanelBytes;
}

template <bool kSparse>
void start(const Call& call, const Arguments& a, int most_rows, int count, int warpgroups) {
  const int tile = tile_bytes(a);
  const auto kernel = tile == kPanelBytes       ? attend_kernel<1, kSparse>
                      : tile == 2 * kPanelBytes ? attend_kernel<2, kSparse>
                                                : attend_kernel<4, kSparse>;
  const dim3 grid(a.cache.heads * ceil_div(most_rows * a.group, 64 * warpgroups), count, a.splits);
  const int places = kSparse ? (a.blocks.width + 1) * static_cast<int>(sizeof(int32_t)) : 0;
  call.start(kernel, grid, warpgroups * kWarpgroup, (warpgroups + 2 * a.stages) * tile + places, a);
}

}  // namespace

void attend_splits(const Call& call) {
  Arguments a = arguments_of(call);
  const int rows = call.shape.short_rows;
  a.partials = call.value<float>(call.launch.scratch.front());
  a.splits = context_splits(rows);
  if (a.blocks) {
    a.splits = std::min(a.splits, ceil_div((a.blocks.width + 1) << a.block_shift, kPageTokens));
    start<true>(call, a, 1, rows, 1);
  } else {
    start<false>(call, a, std::min(rows, kMaxShortRows), call.shape.short_sequences, 1);
  }
  call.start(merge_kernel, dim3(a.group * a.cache.heads, rows), kMergeColumns * kMergeParts, 0, a);
}

void attend_tiles(const Call& call) {
  Arguments a = arguments_of(call);
  if (a.blocks) {
    // Two blocks share a multiprocessor, and one multiplies while the other gathers.
    a.first_row = call.shape.short_rows;
    return start<true>(call, a, 1, call.shape.long_rows, 1);
  }
  const bool roomy = 6 * tile_bytes(a) <= call.gpu.shared_bytes;
  a.stages = roomy ? 2 : 1;
  start<false>(call, a, kChunkRows, call.chunks, roomy ? 2 : 1);
}

}  // namespace strait::cuda
