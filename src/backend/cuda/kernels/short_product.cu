// The kernel of all products of up to eight rows; short_product.h has its plan.
#include "backend/cuda/device/routing.cuh"
#include "backend/cuda/device/span_products.cuh"
#include "backend/cuda/device/weight_ring.cuh"

namespace strait::cuda::short_product {
namespace {

STRAIT_DEVICE void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kWarps * kWarp) : "memory");
}

// A warp's span of the input, on its way from memory to its registers a step ahead of its use.
class Input {
 public:
  STRAIT_DEVICE Input(const Arguments& a, const Share& share, int warp)
      : a_(a),
        share_(share),
        warp_(warp),
        staging_(shared_address(shared_memory()) + a.staging_at + warp * a.rows * kStagedRowBytes) {
    const WeightView& weight = a.norm.weight;
    if (const int byte = 128 * threadIdx.x; has_norm() && byte < weight.row_bytes)
      prefetch_line(weight.data + byte);
  }

  STRAIT_DEVICE bool has_norm() const { return a_.norm.weight.data != nullptr; }

  // Does what a step's fetch() can before the wait.
  STRAIT_DEVICE void aim(const Cursor& cursor) {
    const Part& part = a_.parts[cursor.part];
    column_ = cursor.span_of(part, warp_) * part.span_columns + lane_id() * kPiece;
    exists_ = cursor.has_work(part, warp_) && lane_id() * kPiece < part.span_columns &&
              column_ < part.matrix.columns;
    source_ = part.x.data + cursor.expert_of(part, warp_) * part.matrix.columns + column_;
    stride_ = part.x.stride;
    weights_[0] = weights_[1] = {};
    if (!has_norm() || !exists_) return;
    const bool wide = a_.norm.weight.dtype == DType::kF32;
    const uint4* weights =
        reinterpret_cast<const uint4*>(a_.norm.weight.data) + (column_ / kPiece << (wide ? 1 : 0));
    weights_[0] = __ldg(weights);
    if (wide) weights_[1] = __ldg(weights + 1);
  }

  STRAIT_DEVICE void fetch() const {
#pragma unroll 1
    for (int row = 0; row < a_.rows; ++row)
      copy_async(own_piece(row), source_ + row_of(row) * stride_, exists_);
    commit_copies();
  }

  // All warps that multiply call it. Each row gets a power of two of them.
  STRAIT_DEVICE void measure_rows() {
    __shared__ float squares[kWarps];
    constexpr int kAtOnce = 3;
    const Rows<Act>& x = a_.parts[0].x;
    const int shift = kWarpsShift - a_.rows_shift;
    const int step = kWarp * kPiece << shift;
    const Act* row = x[row_of(min(warp_ >> shift, a_.rows - 1))];
    float sum = 0;
#pragma unroll 1
    for (int first = threadIdx.x * kPiece & (step - 1); first < x.width; first += kAtOnce * step) {
      uint4 pieces[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * step < x.width)
          pieces[i] = *reinterpret_cast<const uint4*>(row + first + i * step);
      }
#pragma unroll
      for (const uint4& piece : pieces) sum += Piece(piece).sum_of_squares();
    }
    sum = reduce_lanes(sum, Sum{});
    if (lane_id() == 0) squares[warp_] = sum;
    sync_multipliers();
    sum = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += warp >> shift == lane_id() ? squares[warp] : 0;
    scale_ = inverse_rms(a_.norm, sum, x.width);
  }

  // Gives the product what has been fetched. The first team of all also writes the norm's result.
  template <class Product>
  STRAIT_DEVICE void pass_to(Product& product, bool is_first_team) const {
    const Piece weight = has_norm() ? piece_from(a_.norm.weight.dtype, weights_) : Piece{};
    const bool stores = is_first_team && a_.normed && exists_;
    wait_for_copies<0>();
#pragma unroll 1
    for (int row = 0; row < a_.rows; ++row) {
      uint4 bits = *pointer_to<uint4>(own_piece(row));
      if (has_norm()) {
        bits = normalised(Piece(bits), __shfl_sync(kAllLanes, scale_, row), a_.norm, weight).bits();
        if (stores) *reinterpret_cast<uint4*>(a_.normed[row] + column_) = bits;
      }
      product.put(staging_ + row * kStagedRowBytes, row, bits);
    }
    __syncwarp();
    product.hold(staging_, a_.rows);
    __syncwarp();
  }

 private:
  STRAIT_DEVICE int row_of(int row) const {
    return a_.selection != nullptr ? a_.selection[row].row : share_.first_row + row;
  }
  STRAIT_DEVICE Shared own_piece(int row) const {
    return staging_ + row * kStagedRowBytes + 16 * lane_id();
  }

  const Arguments& a_;
  const Share& share_;
  int warp_;
  Shared staging_;
  const Act* source_;
  int stride_;
  int column_;
  bool exists_;
  uint4 weights_[2];  // of the norm, as stored
  float scale_;       // of the norm, in the lane with the row's number
};

