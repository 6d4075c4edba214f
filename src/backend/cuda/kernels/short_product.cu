// The kernel of all products of up to eight rows; short_product.h has its plan.
#define STRAIT_FRESH_THREAD_ID
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/device/short_inputs.cuh"

namespace strait::cuda::short_product {
namespace {

// Ten warps of 96 registers are half a multiprocessor's; see Call::start_on_half().
constexpr int kRegisters = 96;
constexpr int kIdleWarps = 2;

// What a thread finishes of a group: for one input row, a row of each half of a tile.
class Results {
 public:
  STRAIT_DEVICE void aim(const Arguments& a, const Share& share, int first_item, int rows_shift,
                         int thread) {
    const Part& part = a.parts[share.first_part];
    const int row = thread & ((1 << rows_shift) - 1);
    const int weight_row = (thread >> rows_shift) % 8;
    const int warp = thread >> (rows_shift + 3) << share.team_shift;  // on through the items
    const int tile = share.tile(first_item, warp);
    form_ = 0;
    residuals_ = nullptr;
    addends_[0] = addends_[1] = Act{};
    if (row >= a.rows || warp >= part.group_items * kWarps || tile >= share.tiles) return;
    const int out_row = share.job + row;
    const int feature = 16 * tile + weight_row;
    if (part.tiling.is_gated(tile)) {
      // A projection's results are rounded before a SwiGlu takes them. An expert's are not.
      form_ = kUpper | kGated | (part.routed ? 0 : kRounded);
      target_ = a.hidden[out_row] + 8 * tile + weight_row;
    } else {
      form_ = (feature < part.tiling.rows ? kUpper : 0) |
              (feature + 8 < part.tiling.rows ? kLower : 0) | (a.logits ? kWide : kRounded);
      target_ = a.logits ? static_cast<void*>(a.logits[out_row] + part.column + feature)
                         : a.out[out_row] + part.column + feature;
      if (a.residual) residuals_ = a.residual[out_row] + part.column + feature;
    }
    form_ |= (part.has_bias ? kBiased : 0) | kTerm << share.team_shift;
    first_term_ =
        place_of_sums(a, warp, rows_shift) + ((weight_row << rows_shift) + row) * sizeof(float2);
  }

  STRAIT_DEVICE void load_residuals() {
    if (residuals_ != nullptr && has(kUpper)) addends_[0] = residuals_[0];
    if (residuals_ != nullptr && has(kLower)) addends_[1] = residuals_[8];
  }

  template <class Biases>
  STRAIT_DEVICE void write(int rows_shift, Biases biases) const {
    if (!has(kUpper)) return;
    float2 terms[kWarps] = {};
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (form_ >= (i + 1) * kTerm)
        terms[i] = *pointer_to<float2>(first_term_ + i * sums_bytes(rows_shift));
    }
    float2 sums{Piece::of([&](int i) { return terms[i].x; }).sum(),
                Piece::of([&](int i) { return terms[i].y; }).sum()};
    if (has(kBiased)) [[unlikely]] {
      const float2 bias = biases();
      sums = {sums.x + bias.x, sums.y + bias.y};
    }
    if (has(kWide)) return store<float>(sums);
    if (has(kRounded)) sums = unpack(pack(sums.x, sums.y));
    if (has(kGated)) sums.x = silu(sums.x) * sums.y;
    store<Act>(
        {sums.x + static_cast<float>(addends_[0]), sums.y + static_cast<float>(addends_[1])});
  }

  // They are rare, so they are looked up late.
  STRAIT_DEVICE static float2 biases(const Arguments& a, int first_item, int thread) {
    const Share share(a);
    const Tiling& tiling = a.parts[share.first_part].tiling;
    const TileRows rows =
        tiling.rows_of(share.tile(first_item, thread >> (a.rows_shift + 3) << share.team_shift));
    const auto of = [&](int first) {
      return element(a.biases[share.first_part],
                     min(first + (thread >> a.rows_shift) % 8, tiling.rows - 1));
    };
    return {of(rows.upper), of(rows.lower)};
  }

