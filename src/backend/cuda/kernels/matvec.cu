// Projections of up to eight rows. A block takes tiles of 16 weight rows in turn, and each of its
// teams of warps shares a tile's columns. The activations lie on the narrow axis of the MMA.
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/device/short_product.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

using namespace short_product;  // NOLINT(google-build-using-namespace)

struct Segment {
  WeightView matrix;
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
  Rows<Act> hidden;    // of a SwiGlu on the first rows
  Rows<Act> residual;  // of an Add, whose result is then `out`
  Rows<Act> out;
  Rows<float> logits;  // in place of `out`
};

template <class Layout>
STRAIT_DEVICE void project(const ProjectArguments& a, const Segment& segment) {
  const Tiling tiling{segment.matrix.rows, segment.first_block == 0 ? a.hidden.width : 0};
  Team<Layout> team(segment.team_shift);
  WeightStream stream(Layout{}, segment.matrix,
                      team.tiles(static_cast<int>(blockIdx.x) - segment.first_block, segment.blocks,
                                 tiling.tiles()),
                      team.chunks(segment.matrix), a.input.rings,
                      [=](int tile) { return tiling.rows_of(tile); });
  stage_input<Layout>(a.input, [] { await_previous(); });

  // Of the four lanes that get a pair of sums, the first writes one and the second the other.
  const int row = team.member();
  const int half = quad_lane();
  const bool writes = row < a.input.rows && half < 2;
  const auto feature_of = [&](int tile) { return 16 * tile + 8 * half + quad(); };
  Act residual{};
  stream.run(
      a.input.staging(), a.input.x.width, a.input.rows,
      [&](int tile) {
        if (a.residual && writes && feature_of(tile) < tiling.rows) {
          residual = a.residual[row][feature_of(tile)];
        }
      },
      [&](int tile, float4 warp_sums) {
        float2 sums = team.add_up(a.input, warp_sums);
        if (!writes) return;
        if (segment.bias.data != nullptr) {
          const TileRows rows = tiling.rows_of(tile);
          sums.x += element(segment.bias, min(rows.upper + quad(), tiling.rows - 1));
          sums.y += element(segment.bias, min(rows.lower + quad(), tiling.rows - 1));
        }
        if (tiling.is_gated(tile)) {
          if (half == 0) a.hidden[row][8 * tile + quad()] = silu(rounded(sums.x)) * rounded(sums.y);
        } else if (feature_of(tile) < tiling.rows) {
          const float sum = half == 0 ? sums.x : sums.y;
          const int column = segment.column + feature_of(tile);
          if (a.logits) {
            a.logits[row][column] = sum;
          } else {
            a.out[row][column] = a.residual ? rounded(sum) + static_cast<float>(residual) : sum;
          }
        }
      });
}

// One launch serves segments of any formats. Each layout has its own copy of the whole kernel, so
// that what a block runs lies together in the instruction cache.
__global__ void __launch_bounds__(kThreads, 2)
    project_kernel(const __grid_constant__ ProjectArguments a) {
  int index = 0;
  while (index + 1 < a.segment_count && blockIdx.x >= a.segments[index + 1].first_block) ++index;
  const Segment& segment = a.segments[index];
  with_streamed_layout(segment.matrix, [&]<class Layout>(Layout) { project<Layout>(a, segment); });
}

struct ExpertsUpArguments {
  Input input;
  Router router;
  WeightView matrix;
  Rows<Act> hidden;
  int team_shift;
};

