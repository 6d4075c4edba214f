#pragma once

#include "backend/cuda/device/lone_products.cuh"
#include "backend/cuda/device/span_products.cuh"
#include "backend/cuda/device/weight_ring.cuh"

// How the input of a short product reaches a warp's registers, a span at a time and a step ahead of
// its use, and how the warp's sums join those of the steps before. There is a class for one row and
// one for several:
//   open()     takes the norm if there is one, for which it waits for the kernel before. With
//              several rows it always waits, and fetches the first span;
//   aim()      does what it can for a part before the wait;
//   fetch()    asks for a span;
//   pass_to()  gives it to a product;
//   Keeper     adds a product's sums to the partial ones.
namespace strait::cuda::short_product {

STRAIT_DEVICE void sync_multipliers() {
  asm volatile("bar.sync 1, %0;" ::"n"(kWarps * kWarp) : "memory");
}

// __ldca(), which clang lacks for this type.
STRAIT_DEVICE uint4 load_cached(const Act* piece) {
  uint4 bits;
  asm volatile("ld.global.ca.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(piece));
  return bits;
}

// Each warp gives a term, and gets all eight.
STRAIT_DEVICE Piece terms_of_warps(float term, int warp) {
  __shared__ alignas(16) Piece terms;
  static_assert(kWarps == kPiece);
  if (lane_id() == 0) terms.at[warp] = term;
  sync_multipliers();
  return terms;
}

class LoneInput {
 public:
  template <class Layout>
  using Product = decltype(lone_product_for(Layout{}));

  STRAIT_DEVICE LoneInput(const Arguments& a, int warp) : a_(a), warp_(warp) {}

  // The norm leaves its result in shared memory.
  STRAIT_DEVICE void aim(const Part& part, const Share& share) {
    source_ =
        pinned<const Act*>(a_.norm.weight.data != nullptr ? staged() : part.x[share.first_row]);
  }

  STRAIT_DEVICE void open(Shared /*first_step*/) const {
    if (a_.norm.weight.data == nullptr) return;
    constexpr int kStep = kWarps * kWarp * kPiece;
    constexpr int kMost = kCudaMaxHidden / kStep;
    const Rows<Act>& x = a_.parts[0].x;
    const int width = pinned(x.width);
    const int first = thread_id() * kPiece;
    const auto for_each_piece = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kMost; ++i) {
        if (i > 0 && i * kStep >= width) break;
        visit(i, first + i * kStep < width);
      }
    };
    const auto weight_of = [&](int i) {
      const Piece weight = piece_of(a_.norm.weight, min(first + i * kStep, width - kPiece));
      return Piece::of([&](int n) { return a_.norm.offset + weight[n]; });
    };
    Piece weights[kMost - 1];  // there are no registers for the last
    for_each_piece([&](int i, bool) {
      if (i < kMost - 1) weights[i] = weight_of(i);
    });
    const NormView norm{.epsilon = pinned(a_.norm.epsilon)};
    const auto* selection = pinned(a_.selection);
    const Act* source = pinned(x.data) + first;
    Act* const targets[] = {pinned(staged()), pinned(blockIdx.x == 0 ? a_.normed.data : nullptr)};
    await_previous();

    if (selection != nullptr) source += int64_t{selection->row} * x.stride;
    uint4 pieces[kMost];
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      pieces[i] = {};
      if (first + i * kStep < width)
        pieces[i] = __ldcg(reinterpret_cast<const uint4*>(source + i * kStep));
    }
    float squares = 0;
    for_each_piece([&](int i, bool) { squares += Piece(pieces[i]).sum_of_squares(); });
    const Piece terms = terms_of_warps(reduce_lanes(squares, Sum{}), warp_);
    const float scale = inverse_rms(norm, terms.sum(), width);
    for_each_piece([&](int i, bool exists) {
      const Piece row(pieces[i]);
      const Piece weight = i < kMost - 1 ? weights[i % (kMost - 1)] : weight_of(i);
      const Piece normed = Piece::of([&](int n) { return row[n] * scale * weight[n]; });
#pragma unroll
      for (Act* target : targets) {
        if (exists && target != nullptr) normed.store(target + first + i * kStep);
      }
    });
    sync_multipliers();
  }

  template <class Product>
  STRAIT_DEVICE void fetch(const Step& step) {
    const int column = Product::column_of_pair(0);
    const Act* first = source_ + (step.first_column + column);
    uint32_t pairs[4] = {};
#pragma unroll
    for (int i = 0; i < Product::kPairs; ++i) {
      const int further = Product::column_of_pair(i) - column;
      if (further < step.columns - column)
        asm volatile("ld.cg.u32 %0, [%1];" : "=r"(pairs[i]) : "l"(first + further) : "memory");
    }
    pairs_ = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }

  template <class Product>
  STRAIT_DEVICE void pass_to(Product& product) const {
    product.hold(pairs_);
  }

  // Where the lane's first partial sum lies among those of its warp.
  STRAIT_DEVICE int place_of_sums() const { return (2 * quad() + lane_id() % 2) * sizeof(float); }

  class Keeper {
   public:
    STRAIT_DEVICE Keeper(const LoneInput&, bool is_first, float weight)
        : is_first_(is_first), weight_(weight) {}

    STRAIT_DEVICE void keep(Shared place, float2 terms, bool exists) const {
      float& kept = *pointer_to<float>(place);
      const bool keeps = exists && lane_ % 4 < 2;
      const float before = keeps && !is_first_ ? kept : 0;
      const bool odd = lane_ % 2 == 1;
      float sum =
          (odd ? terms.y : terms.x) + __shfl_xor_sync(kAllLanes, odd ? terms.x : terms.y, 1);
      sum += __shfl_xor_sync(kAllLanes, sum, 2);
      if (keeps) kept = before + weight_ * sum;
    }

   private:
    unsigned lane_ = lane_id();
    bool is_first_;
    float weight_;
  };

 private:
  STRAIT_DEVICE Act* staged() const {
    return reinterpret_cast<Act*>(shared_memory() + a_.staging_at);
  }

  const Arguments& a_;
  int warp_;
  const Act* source_;
  uint4 pairs_;
};