// The sums of a group, by item, warp, row of half a tile and input row: of both halves.
STRAIT_DEVICE float2* partials_of(const Arguments& a, int item, int warp, int weight_row, int row) {
  return reinterpret_cast<float2*>(shared_memory() + a.partials_at) +
         ((item * kWarps + warp) * 8 + weight_row) * a.partial_rows() + row;
}

// What a thread finishes of a group: for one input row, a row of each half of a tile.
class Results {
 public:
  STRAIT_DEVICE Results(const Arguments& a, const Share& share, const Cursor& cursor) : a_(a) {
    const Part& part = a.parts[share.first_part];
    const int row = threadIdx.x & ((1 << a.rows_shift) - 1);
    const int weight_row = (threadIdx.x >> a.rows_shift) % 8;
    const int warp = threadIdx.x >> (a.rows_shift + 3) << share.tile_shift;  // on through the items
    const int tile = share.tile(cursor.first_item, warp);
    if (row >= a.rows || warp >= part.group_items * kWarps || tile >= share.tiles) return;
    terms_ = partials_of(a, 0, warp, weight_row, row);
    gated_ = part.tiling.is_gated(tile);
    const int feature = (gated_ ? 8 : 16) * tile + weight_row;
    count_ = gated_ ? 1 : min((part.tiling.rows - feature + 7) >> 3, 2);
    if (part.bias.data != nullptr) {
      const TileRows rows = part.tiling.rows_of(tile);
      bias_ = {element(part.bias, min(rows.upper + weight_row, part.tiling.rows - 1)),
               element(part.bias, min(rows.lower + weight_row, part.tiling.rows - 1))};
    }
    const int out_row = share.job + row;
    target_ = gated_     ? static_cast<void*>(a.hidden[out_row] + feature)
              : a.logits ? static_cast<void*>(a.logits[out_row] + part.column + feature)
                         : a.out[out_row] + part.column + feature;
    if (a.residual) residuals_ = a.residual[out_row] + part.column + feature;
  }

  STRAIT_DEVICE void load_residuals() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (residuals_ != nullptr && i < count_) residual_[i] = residuals_[8 * i];
    }
  }

  STRAIT_DEVICE void write(int warps) const {
    if (count_ <= 0) return;
    float sums[] = {bias_.x, bias_.y};
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      const float2 term = warp < warps ? terms_[warp * 8 * a_.partial_rows()] : float2{};
      sums[0] += term.x;
      sums[1] += term.y;
    }
    const float2 narrow = unpack(pack(sums[0], sums[1]));
    if (gated_) {
      sums[0] = a_.rounds_gates ? silu(narrow.x) * narrow.y : silu(sums[0]) * sums[1];
    } else if (residuals_ != nullptr) {
      sums[0] = narrow.x + static_cast<float>(residual_[0]);
      sums[1] = narrow.y + static_cast<float>(residual_[1]);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= count_) break;
      if (a_.logits) {
        static_cast<float*>(target_)[8 * i] = sums[i];
      } else {
        static_cast<Act*>(target_)[8 * i] = sums[i];
      }
    }
  }

 private:
  const Arguments& a_;
  int count_ = 0;
  bool gated_;
  const float2* terms_;
  float2 bias_{};
  void* target_;
  const Act* residuals_ = nullptr;
  Act residual_[2] = {};
};

// What each expert's sums are multiplied by, in the lane of its choice. The last lane has the
// shared expert's.
STRAIT_DEVICE float weight_of_choice(const Arguments& a, int row) {
  if (a.routes != Routes::kStored) return 1;
  if (lane_id() < a.router.weights.width) return __ldcg(&a.router.weights[row][lane_id()]);
  return a.shared_gate ? sigmoid(__ldcg(a.shared_gate[row])) : 0;
}

