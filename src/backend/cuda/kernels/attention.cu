// Flash attention over pages. A query is a (row, head) pair; a warpgroup takes 64 that share a key
// head, so the heads of a group read each page once. Where the queries are too few to fill the
// card, their contexts are cut into splits that a second kernel merges. In sparse attention a
// warpgroup has one row, and gathers the tokens that it chose into tiles of a page's size.
#include <numbers>

#include "backend/cuda/device/context_splits.cuh"
#include "backend/cuda/device/kv_tiles.cuh"
#include "backend/cuda/device/narrow.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kMostStages = 3;

// How keys and values reach shared memory: the block's threads copy pages or chosen blocks, or
// Hopper's copy engine brings pages.
enum class Source : uint8_t { kPages, kBlocks, kEngine };

struct Arguments : ContextSplits {
  Rows<Act> q;
  KvPages cache;
  int group;  // query heads for each key head
  float scale;
  Rows<Act> gate;
  Result out;
  Rows<float> partials;
  int most_rows;  // of a unit
  int stages;
  bool early;             // for the merge; see Call::may_let_next_start_early()
  CUtensorMap cache_map;  // for Source::kEngine; see KvPages::as_matrix()

  // A head's weighted sum of values, then its largest score and its sum of weights.
  STRAIT_DEVICE float* partial(int slot, int row_of_unit, int head) const {
    return partials[slot * most_rows + row_of_unit] + head * (cache.head_size + 4);
  }

  // A warp holds a head, a piece in each lane.
  STRAIT_DEVICE bool holds() const { return lane_id() * kPiece < cache.head_size; }
  STRAIT_DEVICE int column_of(int head) const {
    return head * cache.head_size + lane_id() * kPiece;
  }

  STRAIT_DEVICE uint4 gate_of(int row, int head) const {
    return gate && holds() ? *reinterpret_cast<const uint4*>(gate[row] + column_of(head)) : uint4{};
  }

  STRAIT_DEVICE void write_head(int row, int head, uint4 attended, uint4 gates) const {
    if (!holds()) return;
    const Piece x(attended);
    const Piece by(gates);
    store(out, row, column_of(head),
          gate ? Piece::of([&](int i) { return x[i] * sigmoid(by[i]); }) : x);
  }
};

STRAIT_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The running softmax of a lane's two queries, in base 2. `top` follows the largest score only when
// that gets far ahead, so that the sums seldom need rescaling.
struct Softmax {
  static constexpr float kMostLead = 8;

  float top[2] = {-1e30F, -1e30F};
  float sum[2] = {};
  float shrink[2];

