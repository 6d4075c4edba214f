// Projections of up to eight rows. A block takes tiles of 16 weight rows in turn, and each of its
// teams of warps shares a tile's columns. The activations lie on the narrow axis of the MMA.
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/device/short_product.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

using namespace short_product;  // NOLINT(google-build-using-namespace)

struct Segment {
  MappedMatrix matrix;
  WeightView bias;
  int column;
  int first_block;
  int blocks;
  int team_shift;
};

struct ProjectArguments {
  Input input;
  Segment segments[kCudaMaxSegments];
  int segment_count;
  int blocks;
  Rows<Act> hidden;    // of a SwiGlu on the first rows
  Rows<Act> residual;  // of an Add, whose result is then `out`
  Rows<Act> out;
  Rows<float> logits;  // in place of `out`
  int fold_shift;      // see fold_shift_for()
};

template <class Layout>
STRAIT_DEVICE void project(const ProjectArguments& a, const Segment& segment) {
  const Tiling tiling{segment.matrix.rows, segment.first_block == 0 ? a.hidden.width : 0};
  prepare_stream<Layout>(segment.matrix);
  const Stager stager(a.input);
  const int fold_shift = std::is_same_v<Layout, FloatLayout<Act, 1>> ? a.fold_shift : 0;
  const int folds = (1 << fold_shift) - 1;
  Team<Layout> team(a.input, segment.team_shift, a.input.rows >> fold_shift,
                    blockIdx.x - segment.first_block, segment.blocks, tiling.tiles());
  auto stream = stream_for_block(Layout{}, segment.matrix, team.tiles(),
                                 team.chunks(0, ceil_div(segment.matrix.columns, Layout::kColumns)),
                                 a.input.rings, [=](int tile) { return tiling.rows_of(tile); });

  // Where the thread's next result goes, and what is added to it.
  void* target;
  float bias;
  Act residual;
  const auto look_ahead = [&] {
    target = nullptr;
    bias = 0;
    if (!team.has_result()) return;
    const TileRows rows = tiling.rows_of(team.tile());
    const int lane = team.row_of_tile();
    if (segment.bias.data != nullptr)
      bias = element(segment.bias,
                     min((lane < 8 ? rows.upper : rows.lower) + lane % 8, tiling.rows - 1));
    const int feature = 16 * team.tile() + lane;
    if (tiling.is_gated(team.tile())) {
      if (lane < 8) target = &a.hidden[team.row()][8 * team.tile() + lane];
    } else if (feature < tiling.rows && (feature & folds) == 0) {
      const int column = segment.column + (feature >> fold_shift);
      target =
          a.logits ? static_cast<void*>(&a.logits[team.row()][column]) : &a.out[team.row()][column];
    }
  };
  const auto load_residual = [&] {
    if (a.residual && target != nullptr)
      residual = a.residual[team.row()][(16 * team.tile() + team.row_of_tile()) >> fold_shift];
  };
  look_ahead();
  stager.run<Layout>([&] {
    await_previous();
    load_residual();
  });

  const auto finish = [&](float sum) {
    if constexpr (Layout::kHasLoneRow) look_ahead();  // unpacking has no registers to keep it in
    for (int distance = 1; distance <= folds; distance *= 2)
      sum += __shfl_xor_sync(0xFFFF << (lane_id() & 16), sum, distance);
    sum += bias;
    if (tiling.is_gated(team.tile())) {
      sum = silu(rounded(sum)) * rounded(of_lower_row(sum));
    } else if (a.residual) {
      sum = rounded(sum) + static_cast<float>(residual);
    }
    if (target == nullptr) return;
    if (a.logits) {
      *static_cast<float*>(target) = sum;
    } else {
      *static_cast<Act*>(target) = sum;
    }
  };
  stream.run(a.input.staging(), 0, [&](int tile, float4 sums) {
    team.add(tile, sums, quad() & folds, finish, [&] {
      look_ahead();
      load_residual();
    });
  });
}