  // Partial sums lie by item, warp, row of half a tile, input row and half.
  STRAIT_DEVICE static int sums_bytes(int rows_shift) { return 8 * sizeof(float2) << rows_shift; }
  STRAIT_DEVICE static Shared place_of_sums(const Arguments& a, int warp, int rows_shift) {
    return shared_address(shared_memory()) + a.partials_at + warp * sums_bytes(rows_shift);
  }

 private:
  // The count of terms lies above the flags.
  enum : uint8_t {
    kUpper = 1,
    kLower = 2,
    kGated = 4,
    kRounded = 8,
    kWide = 16,
    kBiased = 32,
    kTerm = 64
  };

  STRAIT_DEVICE bool has(int flag) const { return (form_ & flag) != 0; }

  template <class T>
  STRAIT_DEVICE void store(float2 sums) const {
    static_cast<T*>(target_)[0] = sums.x;
    if (has(kLower)) static_cast<T*>(target_)[8] = sums.y;
  }

  int form_;
  Shared first_term_;
  void* target_;
  const Act* residuals_;
  Act addends_[2];
};

// What the experts' sums are multiplied by, from the warp that copies to the others.
class RouteWeights {
 public:
  STRAIT_DEVICE static void open() { own().known_.open(kWarp); }
  STRAIT_DEVICE static void publish(float weight) {
    own().weights_[lane_id()] = weight;
    own().known_.arrive();
  }
  STRAIT_DEVICE static void await() { own().known_.await(0); }
  STRAIT_DEVICE static float of(int choice) { return own().weights_[choice]; }

 private:
  STRAIT_DEVICE static RouteWeights& own() {
    __shared__ RouteWeights one;
    return one;
  }