  // Turns scores into weights.
  STRAIT_DEVICE void update(Accumulator& scores, float scale) {
    float best[2] = {-INFINITY, -INFINITY};
    scores.for_each([&](float score, int half, int) { best[half] = max(best[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float highest = reduce_lanes<4>(best[half], Max{}) * scale;
      const float new_top = highest > top[half] + kMostLead ? highest : top[half];
      shrink[half] = fast_exp2(top[half] - new_top);
      sum[half] *= shrink[half];
      top[half] = new_top;
    }
    scores.for_each([&](float& score, int half, int) {
      score = fast_exp2(score * scale - top[half]);
      sum[half] += score;
    });
  }

  // Brings the sums of values from before the latest update() to its scale.
  template <int kPanels>
  STRAIT_DEVICE void rescale(Accumulator (&values)[kPanels]) const {
    if (!__any_sync(kAllLanes, shrink[0] != 1 || shrink[1] != 1)) return;
#pragma unroll
    for (Accumulator& panel : values) {
      panel.for_each([&](float& value, int half, int) { value *= shrink[half]; });
    }
  }
};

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

// A warpgroup's queries.
struct Queries {
  int first_row;
  int first_head;
  int group;
  int first;  // among those of the unit
  int count;

  STRAIT_DEVICE int row_of_unit(int i) const { return (first + i) / group; }
  STRAIT_DEVICE int row(int i) const { return first_row + row_of_unit(i); }
  STRAIT_DEVICE int head(int i) const { return first_head + (first + i) % group; }
};

template <int kPanels>
STRAIT_DEVICE void write_partials(const Arguments& a, const Queries& queries, int slot, int mine,
                                  const Softmax& softmax, Accumulator (&values)[kPanels]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = reduce_lanes<4>(softmax.sum[half], Sum{});
    const int query = mine + 8 * half;
    if (query >= queries.count) continue;
    auto* partial =
        reinterpret_cast<float2*>(a.partial(slot, queries.row_of_unit(query), queries.head(query)));
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      values[i].for_each_pair([&](float first, float second, int of_half, int column) {
        column += i * kPanelWidth;
        if (of_half == half && column < a.cache.head_size) partial[column / 2] = {first, second};
      });
    }
    partial[a.cache.head_size / 2] = {softmax.top[half], sum};
  }
}

// Each warp passes its results through its own rows of `tile`, to write whole heads.
template <int kPanels>
STRAIT_DEVICE void write_results(const Arguments& a, const Queries& queries, std::byte* tile,
                                 int mine, const Softmax& softmax, Accumulator (&values)[kPanels]) {
  const float factors[] = {a.cache.scales.value / reduce_lanes<4>(softmax.sum[0], Sum{}),
                           a.cache.scales.value / reduce_lanes<4>(softmax.sum[1], Sum{})};
#pragma unroll
  for (int i = 0; i < kPanels; ++i) {
    values[i].for_each_pair([&](float first, float second, int half, int column) {
      const int piece = panel_piece(i * kPanelBytes, mine + 8 * half, column / kPiece);
      reinterpret_cast<uint32_t*>(tile + piece)[quad_lane()] =
          pack(first * factors[half], second * factors[half]);
    });
  }
  __syncwarp();
  constexpr int kAtOnce = 8;
  const int end = min(mine - quad() + 16, queries.count);
#pragma unroll 1
  for (int first = mine - quad(); first < end; first += kAtOnce) {
    const int own = min(first + lane_id(), end - 1);
    const int2 place{queries.row(own), queries.head(own)};
    const auto of = [](int value, int i) { return __shfl_sync(kAllLanes, value, i); };
    uint4 gates[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) gates[i] = a.gate_of(of(place.x, i), of(place.y, i));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= end) break;
      const int piece =
          panel_piece(lane_id() / 8 % kPanels * kPanelBytes, first + i, lane_id() % 8);
      a.write_head(of(place.x, i), of(place.y, i), *reinterpret_cast<const uint4*>(tile + piece),
                   gates[i]);
    }
  }
}

// The grid is (key heads x blocks of queries; splits).
template <int kPanels, Source kSource>
__global__ void __launch_bounds__(2 * kWarpgroup, 1)
    attend_kernel(const __grid_constant__ Arguments a) {
  constexpr int kTileBytes = kPanels * kPanelBytes;
  constexpr bool kSparse = kSource == Source::kBlocks;
  const Split split = a.of_block(blockIdx.y);
  const Unit unit = a.unit(split.unit);
  const int block_query = blockIdx.x / a.cache.heads * (blockDim.x / 2);
  const int end_query = min(block_query + static_cast<int>(blockDim.x) / 2, unit.rows * a.group);
  if (split.count == 0 || block_query >= end_query) return await_previous();
  // A sparse row's tokens are numbered as it reads them.
  const int end = unit.seen + (split.count > 1 ? unit.rows - 1 : (end_query - 1) / a.group);
  const int first_page = ceil_div(end, kPageTokens) * split.index / split.count;
  const int pages = ceil_div(end, kPageTokens) * (split.index + 1) / split.count - first_page;

  const int warp = warp_id();
  const int key_head = blockIdx.x % a.cache.heads;
  const Sequence& sequence = a.step.sequences[unit.sequence];
  const int32_t* page_table = a.step.pages + sequence.first_page;
  std::byte* q_tile = shared_memory() + warp / 4 * kTileBytes;
  std::byte* kv_tiles = shared_memory() + blockDim.x / kWarpgroup * kTileBytes;
  auto* places = reinterpret_cast<int32_t*>(kv_tiles + 2 * a.stages * kTileBytes);
  // The choice of blocks is two kernels old.
  if constexpr (kSparse)
    find_places(a, unit.first_row, unit.position, page_table, first_page, pages, places);
  auto* landed = reinterpret_cast<Barrier*>(places);  // no kernel has both
  if constexpr (kSource == Source::kEngine) {
    if (threadIdx.x < kMostStages) landed[threadIdx.x].open(1);
    publish();
  }

  // An item has one page's keys and the values of the page before, so that their products can run
  // while the softmax does.
  int page_ids[] = {0, 0, kSparse ? 0 : page_table[first_page]};
  Pipeline pipeline(pages + 1, a.stages, [&](int item, int stage) {
    page_ids[0] = page_ids[1];
    page_ids[1] = page_ids[2];
    if (!kSparse && item + 1 < pages) page_ids[2] = page_table[first_page + item + 1];
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      const int index = item - part;
      if (index < 0 || index >= pages) continue;
      const int head = part * a.cache.heads + key_head;
      const Shared tile = shared_address(kv_tiles) + (2 * stage + part) * kTileBytes;
      if constexpr (kSource == Source::kEngine) {
#ifdef STRAIT_HOPPER
        if (warp > 0 || !elect_lane()) continue;
        // An item's last tile brings its one arrival.
        part == 0 && item > 0 ? landed[stage].expect(kTileBytes)
                              : landed[stage].arrive_expecting(kTileBytes);
        copy_box(tile, a.cache_map, (2 * a.cache.heads * page_ids[1 - part] + head) * kPageTokens,
                 0, a.of_chunks ? kReadAgain : kReadOnce, landed[stage]);
#endif
      } else {
        fetch_tile<kPanels>(
            a.cache, tile, end - (first_page + index) * kPageTokens, [&](int token) {
              if constexpr (!kSparse)
                return a.cache.keys(page_ids[1 - part], head) + token * a.cache.token_bytes();
              const unsigned place = places[(index * kPageTokens + token) >> a.block_shift] +
                                     (token & ((1 << a.block_shift) - 1));
              return a.cache.keys(place / kPageTokens, head) +
                     place % kPageTokens * a.cache.token_bytes();
            });
      }
    }
  });
  const int past = unit.seen - (unit.position + 1 - sequence.position);
  const bool starts_in_the_past =
      (first_page + min(max(a.stages - 1, 1), pages)) * kPageTokens <= past;
  if (starts_in_the_past) pipeline.prime();