// One launch serves segments of any formats. Each layout has its own copy of the whole kernel, so
// that what a block runs lies together in the instruction cache.
__global__ void __launch_bounds__(kThreads, 2)
    project_kernel(const __grid_constant__ ProjectArguments a) {
  if (blockIdx.x >= a.blocks) return hold_place();
  int index = 0;
  while (index + 1 < a.segment_count && blockIdx.x >= a.segments[index + 1].first_block) ++index;
  const Segment& segment = a.segments[index];
  with_streamed_layout(segment.matrix, [&]<class Layout>(Layout) { project<Layout>(a, segment); });
}

struct ExpertsUpArguments {
  MappedMatrix matrix;
  Input input;
  Router router;
  Rows<Act> hidden;
  int team_shift;
  int blocks;
};

// Every block routes for itself, which is quicker than a kernel in between. One more only writes
// the routes out, for the next kernel to read before it waits.
template <class Layout>
__global__ void __launch_bounds__(kThreads, 2)
    experts_up_kernel(const __grid_constant__ ExpertsUpArguments a) {
  __shared__ int16_t experts[kCudaFewRows * kCudaMaxChosen];
  const int chosen = a.router.experts.width;
  // The last warps have the least to stage.
  const int routed_row = kWarps - 1 - warp_id();
  if (blockIdx.x >= a.blocks) {
    wait_for_previous();
    if (blockIdx.x == a.blocks && routed_row < a.input.rows) a.router.route(routed_row, true);
    __threadfence();
    __syncthreads();
    return hold_place(3400);
  }
  prepare_stream<Layout>(a.matrix);
  const Tiling tiling{a.matrix.rows, a.matrix.rows / 2};
  const int tiles = tiling.tiles();
  Team<Layout> team(a.input, a.team_shift, 1, blockIdx.x, a.blocks, a.input.rows * chosen * tiles);
  // Tiles are numbered through the routes.
  const auto rows_of = [&](int tile) {
    const int route = quotient(tile, tiles);
    return tiling.rows_of(tile - route * tiles, experts[route]);
  };
  Stager(a.input).run<Layout, /*kMayNorm=*/false>([&] {
    wait_for_previous();
    if (routed_row >= a.input.rows) return;
    const int expert = a.router.route(routed_row, false);
    if (lane_id() < chosen) experts[routed_row * chosen + lane_id()] = expert;
  });

  auto stream = stream_for_block(Layout{}, a.matrix, team.tiles(),
                                 team.chunks(0, ceil_div(a.matrix.columns, Layout::kColumns)),
                                 a.input.rings, rows_of);
  let_next_start();
  stream.run(a.input.staging(), 0, [&](int tile, float4 sums) {
    team.add(tile, sums, quotient(tile, chosen * tiles), [&](float sum) {
      const float up = of_lower_row(sum);
      // The rows of `hidden` follow one another without a gap.
      if (team.row_of_tile() < 8)
        a.hidden.data[8 * team.tile() + team.row_of_tile()] = silu(sum) * up;
    });
  });
}

Input input_of(const Call& call, ValueId x) {
  Input input{.x = call.value(x), .rows = call.rows(x)};
  if (const auto* norm = call.launch.find<op::Norm>()) {
    const auto* select = call.launch.find<op::SelectOutputs>();
    input.normed = input.x;
    input.x = call.value(select != nullptr ? select->x : norm->x);
    input.selection = select != nullptr ? call.step.outputs : nullptr;
    input.norm = call.norm(norm->norm);
  }
  return input;
}

// A long product fills the card. A short one leaves half for the next kernel to start in.
int places_for(const Gpu& gpu, const WeightView& matrix, int64_t tiles) {
  constexpr int64_t kLongBytes = 28 << 20;
  return (tiles * streamed_chunks_of(matrix).tile_bytes() >= kLongBytes ? 2 : 1) *
         gpu.multiprocessors;
}