// Every block routes for itself, which is quicker than a kernel in between.
template <class Layout>
__global__ void __launch_bounds__(kThreads, 2)
    experts_up_kernel(const __grid_constant__ ExpertsUpArguments a) {
  __shared__ int experts[kCudaFewRows * kCudaMaxChosen];
  const int chosen = a.router.experts.width;
  stage_input<Layout>(a.input, [&] {
    wait_for_previous();
    // The last warps have the least to stage.
    const int row = kWarps - 1 - warp_id();
    if (row >= a.input.rows) return;
    const bool stores = blockIdx.x == gridDim.x - 1;
    const int expert = a.router.route(row, stores);
    if (lane_id() < chosen) experts[row * chosen + lane_id()] = expert;
    // The next kernel reads the routes before it waits, to start on its own weights.
    if (stores) __threadfence();
  });
  let_next_start();

  const Tiling tiling{a.matrix.rows, a.matrix.rows / 2};
  const int tiles = tiling.tiles();
  Team<Layout> team(a.team_shift);
  WeightStream stream(
      Layout{}, a.matrix, team.tiles(blockIdx.x, gridDim.x, a.input.rows * chosen * tiles),
      team.chunks(a.matrix), a.input.rings,
      [&](int tile) { return tiling.rows_of(tile % tiles, experts[tile / tiles]); });

  const int row = team.member();
  stream.run(
      a.input.staging(), a.input.x.width, a.input.rows, [](int) {},
      [&](int tile, float4 warp_sums) {
        const float2 sums = team.add_up(a.input, warp_sums);
        const int within_row = tile - row * chosen * tiles;
        if (within_row >= 0 && within_row < chosen * tiles && quad_lane() == 0) {
          a.hidden[row][8 * within_row + quad()] = silu(sums.x) * sums.y;
        }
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
int places_for(const Gpu& gpu, int64_t weights) {
  constexpr int64_t kLongWeights = 12 << 20;
  return (weights >= kLongWeights ? 2 : 1) * gpu.multiprocessors;
}

// Small teams finish fewer tiles for the same weights, and large ones leave fewer warps idle in a
// block's last round. A team has a warp for each row.
int team_shift_for(const WeightView& matrix, int tiles_of_a_block, int rows) {
  int chunks = 0;
  with_streamed_layout(matrix,
                       [&](auto layout) { chunks = ceil_div(matrix.columns, layout.kColumns); });
  const auto cost = [&](int shift) {
    constexpr int kChunksOfAFinish = 1;
    return ceil_div(tiles_of_a_block, kWarps >> shift) *
           (ceil_div(chunks, 1 << shift) + kChunksOfAFinish);
  };
  int best = kWarpsShift;
  for (int shift = best - 1; shift >= 0 && 1 << shift >= rows; --shift) {
    if (cost(shift) < cost(best)) best = shift;
  }
  return best;
}

}  // namespace

void matvec(const Call& call) {
  const auto& project = call.op<op::Project>();
  ProjectArguments a{.input = input_of(call, project.x)};
  int stage = 0;
  int64_t features = 0;
  for (const op::Segment& segment : project.segments) {
    stage = std::max(stage, stage_bytes(call.weight(segment.matrix)));
    features += call.weight(segment.matrix).rows;
  }
  const int places = places_for(call.gpu, features * a.input.x.width);
  int blocks = 0;
  for (const op::Segment& segment : project.segments) {
    const WeightView matrix = call.weight(segment.matrix);
    const int tiles = Tiling{matrix.rows, 0}.tiles();
    const int count = blocks_for(tiles, int64_t{places} * matrix.rows / features);
    a.segments[a.segment_count++] = {
        matrix,         call.weight(segment.bias),
        segment.column, blocks,
        count,          team_shift_for(matrix, ceil_div(tiles, count), a.input.rows)};
    blocks += count;
  }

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

  // Rows too wide to share the memory with two stages go in several passes. Those are down
  // projections, with no norm before them and no SwiGlu after.
  const int rows = a.input.rows;
  const int room = (call.gpu.shared_bytes - 2048 - 2 * kWarps * stage) / a.input.bytes_a_row();
  const int at_once = a.residual ? std::max(room, 1) : rows;
  for (int first = 0; first < rows; first += at_once) {
    ProjectArguments pass = a;
    pass.input.rows = std::min(at_once, rows - first);
    pass.input.rings = size_rings(call.gpu, kWarps, pass.input.rows * a.input.bytes_a_row(), stage);
    pass.input.x.data = a.input.x[first];
    pass.residual.data = a.residual[first];
    pass.out.data = a.out[first];
    call.start(project_kernel, blocks, kThreads, pass.input.shared_bytes(), pass);
  }
}

void experts_up_matvec(const Call& call) {
  const auto& up = call.op<op::ExpertsUp>();
  ExpertsUpArguments a{input_of(call, up.x), Router::of(call), call.weight(up.matrix),
                       call.value(up.out)};
  a.input.rings =
      size_rings(call.gpu, kWarps, a.input.rows * a.input.bytes_a_row(), stage_bytes(a.matrix));
  const int tiles = a.input.rows * a.hidden.width / 8;

  const int blocks =
      blocks_for(tiles, places_for(call.gpu, int64_t{16} * tiles * a.matrix.columns));
  a.team_shift = team_shift_for(a.matrix, ceil_div(tiles, blocks), a.input.rows);
  with_streamed_layout(a.matrix, [&]<class Layout>(Layout) {
    call.start(experts_up_kernel<Layout>, blocks, kThreads, a.input.shared_bytes(), a);
  });
}

}  // namespace strait::cuda