  Barrier known_;
  float weights_[kWarp];
};

// Lists a warp's steps through a part, kWarps apart.
template <bool kMayHaveRoutes>
STRAIT_DEVICE void list_steps(const Arguments& a, const Part& part, int row, int warp,
                              Step* steps) {
  const int count = part.steps();
  const bool is_weighed = kMayHaveRoutes && a.routes == Routes::kOld;
  if (is_weighed && part.routed) RouteWeights::await();
#pragma unroll 1
  for (int first_step = 0; first_step < count; first_step += kWarp) {
    const int i = min(first_step + lane_id(), count - 1);
    const int span = (i << part.team_shift) + (warp & ((1 << part.team_shift) - 1));
    const int choice = quotient(span, part.row_spans);
    const int first = (span - choice * part.row_spans) * part.span_columns;
    Step step{.weight = 1, .follows = i + 1 < count ? 1 : 0};
    if (span < part.spans) {
      step.first_column = choice * part.matrix.columns + first;
      step.columns = min(part.matrix.columns - first, part.span_columns);
      if (is_weighed)
        step.weight = part.routed ? RouteWeights::of(choice) : sigmoid(__ldcg(a.shared_gate[row]));
    }
    if (first_step + lane_id() < count) steps[i * kWarps] = step;
  }
  __syncwarp();
}

// A warp's way through a part's steps, for the items of a group.
template <class Product, class Input, class Wait>
STRAIT_DEVICE void multiply_part(Input& input, Shared steps, Turn& turn, const Span& first_span,
                                 Shared first_sums, int items, int item_sums_bytes, bool is_first,
                                 Wait wait) {
  Step coming = *pointer_to<Step>(steps);
  wait([&] { input.template fetch<Product>(coming); });
#pragma unroll 1
  for (bool follows = true; follows; is_first = false) {
    Product product;
    input.pass_to(product);
    // Votes tell the compiler that the lanes keep together, so counters take uniform registers.
    const bool has_span = __any_sync(kAllLanes, coming.columns > 0);
    const float weight = coming.weight;
    follows = __any_sync(kAllLanes, coming.follows != 0);
    if (follows) {
      coming = *pointer_to<Step>(steps += kWarps * sizeof(Step));
      input.template fetch<Product>(coming);
    }
    // An item's sums are kept while the next is multiplied, which hides the wait for them.
    const typename Input::Keeper keeper(input, is_first, weight);
    decltype(product.times(first_span)) sums{};
    // Lanes have different places, so a loop that ended by those would count as divergent.
    int done = 0;
    const auto last_place = [&] { return first_sums + (done - 1) * item_sums_bytes; };
    const auto take_item = [&](auto multiply) {
      turn.await_full();
      const auto before = sums;
      multiply();
      turn.release();
      keeper.keep(last_place(), before, done > 0);
      turn.advance();
      return ++done != items;
    };
    if (has_span) {
#pragma unroll 1
      while (take_item([&] { sums = product.times(first_span.moved(turn.offset())); })) {
      }
    } else {
#pragma unroll 1
      while (take_item(Idle{})) {
      }
    }
    keeper.keep(last_place(), sums, true);
  }
}

template <class Input, bool kBricks>
STRAIT_DEVICE void multiply(const Arguments& a, int warp) {
  constexpr bool kLone = std::is_same_v<Input, LoneInput>;
  const int rows_shift = kLone ? 0 : pinned(a.rows_shift);
  const int item_sums_bytes = kWarps * Results::sums_bytes(rows_shift);
  Input input(a, warp);
  Turn turn = first_turn(a.parts[Share(a).first_part]);
  Results results;
  // A round is a part of a group. It works out anew what would take registers to keep.
#pragma unroll 1
  for (int group = 0, added = 0;;) {
    const Share share(a, pinned<int>(blockIdx.x));
    const Part& part = a.parts[share.first_part + added];
    Step* steps = reinterpret_cast<Step*>(shared_memory() + a.steps_at) + warp +
                  (added > 0 ? a.parts[0].steps() * kWarps : 0);
    if (group == 0) list_steps<kLone>(a, part, share.first_row, warp, steps);
    const bool closes = !kLone || added + 1 == a.added_parts;
    const int items = pinned(min(int{part.group_items}, share.items - group));
    const bool is_first = added == 0;
    results.aim(a, share, group, rows_shift, thread_id());
    const Shared first_sums = Results::place_of_sums(a, warp, rows_shift) + input.place_of_sums();
    const Span first_span(pinned(place_of_half(part, warp, 0)),
                          pinned(place_of_half(part, warp, 1)), pinned(place_of_scales(warp)));
    const WeightView kind{.dtype = pinned(part.matrix.dtype), .format = pinned(part.matrix.format)};
    const Shared first_step = pinned(shared_address(steps));
    const int next_group = pinned(!closes                       ? group
                                  : group + items < share.items ? group + items
                                                                : -1);
    const int finishers = pinned(items << (kWarpsShift - share.team_shift + 3 + rows_shift));
    input.aim(part, share);
    if (group == 0) input.open(first_step);

    with_layout<kBricks>(kind, [&]<class Layout>(Layout) {
      multiply_part<typename Input::template Product<Layout>>(input, first_step, turn, first_span,
                                                              first_sums, items, item_sums_bytes,
                                                              is_first, [&](auto fetch) {
                                                                if (next_group == group)
                                                                  return fetch();
                                                                if (kLone) await_previous();
                                                                if (kLone || group > 0) fetch();
                                                                results.load_residuals();
                                                              });
    });
    ++added;
    if (next_group == group) continue;
    sync_multipliers();
#pragma unroll 1
    for (int first = 0;;) {
      results.write(rows_shift, [&] { return Results::biases(a, group, first + thread_id()); });
      first += kWarps * kWarp;
      if (kLone || first >= finishers) break;
      results.aim(a, Share(a), group, rows_shift, first + thread_id());
      results.load_residuals();
    }
    if (next_group < 0) return;
    group = next_group;
    added = 0;
    sync_multipliers();
  }
}

// A graph's spare rows have no routes.
STRAIT_DEVICE bool is_spare(const Arguments& a) {
  return a.routes == Routes::kChosen && Share(a).job >= a.header->rows * a.router.experts.width;
}

STRAIT_DEVICE int chosen_expert(const Arguments& a, int route) {
  const Rows<int32_t>& experts = a.router.experts;
  const int row = quotient(route, experts.width);
  wait_for_previous();
  return __ldcg(experts[row] + route - row * experts.width);
}

// The warp that copies. Every block routes for itself, which is quicker than a kernel in between.
template <bool kMayBeChosen>
STRAIT_DEVICE void route_and_copy(const Arguments& a, const Share& share) {
  const Act* logits = pinned(a.router.logits[share.first_row]);
  const int experts = pinned(a.router.logits.width);
  const int chosen = pinned(a.router.experts.width);
  const bool are_new = pinned(a.routes == Routes::kNew);
  const bool are_chosen = kMayBeChosen && pinned(a.routes == Routes::kChosen);
  uint32_t bid = 0;
  copy_weights(a, share, [&]() -> int {
    if (are_chosen) return chosen_expert(a, share.job);
    // A round on whatever the memory holds brings the code into the cache before the wait.
#pragma unroll 1
    for (int rounds = pinned(are_new ? 2 : 1); rounds > 0; --rounds) {
      if (are_new && rounds == 1) wait_for_previous();
      bid = choose_experts(logits, experts, chosen);
    }
    if (!are_new) RouteWeights::publish(weight_of(a.router, share.first_row, bid));
    return expert_of(bid);
  });
  if (are_new && share.first_tile == 0 && share.job == share.first_row * a.jobs_a_row)
    store_routes(a.router, share.first_row, bid);
}

// Bricks need more registers, so models without any have a kernel of their own.
template <class Input, bool kBricks>
__global__ void __maxnreg__(kRegisters) short_product_kernel(const __grid_constant__ Arguments a) {
  constexpr bool kLone = std::is_same_v<Input, LoneInput>;
  const int warp = warp_id();
  touch_arguments(a, warp);
  Turn::open_barriers(warp, kWarp, kWarps * kWarp);
  if (kLone && thread_id() == kWarps * kWarp) RouteWeights::open();
  publish();
  if (a.early) let_next_start();
  if (kLone && kBricks && is_spare(a)) return await_previous();
  if (warp < kWarps) {
    multiply<Input, kBricks>(a, warp);
  } else if (warp == kWarps) {
    const Share share(a);
#ifdef STRAIT_HOPPER
#pragma unroll 1
    for (int i = share.first_part; i < share.first_part + a.added_parts; ++i) {
      if (!a.parts[i].matrix.is_bricks()) prefetch_map(a.maps[i]);
    }
#endif
    if constexpr (kLone) {
      route_and_copy<kBricks>(a, share);
    } else {
      copy_weights(a, share, [] { return 0; });
    }
  }
  // A warp that ends may give up its registers.
  __syncthreads();
}

template <class Input>
auto kernel_for(bool has_bricks) {
  return has_bricks ? short_product_kernel<Input, true> : short_product_kernel<Input, false>;
}

}  // namespace

void start(const Call& call, const Arguments& a, int shared_bytes) {
  // The code of both kernels would not stay in the instruction cache, so one serves a whole model.
  // The draft head's narrowed copy is too rare to count.
  const bool has_bricks =
      std::ranges::any_of(a.parts,
                          [&](const Part& part) { return is_bricks(part.matrix.format); }) ||
      std::ranges::any_of(call.schedule.plan.weights, [&](const Weight& weight) {
        return is_bricks(weight.format) && !weight.narrowed_from;
      });
  call.start_on_half(
      a.rows == 1 ? kernel_for<LoneInput>(has_bricks) : kernel_for<SeveralInputs>(has_bricks),
      a.blocks, kThreads, shared_bytes, a, kIdleWarps);
}

}  // namespace strait::cuda::short_product