// Gives the segments blocks, so that the most bytes that one block reads are few.
void share_blocks(const Gpu& gpu, std::span<Segment> segments) {
  const auto tiles_of = [](const Segment& s) { return Tiling{s.matrix.rows, 0}.tiles(); };
  const auto bytes_of = [&](const Segment& s) {
    return int64_t{tiles_of(s)} * streamed_chunks_of(s.matrix).tile_bytes();
  };
  Segment& largest = *std::ranges::max_element(segments, {}, bytes_of);
  int places = places_for(gpu, largest.matrix, tiles_of(largest));
  int64_t bytes = 0;
  for (const Segment& segment : segments) bytes += bytes_of(segment);
  const int64_t each = bytes / places;
  for (Segment& segment : segments) {
    if (&segment == &largest) continue;
    segment.blocks =
        blocks_for(tiles_of(segment), ceil_div(bytes_of(segment), std::max<int64_t>(each, 1)));
    places -= segment.blocks;
  }
  largest.blocks = blocks_for(tiles_of(largest), places);
}

// A matrix with few tiles loads the multiprocessors unevenly. But row-major floats can be read as a
// matrix of several times as many, shorter rows, and a lone input row likewise. Each part of a
// weight row then counts with its own part of the input. Returns the binary logarithm of the best
// factor.
int fold_shift_for(const Gpu& gpu, const WeightView& matrix) {
  // Most of a smaller matrix arrives before the input does.
  constexpr int64_t kLeastBytes = 16 << 20;
  if (matrix.format != Format::kFloat || matrix.dtype != DType::kBF16 || matrix.rows % 16 != 0 ||
      int64_t{matrix.rows} * matrix.row_bytes < kLeastBytes)
    return 0;
  // The most rows that a multiprocessor has.
  const auto load = [&](int shift) {
    return ceil_div(matrix.rows / 16 << shift, gpu.multiprocessors) * (16 >> shift);
  };
  // A stage takes as long however few warps have a chunk in it.
  const auto fills_stages = [&](int shift) {
    return matrix.columns % (kCudaFloatColumns << shift) == 0 &&
           matrix.columns >> shift >= 16 * kCudaFloatColumns;
  };
  int best = 0;
  for (int shift = 1; shift <= 3 && fills_stages(shift); ++shift) {
    if (8 * load(shift) <= 7 * load(best)) best = shift;
  }
  return best;
}

void fold(int shift, WeightView& matrix, Input& input) {
  matrix.rows <<= shift;
  matrix.padded_rows <<= shift;
  matrix.columns >>= shift;
  matrix.row_bytes >>= shift;
  input.x.stride = input.x.width = matrix.columns;
  input.rows <<= shift;
}

// Small teams meet less often, and large ones leave fewer warps idle in a block's last round. A
// team has half a warp for each row.
int team_shift_for(const WeightView& matrix, int tiles_of_a_block, int rows) {
  const int chunks = streamed_chunks_of(matrix).count;
  const auto cost = [&](int shift) {
    constexpr int kFinishesAChunk = 2;
    constexpr int kSchedulers = 4;
    // The turns of the busiest warp count as much as those of the busiest scheduler.
    const int turns = ceil_div(tiles_of_a_block, kWarps >> shift) * (kWarps / kSchedulers) +
                      ceil_div(tiles_of_a_block << shift, kSchedulers);
    return turns * (kFinishesAChunk * ceil_div(chunks, 1 << shift) + 1);
  };
  int best = kWarpsShift;
  for (int shift = best - 1; shift >= 0 && 2 << shift >= rows; --shift) {
    if (cost(shift) < cost(best)) best = shift;
  }
  return best;
}

}  // namespace