class SeveralInputs {
 public:
  template <class Layout>
  using Product = decltype(product_for(Layout{}));

  STRAIT_DEVICE SeveralInputs(const Arguments& a, int warp)
      : a_(a),
        warp_(warp),
        rows_(pinned(a.rows)),
        staging_(pinned(shared_address(shared_memory()) + a.staging_at +
                        warp * a.staged_rows() * kStagedRowBytes)),
        weights_(pinned(a.norm.weight.data)),
        weights_dtype_(pinned(a.norm.weight.dtype)),
        offset_(pinned(a.norm.offset)),
        stores_(blockIdx.x == 0 && warp >> a.parts[0].team_shift == 0 && a.normed) {
    if (const int byte = 128 * thread_id(); byte < a.norm.weight.row_bytes)
      prefetch_line(weights_ + byte);
  }

  STRAIT_DEVICE void aim(const Part&, const Share&) {}

  // Each row gets a power of two of the warps.
  STRAIT_DEVICE void open(Shared first_step) {
    constexpr int kAtOnce = 10;
    const Rows<Act>& x = a_.parts[0].x;
    const int shift = pinned(kWarpsShift - a_.rows_shift);
    const int width = pinned(x.width);
    const NormView norm{.epsilon = pinned(a_.norm.epsilon)};
    const auto* selection = pinned(a_.selection);
    source_ = pinned(x.data);
    row_at_ = lane_id() * pinned(x.stride);
    const Step first = *pointer_to<Step>(first_step);
    await_previous();
    if (selection != nullptr) row_at_ = selection[min(lane_id(), rows_ - 1)].row * x.stride;
    fetch<void>(first);
    if (!has_norm()) return;

    const int step = kWarp * kPiece << shift;
    const Act* row = source_ + __shfl_sync(kAllLanes, row_at_, min(warp_ >> shift, rows_ - 1));
    float squares = 0;
#pragma unroll 1
    for (int at = thread_id() * kPiece & (step - 1); at < width; at += kAtOnce * step) {
      uint4 pieces[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (at + i * step < width) pieces[i] = load_cached(row + at + i * step);
      }
#pragma unroll
      for (const uint4& piece : pieces) squares += Piece(piece).sum_of_squares();
    }
    const Piece terms = terms_of_warps(reduce_lanes(squares, Sum{}), warp_);
    const Piece own =
        Piece::of([&](int warp) { return warp >> shift == lane_id() ? terms[warp] : 0; });
    scale_ = inverse_rms(norm, own.sum(), width);
  }

