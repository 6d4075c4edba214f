#pragma once

#include <utility>

#include "backend/cuda/device/brick.cuh"
#include "backend/cuda/device/tensor_cores.cuh"

// How a warp brings a chunk of a tile, 16 weight rows by kColumns, through shared memory to the
// tensor cores. Every matrix kernel is a template over these layouts, which offer:
//   Source    a lane's share of the copying, which moves along a tile's chunks;
//   dot()     adds its product with up to eight rows to two sets of sums, changing no weight;
//   decode()  gives 64 of its columns as bf16, for products with many rows.
namespace strait::cuda {

// A tile is two runs of eight rows, so that it can hold gate rows above their up rows.
struct TileRows {
  int upper;
  int lower;
};

// The tiles of one group of a matrix, whose first 2 * `gated` rows are gates and then ups.
struct Tiling {
  int rows;
  int gated;

  STRAIT_PORTABLE int tiles() const { return ceil_div(rows, 16); }
  STRAIT_DEVICE bool is_gated(int tile) const { return 8 * tile < gated; }

  // Past the end it repeats the last rows.
  STRAIT_DEVICE TileRows rows_of(int tile, int group = 0) const {
    const int first = group * rows;
    if (is_gated(tile)) return {first + 8 * tile, first + 8 * tile + gated};
    const int last = round_up(rows, 8) - 8;
    return {first + min(16 * tile, last), first + min(16 * tile + 8, last)};
  }
};

__device__ constexpr Fragment kOnes = {twice(0x3F80), twice(0x3F80), twice(0x3F80), twice(0x3F80)};

// Up to eight rows of activations in shared memory, padded with zeros to whole chunks.
class StagedRows {
 public:
  STRAIT_PORTABLE static int padded(int width) { return round_up(width, Bricks::kColumns); }

  // Elements from row to row; the extra piece spreads the rows over the banks.
  STRAIT_PORTABLE static int stride(int width) { return padded(width) + kPiece; }

  STRAIT_DEVICE StagedRows(const Act* data, int rows, int width)
      : address_(shared_address(data + min(lane_id() % 8, rows - 1) * stride(width) +
                                lane_id() / 8 * kPiece)) {}

  // For a lone row, the columns of the MMA serve to keep the sums of a brick's eight steps apart:
  // column n gets step n, and zeros in every other step. `zeros` is a piece of them.
  STRAIT_DEVICE void multiply_apart(float (&sums)[4], const Fragment& a, int step, Shared zeros) {
    if (step / 2 != loaded_) {
      loaded_ = step / 2;
      two_steps_ = load_blocks(
          lane_id() % 8 - lane_id() / 16 == 2 * loaded_ ? address_ + 64 * loaded_ : zeros);
    }
    multiply(sums, a, step);
  }

  // The sums of a lone row's eight steps, placed as multiply_apart() places its own.
  STRAIT_DEVICE void add_up_steps(float (&sums)[4]) const {
    const Fragment steps = load_blocks(address_ + lane_id() % 8 * 32 - lane_id() / 16 * 32);
    mma(sums, kOnes, steps.at[0], steps.at[1]);
  }

  STRAIT_DEVICE StagedRows from(int column) const {
    StagedRows rest = *this;
    rest.address_ += column * sizeof(Act);
    return rest;
  }

  // sums += a times columns 16 step to 16 step + 15. Steps must come in order, from 0.
  STRAIT_DEVICE void multiply(float (&sums)[4], const Fragment& a, int step) {
    if (step / 2 != loaded_) two_steps_ = load_blocks(address_ + 64 * (loaded_ = step / 2));
    mma(sums, a, two_steps_.at[step % 2 * 2], two_steps_.at[step % 2 * 2 + 1]);
  }