#ifdef STRAIT_HOPPER
  if (!kSparse && !starts_in_the_past && threadIdx.x < 2) {
    prefetch_bulk(a.cache.keys(page_ids[2], threadIdx.x * a.cache.heads + key_head),
                  kPageTokens * a.cache.token_bytes());
  }
#endif
  await_previous();
  const int first_query = block_query + warp / 4 * 64;
  const Queries queries{unit.first_row, key_head * a.group, a.group, first_query,
                        min(end_query - first_query, 64)};
  // The rows past the last query may hold anything: they reach only sums that nobody reads.
  for (int i = threadIdx.x % kWarpgroup / 8; i < queries.count; i += kWarpgroup / 8) {
    const Act* source = a.q[queries.row(i)] + queries.head(i) * a.cache.head_size;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int column = panel * kPanelWidth + threadIdx.x % 8 * kPiece;
      copy_async(panel_piece(shared_address(q_tile) + panel * kPanelBytes, i, threadIdx.x % 8),
                 source + column, column < a.cache.head_size);
    }
  }
  commit_copies();
  starts_in_the_past ? wait_for_copies<0>() : pipeline.prime();

  const int mine = warp % 4 * 16 + quad();
  const int ends[] = {unit.seen + queries.row_of_unit(mine),
                      unit.seen + queries.row_of_unit(mine + 8)};
  const int unmasked = unit.seen + block_query / a.group;
  Accumulator values[kPanels];
  Accumulator scores;
  Strip weights;
  Softmax softmax;
  Shared keys;
  int lap = 0;
  const auto acquire = [&](int item) {
    const int stage = pipeline.acquire([&](int arrived) {
      std::byte* tiles = kv_tiles + 2 * arrived * kTileBytes;
      if constexpr (kSource == Source::kEngine) {
        const int phase = lap;
        if (arrived + 1 == a.stages) ++lap;
        landed[arrived].await(phase);
        // Keys past the end are masked, but a NaN among the values would pass a weight of 0.
        if (item == pages)
          clear_past<kPanels>(tiles + kTileBytes, end - (first_page + pages - 1) * kPageTokens);
      } else if (a.cache.fp8) {
#pragma unroll 1
        for (int part = item < pages ? 0 : 1; part < (item > 0 ? 2 : 1); ++part)
          widen_in_place<kPanels>(tiles + part * kTileBytes);
      }
    });
    keys = shared_address(kv_tiles) + 2 * stage * kTileBytes;
  };
  const auto start_scores = [&] {
    scores = {};
    settle(scores);
    begin_products();
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      multiply_panels(scores, shared_address(q_tile) + i * kPanelBytes, keys + i * kPanelBytes);
    end_products();
  };
  const auto start_values = [&] {
    settle(values);
    begin_products();
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step)
      multiply_rows(values, weights.at[step], keys + kTileBytes, step);
    end_products();
  };
  const auto weigh = [&](int page) {
    settle(scores);
    if ((page + 1) * kPageTokens > unmasked) {
      scores.for_each([&](float& score, int half, int token) {
        if (page * kPageTokens + token >= ends[half]) score = -INFINITY;
      });
    }
    softmax.update(scores, a.scale);
  };

  acquire(0);
  start_scores();
  pipeline.refill();
  await_products();
  weigh(first_page);
  weights = Strip(scores);
  for (int item = 1; item < pages; ++item) {
    acquire(item);
    start_scores();
    pipeline.refill();
    start_values();
    await_products<1>();
    weigh(first_page + item);
    await_products();
    settle(values);
    softmax.rescale(values);
    weights = Strip(scores);
  }
  acquire(pages);
  start_values();
  await_products();
  settle(values);

  if (split.count > 1) {
    write_partials(a, queries, split.first_slot + split.index, mine, softmax, values);
  } else {
    write_results(a, queries, q_tile, mine, softmax, values);
  }
}