  template <class Product>
  STRAIT_DEVICE void fetch(const Step& step) {
    column_ = lane_id() * kPiece < step.columns ? step.first_column + lane_id() * kPiece : -1;
#pragma unroll 2
    for (int row = 0; row < rows_; ++row) {
      copy_async(own_piece(row), source_ + __shfl_sync(kAllLanes, row_at_, row) + column_,
                 column_ >= 0);
    }
    // The norm's weights follow the rows.
    if (has_norm()) {
      const bool wide = weights_dtype_ == DType::kF32;
      const std::byte* source = weights_ + column_ * (wide ? 4 : 2);
      copy_async(own_weights(), source, column_ >= 0);
      if (wide) copy_async(own_weights() + 16, source + 16, column_ >= 0);
    }
    commit_copies();
  }

  // The first team of all also writes the norm's result.
  template <class Product>
  STRAIT_DEVICE void pass_to(Product& product) const {
    wait_for_copies<0>();
    Piece weight{};
    if (has_norm()) {
      weight = piece_of({pointer_to<std::byte>(own_weights()), weights_dtype_}, 0);
      weight = Piece::of([&](int i) { return offset_ + weight[i]; });
    }
#pragma unroll 1
    for (int first = 0; first < rows_; first += 2) {
      // Two at a time, so that each hides the other's waits. The last may repeat a row.
      const int rows[] = {first, min(first + 1, rows_ - 1)};
      uint4 bits[] = {*pointer_to<uint4>(own_piece(rows[0])),
                      *pointer_to<uint4>(own_piece(rows[1]))};
      if (has_norm()) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const Piece x(bits[i]);
          const float scale = __shfl_sync(kAllLanes, scale_, rows[i]);
          bits[i] = Piece::of([&](int n) { return x[n] * scale * weight[n]; }).bits();
        }
        if (stores_ && column_ >= 0) {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            *reinterpret_cast<uint4*>(a_.normed[rows[i]] + column_) = bits[i];
        }
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2; ++i)
        product.put(staging_ + rows[i] * kStagedRowBytes, rows[i], bits[i]);
    }
    __syncwarp();
    product.hold(staging_, rows_);
    __syncwarp();
  }

  STRAIT_DEVICE int place_of_sums() const {
    return ((quad() << a_.rows_shift) + 2 * quad_lane()) * sizeof(float2);
  }

  class Keeper {
   public:
    STRAIT_DEVICE Keeper(const SeveralInputs& input, bool is_first, float /*weight*/)
        : is_first_(is_first), has_rows_(2 * quad_lane() < input.rows_) {}

    STRAIT_DEVICE void keep(Shared place, float4 sums, bool exists) const {
      float4& kept = *pointer_to<float4>(place);
      const bool keeps = exists && has_rows_;
      const float4 before = keeps && !is_first_ ? kept : float4{};
      if (keeps)
        kept = {before.x + sums.x, before.y + sums.z, before.z + sums.y, before.w + sums.w};
    }

   private:
    bool is_first_;
    bool has_rows_;
  };

 private:
  STRAIT_DEVICE bool has_norm() const { return weights_ != nullptr; }
  STRAIT_DEVICE Shared own_weights() const {
    return staging_ + rows_ * kStagedRowBytes +
           (weights_dtype_ == DType::kF32 ? 32 : 16) * lane_id();
  }
  STRAIT_DEVICE Shared own_piece(int row) const {
    return staging_ + row * kStagedRowBytes + 16 * lane_id();
  }

  const Arguments& a_;
  int warp_;
  int rows_;
  Shared staging_;
  const std::byte* weights_;  // of the norm
  DType weights_dtype_;
  float offset_;
  bool stores_;
  const Act* source_;
  int column_;  // of the lane's piece, or negative if it has none
  // In the lane with a row's number: where it starts, and its norm's scale.
  int row_at_;
  float scale_;
};

}  // namespace strait::cuda::short_product