 private:
  Shared address_;
  Fragment two_steps_;
  int loaded_ = -1;
};

// Row-major floats. F16 and F32 reach the tensor cores as sums of bf16 planes, which is exact.
template <class T, int kPlaneCount>
struct FloatLayout {
  static constexpr int kPlanes = kPlaneCount;
  static constexpr int kColumns = kPanelWidth;
  static constexpr bool kHasLoneRow = false;
  static constexpr int kRowBytes = kPanelWidth * sizeof(T);
  static constexpr int kStageBytes = 16 * kRowBytes;

  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : column_(chunk * kColumns + piece() * (16 / static_cast<int>(sizeof(T)))),
          upper_(reinterpret_cast<const T*>(matrix.data) +
                 int64_t{tile.upper + row()} * matrix.columns + column_),
          to_lower_((tile.lower - tile.upper) * matrix.columns) {}

    // Where in a stage the lane's first piece goes.
    STRAIT_DEVICE static int lane_offset() { return offset(row(), piece()); }

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView& matrix, Shared lane_target, Copy copy) const {
#pragma unroll
      for (int first = 0; first < 8; first += kWarp / kLanesARow) {
        // Rows further down swizzle the piece differently.
        const Shared target = (lane_target ^ (first << 4)) + first * kRowBytes;
        const T* source = upper_ + first * matrix.columns;
        copy(target, source, column_ < matrix.columns);
        copy(target + 8 * kRowBytes, source + to_lower_, column_ < matrix.columns);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&, int chunks) {
      column_ += chunks * kColumns;
      upper_ += chunks * kColumns;
    }

   private:
    static constexpr int kLanesARow = kRowBytes / 16;
    STRAIT_DEVICE static int piece() { return lane_id() % kLanesARow; }
    STRAIT_DEVICE static int row() { return lane_id() / kLanesARow; }

    int column_;
    const T* upper_;
    int to_lower_;
  };

  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    Strip planes[kPlanes];
    decode(stage, 0, planes);
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (const Strip& plane : planes) x.multiply(sums[step % 2], plane.at[step], step);
    }
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int /*strip*/,
                                   Strip (&planes)[kPlanes]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      if constexpr (kPlanes == 1) {
        planes[0].at[step] = load_down(shared_address(stage), 0, step);
      } else {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int byte = (16 * step + i / 2 * 8 + 2 * quad_lane()) * sizeof(T);
          const T* pair =
              reinterpret_cast<const T*>(stage + offset(quad() + i % 2 * 8, byte / 16) + byte % 16);
          float2 rest = {pair[0], pair[1]};
#pragma unroll
          for (Strip& plane : planes) {
            const uint32_t part = plane.at[step].at[i] = pack(rest.x, rest.y);
            rest = {rest.x - unpack(part).x, rest.y - unpack(part).y};
          }
        }
      }
    }
  }

 private:
  STRAIT_DEVICE static int offset(int row, int piece) {
    return row * kRowBytes + ((piece ^ (row % 8)) << 4);
  }
};