// Every block looks at all sequences to find its split, which costs too much with more.
constexpr int kMostSplitSequences = 1024;

constexpr int kMergeWarps = 16;

// What a lane has of one head, over some of its splits.
struct Merged {
  Piece values{};
  float top = -1e30F;
  float sum = 0;

  STRAIT_DEVICE static Merged at(const float* partial, int size) {
    const auto* mine =
        reinterpret_cast<const float4*>(partial + min(lane_id() * kPiece, size - kPiece));
    const float values[] = {mine[0].x, mine[0].y, mine[0].z, mine[0].w,
                            mine[1].x, mine[1].y, mine[1].z, mine[1].w};
    const float2 softmax = *reinterpret_cast<const float2*>(partial + size);
    return {Piece::of([&](int i) { return values[i]; }), softmax.x, softmax.y};
  }

  STRAIT_DEVICE void add(const Merged& other) {
    const float new_top = max(top, other.top);
    const float mine = fast_exp2(top - new_top);
    const float theirs = fast_exp2(other.top - new_top);
    *this = {Piece::of([&](int i) { return values[i] * mine + other.values[i] * theirs; }), new_top,
             sum * mine + other.sum * theirs};
  }

  // Those at(first), at(first + step), ... before `end`, with several loads in flight.
  template <class At>
  STRAIT_DEVICE void add_run(int first, int end, int step, At at) {
    constexpr int kAtOnce = 5;  // a warp's share of the 66 splits of one long context
#pragma unroll 1
    for (; first < end; first += kAtOnce * step) {
      Merged loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * step < end) loaded[i] = at(first + i * step);
      }
#pragma unroll
      for (const Merged& each : loaded) add(each);
    }
  }
};

// The grid is (shares of a unit's heads and rows, units). Where a block has few of those, several
// warps add up the splits of each. It has the registers for the loads of add_run().
__global__ void __maxnreg__(96) merge_kernel(const __grid_constant__ Arguments a) {
  if (a.early) let_next_start();
  auto* of_warps = reinterpret_cast<Merged(*)[kWarp]>(shared_memory());
  const Split split = a.of_unit(blockIdx.y);
  const Unit unit = a.unit(blockIdx.y);
  const int heads = a.group * a.cache.heads;
  const int count = split.count > 1 ? unit.rows * heads : 0;
  int parts = 1;
  while (parts < kMergeWarps && 2 * parts * ceil_div<int>(count, gridDim.x) <= kMergeWarps &&
         2 * parts < split.count) {
    parts *= 2;
  }
  const int warp = warp_id();
  const int part = warp % parts;
  const int step = kMergeWarps / parts * gridDim.x;
  int query = warp / parts * gridDim.x + blockIdx.x;
  const auto gate_of = [&] {
    return query < count ? a.gate_of(unit.first_row + query / heads, query % heads) : uint4{};
  };
  uint4 gates = gate_of();  // two kernels old
  await_previous();

  for (int first = blockIdx.x; first < count; first += step) {
    Merged total;
    total.add_run(part, query < count ? split.count : 0, parts, [&](int i) {
      return Merged::at(a.partial(split.first_slot + i, query / heads, query % heads),
                        a.cache.head_size);
    });
    if (parts > 1) {
      of_warps[warp][lane_id()] = total;
      __syncthreads();
      if (part == 0)
        total.add_run(1, parts, 1, [&](int i) { return of_warps[warp + i][lane_id()]; });
    }
    if (part == 0 && query < count) {
      const float factor = a.cache.scales.value / total.sum;
      a.write_head(unit.first_row + query / heads, query % heads,
                   Piece::of([&](int i) { return total.values[i] * factor; }).bits(), gates);
    }
    query += step;
    gates = gate_of();
  }
}