void matvec(const Call& call) {
  const auto& project = call.op<op::Project>();
  ProjectArguments a{.input = input_of(call, project.x)};
  const bool may_fold = a.input.rows == 1 && project.segments.size() == 1 &&
                        std::holds_alternative<op::Project>(call.launch.ops.front()) &&
                        call.launch.find<op::SwiGlu>() == nullptr;
  for (const op::Segment& segment : project.segments) {
    WeightView matrix = call.weight(segment.matrix);
    if (may_fold && segment.bias == kNoWeight) a.fold_shift = fold_shift_for(call.gpu, matrix);
    if (a.fold_shift > 0) fold(a.fold_shift, matrix, a.input);
    a.segments[a.segment_count++] = {map_for_block(call, matrix, a.input.x.width),
                                     call.weight(segment.bias), segment.column};
  }
  const std::span segments(a.segments, a.segment_count);
  share_blocks(call.gpu, segments);
  int blocks = 0;
  int stage = 0;
  int least = 0;
  for (Segment& segment : segments) {
    const int tiles = ceil_div(Tiling{segment.matrix.rows, 0}.tiles(), segment.blocks);
    segment.team_shift = team_shift_for(segment.matrix, tiles, a.input.rows);
    segment.first_block = std::exchange(blocks, blocks + segment.blocks);
    const int own = streamed_chunks_of(segment.matrix).bytes;
    stage = std::max(stage, own);
    least = std::max(least, two_stages(segment.matrix, own));
  }
  a.blocks = blocks;

  const Value& last = call.schedule.plan.values[project.outs.back()];
  if (const auto* add = call.launch.find<op::Add>()) {
    a.residual = call.value(add->residual);
    a.out = call.value(add->out);
  } else if (last.dtype == DType::kF32) {
    a.logits = call.value<float>(project.outs.back());
  } else if (a.out = call.value(project.outs.back()); a.out) {
    a.out.data -= last.column;  // the first results may have no address of their own
  }
  if (const auto* gate = call.launch.find<op::SwiGlu>()) a.hidden = call.value(gate->out);

  // Rows that leave the weights too little of the shared memory go in several passes.
  const auto room_beside = [&](int stages) {
    const int fixed =
        kStaticBytes + stages * kWarps * round_up(stage, 128) + a.input.other_bytes(0);
    return (call.gpu.shared_bytes - fixed) / (a.input.other_bytes(1) - a.input.other_bytes(0));
  };
  const int rows = a.input.rows;
  const int at_once = a.fold_shift > 0                      ? rows
                      : room_beside(2) >= std::min(rows, 4) ? room_beside(2)
                                                            : std::max(room_beside(1), 1);
  for (int first = 0; first < rows; first += at_once) {
    ProjectArguments pass = a;
    pass.input.rows = std::min(at_once, rows - first);
    pass.input.rings =
        size_rings(call.gpu, kWarps, a.input.other_bytes(pass.input.rows), stage, least);
    const auto skip_rows = [first](auto&... values) {
      ((values.data = values ? values[first] : nullptr), ...);
    };
    skip_rows(pass.input.normed, pass.hidden, pass.residual, pass.out, pass.logits);
    if (pass.input.selection != nullptr) {
      pass.input.selection += first;
    } else {
      skip_rows(pass.input.x);
    }
    call.start_on_half(project_kernel, blocks, kThreads, pass.input.shared_bytes(), pass);
  }
}

void experts_up_matvec(const Call& call) {
  const auto& up = call.op<op::ExpertsUp>();
  const WeightView matrix = call.weight(up.matrix);
  ExpertsUpArguments a{map_for_block(call, matrix, matrix.columns), input_of(call, up.x),
                       Router::of(call), call.value(up.out)};
  const int stage = streamed_chunks_of(matrix).bytes;
  a.input.rings = size_rings(call.gpu, kWarps, a.input.other_bytes(a.input.rows), stage,
                             two_stages(a.matrix, stage));
  a.input.rings.paced = false;  // it starts after the wait
  const int tiles = a.input.rows * a.hidden.width / 8;
  a.blocks = blocks_for(tiles, places_for(call.gpu, a.matrix, tiles) - 1);
  a.team_shift = team_shift_for(matrix, ceil_div(tiles, a.blocks), 1);
  with_streamed_layout(matrix, [&]<class Layout>(Layout) {
    call.start_on_half(experts_up_kernel<Layout>, a.blocks + 1, kThreads, a.input.shared_bytes(),
                       a);
  });
}

}  // namespace strait::cuda