STRAIT_DEVICE void multiply(const Arguments& a, const Share& share, int warp) {
  const float weights = weight_of_choice(a, share.first_row);
  Input input(a, share, warp);
  Cursor cursor{0, share.first_part};
  input.aim(cursor);
  Turn turn;
#pragma unroll 1
  while (true) {
    const int group = cursor.first_item;
    Results results(a, share, cursor);
    if (group == 0) {
      await_previous();
      input.fetch();
    }
    results.load_residuals();
    if (group == 0 && input.has_norm()) input.measure_rows();

#pragma unroll 1
    for (bool opens = true; cursor.first_item == group; opens = false) {
      const Part& part = a.parts[cursor.part];
      const int items = cursor.items(part, share);
      const bool has_work = cursor.has_work(part, warp);
      const float weight =
          __shfl_sync(kAllLanes, weights, part.routed ? cursor.expert_of(part, warp) : kWarp - 1);
      cursor.advance(part, share);
      with_product(part.matrix, a.rows, [&](auto product) {
        input.pass_to(product, blockIdx.x == 0 && group == 0 && warp >> share.tile_shift == 0);
        if (cursor.first_item < share.items) {
          input.aim(cursor);
          input.fetch();
        }
        const Shared ring = shared_address(shared_memory());
        const Span first{ring + Turn::place_in_item(part, warp, 0),
                         part.half_bytes << part.team_shift,
                         ring + kScalesAt + warp * kSpanScaleBytes};
        auto* kept = reinterpret_cast<float4*>(partials_of(a, 0, warp, quad(), 2 * quad_lane()));
        const bool keeps = 2 * quad_lane() < a.rows;
#pragma unroll 1
        for (int item = 0; item < items; ++item, kept += a.partial_bytes() / sizeof(float4)) {
          const float4 before = keeps && !opens ? *kept : float4{};
          float4 sums{};
          turn.full().await(turn.lap);
          if (has_work) {
            sums = product.times({first.upper + turn.offset(part), first.to_lower,
                                  first.scales + turn.offset(part)});
          }
          __syncwarp();
          if (lane_id() == 0) turn.empty().arrive();
          turn.advance(part);
          if (keeps) {
            *kept = {before.x + weight * sums.x, before.y + weight * sums.z,
                     before.z + weight * sums.y, before.w + weight * sums.w};
          }
        }
      });
    }
    sync_multipliers();
    results.write(1 << share.tile_shift);
    if (cursor.first_item >= share.items) return;
    sync_multipliers();
  }
}

// Where the routes come from logits, every block routes for itself, which is quicker than a kernel
// in between. One more only writes them out, for the next kernel to read before it waits.
__global__ void __launch_bounds__(kThreads, 2)
    short_product_kernel(const __grid_constant__ Arguments a) {
  if (a.early) let_next_start();
  const int warp = warp_id();
  const bool writes_routes = blockIdx.x == a.blocks && a.routes == Routes::kFromLogits;
  if (blockIdx.x >= a.blocks && !writes_routes) return hold_place();
  const Share share(a);
  if (threadIdx.x < kMostStages) {
    Turn::barriers()[0][threadIdx.x].open(kWarp);
    Turn::barriers()[1][threadIdx.x].open(kWarps);
    fence_for_engines();
  }
#ifdef STRAIT_HOPPER
  if (warp == kWarps && a.parts[share.first_part].matrix.row_bytes > 0)
    prefetch_map(a.maps[share.first_part]);
#endif
  __syncthreads();
  if (warp < kWarps && !writes_routes) return multiply(a, share, warp);

  int expert = 0;
  if (a.routes == Routes::kFromLogits) {
    const int row = writes_routes ? warp : share.first_row;
    wait_for_previous();
    if (row < a.routed_rows) expert = route_row(a.router, row, writes_routes);
  } else if (a.routes == Routes::kStored && lane_id() < a.router.experts.width) {
    expert = __ldcg(&a.router.experts[share.first_row][lane_id()]);
  }
  if (!writes_routes) return copy_weights(a, share, expert);
  __threadfence();
  __syncthreads();
  hold_place();
}

}  // namespace

void start(const Call& call, const Arguments& arguments, int shared_bytes) {
  const int routing = arguments.routes == Routes::kFromLogits ? 1 : 0;
  call.start_on_half(short_product_kernel, arguments.blocks + routing, kThreads, shared_bytes,
                     arguments);
}

}  // namespace strait::cuda::short_product
