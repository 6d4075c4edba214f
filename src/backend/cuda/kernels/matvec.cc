// Products of up to eight rows: shares each launch's tiles out among blocks and warps.
#include <algorithm>
#include <bit>
#include <span>

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/kernels/products.h"
#include "backend/cuda/kernels/short_product.h"
#include "plan/cuda_packing.h"

namespace strait::cuda {
namespace {

using namespace short_product;  // NOLINT(google-build-using-namespace)

Part part_of(const WeightView& matrix, Rows<Act> x, int gated = 0) {
  Part part{.matrix = matrix, .x = x, .tiling = {matrix.rows, gated}};
  const bool is_float = matrix.format == Format::kFloat;
  part.span_columns = is_float ? kSpanBytes / size_of(matrix.dtype) : kMostSpanColumns;
  part.spans = part.row_spans = ceil_div(matrix.columns, part.span_columns);
  part.half_bytes =
      matrix.is_bricks() ? 2 * Bricks(layout_of(matrix.format)).bytes() : 8 * kSpanBytes;
  part.stage_bytes = kWarps * (2 * part.half_bytes + (is_fp8(matrix.format) ? kSpanScaleBytes : 0));
  return part;
}

int64_t bytes_of(const Part& part) {
  return int64_t{part.tiling.tiles()} * part.spans * 2 * part.half_bytes;
}

// A short product takes half of each multiprocessor, and leaves the other half for the next kernel
// to start in. A long one takes both, so that one block streams while the other is between groups.
int places_for(const Gpu& gpu, const Part& part, int jobs = 1) {
  constexpr int64_t kLongBytes = 28 << 20;
  return (jobs * bytes_of(part) >= kLongBytes ? 2 : 1) * gpu.multiprocessors;
}

// Where blocks have few tiles, as few blocks as give none more than it would have in any case.
int blocks_for(const Part& part, int places) {
  const int tiles = part.tiling.tiles();
  places = std::max(places, 1);
  return tiles >= 4 * places ? places : ceil_div(tiles, ceil_div(tiles, places));
}

// Gives the parts blocks, so that the most bytes that one block reads are few.
void share_blocks(const Gpu& gpu, std::span<Part> parts, bool leaves_half) {
  Part& largest = *std::ranges::max_element(parts, {}, bytes_of);
  int places = leaves_half ? gpu.multiprocessors : places_for(gpu, largest);
  int64_t bytes = 0;
  for (const Part& part : parts) bytes += bytes_of(part);
  const int64_t each = std::max<int64_t>(bytes / places, 1);
  for (Part& part : parts) {
    if (&part == &largest) continue;
    part.blocks = blocks_for(part, static_cast<int>(ceil_div(bytes_of(part), each)));
    places -= part.blocks;
  }
  largest.blocks = blocks_for(largest, places);
}

int items_of(const Part& part) {
  return ceil_div(ceil_div(part.tiling.tiles(), part.blocks), kWarps >> part.team_shift);
}

int most_group_items(const Arguments& a, const Part& part) {
  if (a.rows == 1) return (kMostResults / 2) >> (kWarpsShift - part.team_shift);  // one a thread
  return kMostResults >> (a.rows_shift + kWarpsShift - part.team_shift);
}

// Takes the teams that leave the fewest warps idle. Staging three rows costs as much as an item.
void form_teams(const Arguments& a, Part& part) {
  part.team_shift = part.copy_shift = kWarpsShift;
  if (a.routes == Routes::kOld) {
    // A box of the copy engine must not pass from one expert's row to the next.
    if (!part.matrix.is_bricks())
      part.copy_shift = std::min(std::countr_zero<unsigned>(part.row_spans), kWarpsShift);
    // A narrow shared expert of floats then leaves room for more items of the others.
    if (part.matrix.format == Format::kFloat)
      part.stage_bytes = std::min(part.spans, kWarps) * 2 * part.half_bytes;
    return;
  }
  const auto cost = [&](const Part& p) {
    return p.steps() * (3 * items_of(p) + a.rows * ceil_div(items_of(p), most_group_items(a, p)));
  };
  for (Part tried = part; tried.team_shift-- > 0 && most_group_items(a, tried) > 0;) {
    if (cost(tried) < cost(part)) part = tried;
  }
  part.copy_shift = part.team_shift;
}

// Divides the shared memory: half of a multiprocessor's where that has room for two items, with
// the rest for the sums of a group. Returns its size.
int size_rings(const Gpu& gpu, Arguments& a, std::span<Part> parts) {
  constexpr int kLeastGroupItems = 4;
  int stage = 0;
  int group_items = 0;
  int steps = 0;
  for (Part& part : parts) {
    part.stage_bytes = round_up(part.stage_bytes, 1024);
    part.group_items = std::min(items_of(part), most_group_items(a, part));
    stage = std::max(stage, part.stage_bytes);
    steps = a.added_parts > 1 ? steps + part.steps() : std::max(steps, part.steps());
    group_items = std::max<int>(group_items, part.group_items);
  }
  const int steps_bytes = steps * kWarps * static_cast<int>(sizeof(short_product::Step));
  const int beside =
      a.staging_bytes() + steps_bytes + std::min(group_items, kLeastGroupItems) * a.partial_bytes();
  int room = gpu.smaller_half() - Ring::kStaticBytes;
  if (room - beside < 2 * stage) room = gpu.ring_room();
  for (Part& part : parts) {
    if (a.added_parts > 1) part.stage_bytes = stage;
    part.stages = std::clamp((room - beside) / part.stage_bytes, 1, Ring::kMostStages);
    // About 40 KB on their way to each multiprocessor leave other loads quick; see copy_weights().
    const Part& usual = a.added_parts > 1 ? parts.back() : part;
    const int quiet_bytes =
        (40 << 10) * gpu.multiprocessors / std::min(a.blocks, gpu.multiprocessors);
    const int item_bytes = kWarps * 2 * usual.half_bytes;
    part.lead = std::clamp<int>(2 * quiet_bytes / item_bytes, 1, part.stages);
    part.early_lead = std::clamp<int>(quiet_bytes / item_bytes, 1, part.lead);
    // Experts that are only just chosen have no early copies, and their first item is awaited.
    if (a.routes == Routes::kNew) part.early_lead = part.lead = std::min<int>(2, part.stages);
    a.staging_at = std::max(a.staging_at, part.stages * part.stage_bytes);
  }
  a.steps_at = a.staging_at + a.staging_bytes();
  a.partials_at = a.steps_at + steps_bytes;
  group_items = std::clamp((room - a.partials_at) / a.partial_bytes(), 1, group_items);
  for (Part& part : parts) {
    // A short last group would wait for memory at each step.
    const int groups = ceil_div(items_of(part), std::min<int>(part.group_items, group_items));
    part.group_items = ceil_div(items_of(part), groups);
  }
  return a.partials_at + group_items * a.partial_bytes();
}

// The parts have their blocks.
void start_parts(const Call& call, Arguments& a, int count, int jobs) {
  a.rows_shift = std::bit_width<unsigned>(a.rows - 1);
  std::ranges::fill(a.first_blocks, INT_MAX);
  for (int i = 0; i < count; ++i) {
    Part& part = a.parts[i];
    form_teams(a, part);
    a.maps[i] = map_matrix(call, part.matrix, 8, 2 << part.copy_shift);
    if (i % a.added_parts > 0) continue;
    a.first_blocks[i] = a.blocks;
    a.blocks += jobs * part.blocks;
  }
  const int shared_bytes = size_rings(call.gpu, a, std::span(a.parts, count));
  start(call, a, shared_bytes);
}

// Each route has its own blocks.
void start_routes(const Call& call, Arguments& a, int routes, int least_blocks = 1) {
  Part& part = a.parts[0];
  part.routed = true;
  part.blocks =
      blocks_for(part, std::max(places_for(call.gpu, part, routes) / routes, least_blocks));
  start_parts(call, a, 1, routes);
}

}  // namespace

void matvec(const Call& call) {
  const auto& project = call.op<op::Project>();
  Arguments a{.added_parts = 1, .jobs_a_row = 1, .rows = call.rows(project.x)};
  Rows<Act> x = call.value(project.x);
  if (const auto* norm = call.launch.find<op::Norm>()) {
    const auto* select = call.launch.find<op::SelectOutputs>();
    a.normed = std::exchange(x, call.value(select != nullptr ? select->x : norm->x));
    a.selection = select != nullptr ? call.step.outputs : nullptr;
    a.norm = call.norm(norm->norm);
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
  // The head's next launch may be left out, and the sampler then follows it.
  a.early = !a.logits && call.may_let_next_start_early();

  int count = 0;
  for (const op::Segment& segment : project.segments) {
    Part part = part_of(call.weight(segment.matrix), x, count == 0 ? a.hidden.width : 0);
    part.column = segment.column;
    part.has_bias = segment.bias != kNoWeight;
    a.biases[count] = call.weight(segment.bias);
    a.parts[count++] = part;
  }
  // A mixer of several rows gains more from a head start than its projection loses by leaving room.
  const bool feeds_mixer = !a.residual && !a.hidden && !a.logits;
  share_blocks(call.gpu, std::span(a.parts, count), feeds_mixer && a.rows > 1);
  start_parts(call, a, count, 1);
}

void experts_up_matvec(const Call& call) {
  const auto& up = call.op<op::ExpertsUp>();
  const WeightView matrix = call.weight(up.matrix);
  const int width = matrix.rows / 2;
  Arguments a{.added_parts = 1,
              .jobs_a_row = call.value<int32_t>(up.experts).width,
              .rows = 1,
              .routes = Routes::kNew,
              .hidden = {call.value(up.out).data, width, width},  // its rows have no gaps
              .router = Router::of(call, call.op<op::Route>()),
              .parts = {part_of(matrix, call.value(up.x), width)}};
  start_routes(call, a, call.rows(up.x) * a.jobs_a_row);
}

void routes_matvec(const Call& call, const Product& product, Rows<int32_t> experts, int rows) {
  constexpr int kSize = sizeof(Act);
  const Rows<Act> x{reinterpret_cast<Act*>(product.x.data), product.x.stride / kSize,
                    product.x.width / kSize};
  Arguments a{.added_parts = 1,
              .jobs_a_row = product.routes_a_row,
              .rows = 1,
              .routes = Routes::kChosen,
              .header = call.step.header,
              .router = {.experts = experts},
              .parts = {part_of(product.matrix, x, product.gated ? product.width : 0)}};
  (product.gated ? a.hidden : a.out) = product.out.plain;
  // With many routes, blocks come in waves. Short ones share the work evenly, however many rows of
  // a graph are spare.
  constexpr int64_t kBytesABlock = 256 << 10;
  start_routes(call, a, rows * experts.width,
               static_cast<int>(bytes_of(a.parts[0]) / kBytesABlock));
}

// The shared expert's down projection and those of the chosen ones, their weighted sum and the
// residual, if that is one stream.
void experts_down_matvec(const Call& call) {
  const auto& down = call.op<op::ExpertsDown>();
  const auto& combine = call.op<op::Combine>();
  const auto* add = call.launch.find<op::Add>();
  Arguments a{.jobs_a_row = 1,
              .rows = 1,
              .early = call.may_let_next_start_early(),
              .routes = Routes::kOld,
              .residual = call.value(add != nullptr ? add->residual : kNoValue),
              .out = call.value(add != nullptr ? add->out : combine.out),
              .router = Router::of(call, *std::prev(&call.launch)->find<op::Route>())};
  if (const auto* shared = call.launch.find<op::Project>()) {
    a.shared_gate = call.value(combine.shared_gate);
    a.parts[a.added_parts++] =
        part_of(call.weight(shared->segments.front().matrix), call.value(shared->x));
  }
  Part& routed = a.parts[a.added_parts++];
  routed = part_of(call.weight(down.matrix), call.value(down.x));
  routed.routed = true;
  routed.spans *= a.router.experts.width;

  const int rows = call.rows(combine.out);
  a.parts[0].blocks = routed.blocks = blocks_for(routed, places_for(call.gpu, routed, rows) / rows);
  start_parts(call, a, a.added_parts, rows);
}

}  // namespace strait::cuda