// FP8: a stage is a panel of 16 rows, and then their scales.
struct Fp8Layout {
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Fp8Rows::kBlock;
  static constexpr bool kHasLoneRow = false;
  static constexpr int kScalesAt = 16 * kPanelRowBytes;
  static constexpr int kStageBytes = kScalesAt + 16 * sizeof(float);

  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk) {
      const Fp8Rows rows{matrix.padded_rows, matrix.columns};
      upper_ = matrix.data + rows.code_at(tile.upper + row(), chunk * kColumns + 16 * piece());
      to_lower_ = (tile.lower - tile.upper) * rows.stride();
      scales_ = matrix.data +
                rows.scale_at((piece() < 2 ? tile.upper : tile.lower) + 4 * (piece() % 2), chunk);
    }

    STRAIT_DEVICE static int lane_offset() { return panel_piece(0, row(), piece()); }

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView& matrix, Shared lane_target, Copy copy) const {
#pragma unroll
      for (int first = 0; first < 8; first += 4) {
        const Shared target =
            lane_target + (panel_piece(0, row() + first, piece()) - lane_offset());
        const std::byte* source = upper_ + first * round_up(matrix.columns, kColumns);
        copy(target, source, true);
        copy(target + 8 * kPanelRowBytes, source + to_lower_, true);
      }
      if (lane_id() < 4) copy(lane_target + kScalesAt, scales_, true);
    }

    STRAIT_DEVICE void advance(const WeightView& matrix, int chunks) {
      upper_ += chunks * kColumns;
      scales_ += int64_t{4} * chunks * matrix.padded_rows;
    }

   private:
    STRAIT_DEVICE static int piece() { return threadIdx.x % 8; }
    STRAIT_DEVICE static int row() { return threadIdx.x % kWarp / 8; }

    const std::byte* upper_;
    const std::byte* scales_;
    int to_lower_;
  };

  STRAIT_DEVICE static float scale(const std::byte* stage, int half) {
    return reinterpret_cast<const float*>(stage + kScalesAt)[8 * half + quad()];
  }

  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    float products[2][4] = {};
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step)
      x.multiply(products[step % 2], codes(stage, step), step);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[0][i] += (products[0][i] + products[1][i]) * scale(stage, i / 2);
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
      const Fragment exact = codes(stage, kPanelSteps * strip + step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack(exact.at[i]);
        planes[0].at[step].at[i] = pack(pair.x * scale(stage, i % 2), pair.y * scale(stage, i % 2));
      }
    }
  }

 private:
  STRAIT_DEVICE static Fragment codes(const std::byte* stage, int step) {
    const auto* pairs =
        reinterpret_cast<const uint16_t*>(stage + panel_piece(0, quad(), step)) + quad_lane();
    Fragment widened;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      widened.at[i] = widen_fp8(pairs[i % 2 * 4 * kPanelRowBytes + i / 2 * 4], kLowBytes);
    return widened;
  }
};

// Other quantised weights: a stage is the tile's upper brick and then its lower one.
template <Format kFormat>
struct BrickLayout {
  using Share = BrickShare<kFormat>;
  static constexpr int kPlanes = 1;
  static constexpr int kColumns = Bricks::kColumns;
  static constexpr int kStageBytes = 2 * Share::kBytes;
  static constexpr bool kHasLoneRow = Share::kHasBias || Share::kScaleColumns < kColumns;

  STRAIT_DEVICE static const std::byte* brick(const WeightView& matrix, unsigned row, int chunk) {
    const unsigned index =
        row / Bricks::kRows * ceil_div<unsigned>(matrix.columns, kColumns) + chunk;
    return matrix.data + uint64_t{index} * Share::kBytes;
  }

  // Half of the warp copies each brick.
  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : next_(brick(matrix, lane_id() < 16 ? tile.upper : tile.lower, chunk) + in_brick()) {}

    STRAIT_DEVICE static int lane_offset() { return lane_id() / 16 * Share::kBytes + in_brick(); }

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView&, Shared lane_target, Copy copy) const {
#pragma unroll
      for (int at = 0; at < Share::kBytes; at += 256) {
        if (at + 256 <= Share::kBytes || at + in_brick() < Share::kBytes)
          copy(lane_target + at, next_ + at, true);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&, int chunks) { next_ += chunks * Share::kBytes; }

   private:
    STRAIT_DEVICE static int in_brick() { return lane_id() % 16 * 16; }

    const std::byte* next_;
  };

  // The tensor cores take the codes, and each run's scale multiplies its sum.
  STRAIT_DEVICE static void dot(const std::byte* stage, StagedRows x, float (&sums)[2][4]) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