Arguments arguments_of(const Call& call) {
  const auto& attend = call.op<op::Attend>();
  const auto* gate = call.launch.find<op::SigmoidGate>();
  const Rows<int32_t> blocks = call.value<int32_t>(attend.blocks);
  const bool is_long = call.launch.rows == RowSet::kLong;
  const int rows = is_long ? call.shape.long_rows : call.shape.short_rows;
  const KvPages cache =
      KvPages::of(call, attend.cache, attend.kv_heads, attend.head_size, attend.scales);
  return {{.step = call.step,
           .of_chunks = is_long,
           .units = blocks    ? rows
                    : is_long ? call.chunks
                              : call.shape.short_sequences,
           // Many queries' sums are as large as several pages.
           .least_pages = is_long && !blocks ? 4 : 1,
           .blocks = blocks,
           .block_shift = std::countr_zero(static_cast<unsigned>(attend.block)),
           .first_row = is_long ? call.shape.short_rows : 0},
          call.value(attend.q),
          cache,
          attend.heads / attend.kv_heads,
          cache.scales.key * std::numbers::log2e_v<float> /
              std::sqrt(static_cast<float>(attend.head_size)),
          call.value(gate != nullptr ? gate->gate : kNoValue),
          Result::of(call, gate != nullptr ? gate->out : attend.out),
          call.value<float>(call.launch.scratch.front()),
          blocks ? 1 : std::min(rows, is_long ? kChunkRows : kMaxShortRows)};
}

template <Source kSource>
auto kernel_for(int panels) {
  return panels == 1   ? attend_kernel<1, kSource>
         : panels == 2 ? attend_kernel<2, kSource>
                       : attend_kernel<4, kSource>;
}

}  // namespace

void attend(const Call& call) {
  Arguments a = arguments_of(call);
  const auto panels =
      static_cast<int>(std::bit_ceil<unsigned>(ceil_div(a.cache.head_size, kPanelWidth)));
  // After the tiles come the places of the chosen blocks, or the copy engine's barriers.
  const int end_bytes = static_cast<int>(a.blocks ? (a.blocks.width + 1) * sizeof(int32_t)
                                                  : kMostStages * sizeof(Barrier));
  const int room = (call.gpu.shared_bytes - 1024 - end_bytes) / (panels * kPanelBytes);
  const int warpgroups = a.of_chunks && !a.blocks && room >= 6 ? 2 : 1;
  const int blocks_a_unit = a.cache.heads * ceil_div(a.most_rows * a.group, 64 * warpgroups);
  // Most short sequences have few rows, and so only a block for each key head.
  const int wave = call.gpu.multiprocessors / (a.of_chunks ? blocks_a_unit : a.cache.heads);
  // With more of them than that, two blocks share a multiprocessor and hide each other's start.
  const int sharing = !a.of_chunks && !a.blocks && a.units > wave ? 2 : 1;
  a.places = std::min(sharing * wave, kSplitRowsOfAStep / a.most_rows);
  const bool fills_the_card = a.units >= (a.of_chunks || a.blocks ? a.places : kMostSplitSequences);
  if (fills_the_card || a.places < 1) a.places = 1;
  // With many sparse rows two blocks share a multiprocessor, and one multiplies while the other
  // gathers.
  a.stages = a.blocks && fills_the_card
                 ? 1
                 : std::clamp((room / sharing - warpgroups) / 2, 1, kMostStages);
  auto kernel = a.blocks ? kernel_for<Source::kBlocks>(panels) : kernel_for<Source::kPages>(panels);
  // With one stage the copy engine gains nothing, and it reads more of a last page.
  if (call.schedule.options.hopper && !a.blocks && !a.cache.fp8 &&
      a.cache.head_size == panels * kPanelWidth && a.stages > 1) {
    kernel = kernel_for<Source::kEngine>(panels);
    a.cache_map = map_matrix(call, a.cache.as_matrix(call.schedule.options.limits.pages),
                             kPageTokens, panels);
  }
  call.start(kernel, dim3(blocks_a_unit, a.units + a.places - 1), warpgroups * kWarpgroup,
             (warpgroups + 2 * a.stages) * panels * kPanelBytes + end_bytes, a);
  if (a.places == 1) return;
  a.early = call.may_let_next_start_early();
  const int shares =
      std::clamp(call.gpu.multiprocessors / a.units, 1, a.most_rows * a.group * a.cache.heads);
  call.start(merge_kernel, dim3(shares, a.units), kMergeWarps * kWarp,
             kMergeWarps * kWarp * sizeof(Merged), a);
}

}  // namespace strait::cuda