#pragma unroll
    for (int column = 0; column < kColumns; column += Share::kScaleColumns) {
      float products[4] = {};
      float inputs[4] = {};
#pragma unroll
      for (int step = column / 16; step < (column + Share::kScaleColumns) / 16; ++step) {
        x.multiply(products,
                   {halves[0].pair(2 * step), halves[1].pair(2 * step),
                    halves[0].pair(2 * step + 1), halves[1].pair(2 * step + 1)},
                   step);
        if constexpr (Share::kHasOffsets) x.multiply(inputs, kOnes, step);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0][i] += products[i] * halves[i / 2].scale(column);
        if constexpr (Share::kHasOffsets) sums[0][i] += inputs[i] * halves[i / 2].offset(column);
      }
    }
  }

  // The same for one row, in far fewer instructions: a lane scales only the two steps whose sums it
  // holds. sums[0][0] and sums[0][2] then still have to be added over the quad.
  STRAIT_DEVICE static void dot_lone_row(const std::byte* stage, StagedRows x, float (&sums)[2][4],
                                         Shared zeros) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
    const auto codes = [&](int half, int pair) {
      return Share::kHasBias ? halves[half].biased_pair(pair) : halves[half].pair(pair);
    };
    float products[4] = {};
    float inputs[4] = {};
    if constexpr (Share::kHasBias) x.add_up_steps(inputs);
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      x.multiply_apart(
          products,
          {codes(0, 2 * step), codes(1, 2 * step), codes(0, 2 * step + 1), codes(1, 2 * step + 1)},
          step, zeros);
    }
    constexpr bool kTwoScales = Share::kScaleColumns == 16;
#pragma unroll
    for (int i = 0; i < 4; i += kTwoScales ? 1 : 2) {
      const Share& half = halves[i / 2];
      const unsigned column = 32 * quad_lane() + 16 * (i % 2);
      const float input = kTwoScales ? inputs[i % 2] : inputs[0] + inputs[1];
      float product = kTwoScales ? products[i] : products[i] + products[i + 1];
      if constexpr (Share::kHasBias) product -= half.bias(column) * input;
      sums[0][i / 2 * 2] += product * half.scale(column);
      if constexpr (Share::kHasOffsets) sums[0][i / 2 * 2] += input * half.offset(column);
    }
  }

  STRAIT_DEVICE static void decode(const std::byte* stage, int strip, Strip (&planes)[1]) {
    const Share halves[] = {Share(stage), Share(stage + Share::kBytes)};
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        planes[0].at[step].at[i] = halves[i % 2].weights(8 * strip + 2 * step + i / 2);
    }
  }
};

#pragma nv_exec_check_disable
template <int kFirst, int kEnd, class Visit>
STRAIT_PORTABLE __forceinline__ void with_bricks(int format, Visit& visit) {
  if constexpr (kFirst + 1 == kEnd) {
    visit(BrickLayout<static_cast<Format>(kFirst)>{});
  } else if (constexpr int kMiddle = (kFirst + kEnd) / 2; format < kMiddle) {
    with_bricks<kFirst, kMiddle>(format, visit);
  } else {
    with_bricks<kMiddle, kEnd>(format, visit);
  }
}

inline constexpr int kFirstBrickFormat = 3;
inline constexpr int kFormatCount = kFormats.size();

#pragma nv_exec_check_disable
template <class Visit>
STRAIT_PORTABLE __forceinline__ void with_layout(const WeightView& matrix, Visit visit) {
  static_assert(is_fp8(Format{1}) && is_fp8(Format{2}) && !is_fp8(Format{kFirstBrickFormat}));
  if (static_cast<int>(matrix.format) >= kFirstBrickFormat) {
    with_bricks<kFirstBrickFormat, kFormatCount>(static_cast<int>(matrix.format), visit);
  } else if (matrix.format != Format::kFloat) {
    visit(Fp8Layout{});
  } else if (matrix.dtype == DType::kBF16) {
    visit(FloatLayout<__nv_bfloat16, 1>{});
  } else if (matrix.dtype == DType::kF16) {
    visit(FloatLayout<__half, 2>{});
  } else {
    visit(FloatLayout<float, 3>{});
  }
}

inline int stage_bytes(const WeightView& matrix) {
  int bytes = 0;
  with_layout(matrix, [&](auto layout) { bytes = layout.kStageBytes; });
  return bytes;
}

}  // namespace strait::cuda
