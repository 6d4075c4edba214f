// Integer products. One row takes its weights straight from their packed form. More rows share the
// unpacking of a slab of them, and then tiles that depend only on the DotKind.

namespace strait::cpu::HWY_NAMESPACE {

template <DotKind kKind>
HWY_INLINE Vector add_group(Ints dot, Scaling weights, Vector input_scale, Vector input_sum,
                            Vector sum) {
  sum = hn::MulAdd(as_floats(dot), hn::Mul(weights.scale, input_scale), sum);
  return kKind.is_signed ? sum : hn::MulAdd(weights.offset, input_sum, sum);
}

// Strips that a single row reads side by side, since one stream does not fill a core's bandwidth.
inline constexpr int kStreams = 4;
inline constexpr int kPackedLead = 768;  // bytes

template <Format kFormat>
HWY_NOINLINE void multiply_row(const std::byte* weights, int64_t strip_bytes, int strips, int steps,
                               Int8Row row, float* HWY_RESTRICT sums) {
  using Step = PackedStep<kFormat>;
  constexpr DotKind kKind = Step::kKind;
  std::fill_n(sums, strips * kStripWidth, 0.0F);
  for (int index = 0; index < steps; ++index) {
    const InputStep input{&row, index};
    HWY_UNROLL(1)
    for (int strip = 0; strip < strips; ++strip) {
      const Step step(weights + strip * strip_bytes, index);
      step.prefetch(kPackedLead);
      float* target = sums + strip * kStripWidth;
      HWY_UNROLL(2)
      for (int group = 0; group < kKind.groups; ++group) {
        Ints dots[1][kStripVectors];
        dot_group<kKind>(step, input, group, dots);
        HWY_UNROLL(4)
        for (int v = 0; v < kStripVectors; ++v) {
          store(add_group<kKind>(dots[0][v], step.scaling(group, v), input.scale(0),
                                 input.sum<kKind>(group, 0), load(target + v * kLanes)),
                target + v * kLanes);
        }
      }
    }
  }
}

inline constexpr int kIntegerTileRows = kLanes == 16 ? 6 : 4;
inline constexpr int kTileStrips = kLanes == 16 ? 2 : 1;
inline constexpr int kTileVectors = kTileStrips * kStripVectors;

// Steps that are unpacked at once. They stay in the L1 cache while the rows go by.
inline constexpr int kSlabSteps = 16;
static_assert(sizeof(UnpackedStep) * kSlabSteps * kTileStrips <= kWeightTileFloats * sizeof(float));

// One step of kTileStrips strips.
struct TileStep {
  const UnpackedStep* strips;

  HWY_INLINE Bytes quad(int index, int vector) const {
    return hn::Load(kBytes, strips[vector / kStripVectors].quads[index] +
                                4 * (vector % kStripVectors) * kLanes);
  }
  HWY_INLINE Scaling scaling(int group, int vector) const {
    const auto& stored = strips[vector / kStripVectors].groups[group];
    const int row = vector % kStripVectors * kLanes;
    return {load(stored.scales + row), load(stored.offsets + row)};
  }
};

struct IntegerTile {
  const UnpackedStep* weights;
  int first_step;
  int steps;
  const Int8Row* rows;
  float* sums;
  // Each step prefetches this many bytes of each strip, for the next slab.
  const std::byte* upcoming;
  int upcoming_bytes;
  int64_t strip_bytes;
};

template <DotKind kKind, int kRows>
void multiply_integer_tile(const IntegerTile& tile) {
  Int8Row rows[kRows];
  Vector sums[kRows][kTileVectors];
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    rows[row] = tile.rows[row];
    HWY_UNROLL(4)
    for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] =
          tile.first_step > 0 ? load(tile.sums + row * kSumStride + v * kLanes) : zeros();
    }
  }
  TileStep step{tile.weights};
  const std::byte* upcoming = tile.upcoming;
  const int64_t end = tile.first_step + tile.steps;
  for (InputStep input{rows, tile.first_step}; input.step < end; ++input.step) {
    for (int i = 0; i < tile.upcoming_bytes; i += kLineBytes) {
      HWY_UNROLL(2)
      for (int strip = 0; strip < kTileStrips; ++strip) {
        hwy::Prefetch(upcoming + strip * tile.strip_bytes + i);
      }
    }
    upcoming += tile.upcoming_bytes;
    HWY_UNROLL(2)
    for (int group = 0; group < kKind.groups; ++group) {
      Ints dots[kRows][kTileVectors];
      dot_group<kKind>(step, input, group, dots);
      HWY_UNROLL(8)
      for (int row = 0; row < kRows; ++row) {
        HWY_UNROLL(4)
        for (int v = 0; v < kTileVectors; ++v) {
          sums[row][v] = add_group<kKind>(dots[row][v], step.scaling(group, v), input.scale(row),
                                          input.sum<kKind>(group, row), sums[row][v]);
        }
      }
    }
    step.strips += kTileStrips;
  }
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(4)
    for (int v = 0; v < kTileVectors; ++v) {
      store(sums[row][v], tile.sums + row * kSumStride + v * kLanes);
    }
  }
}

using TilesByRows = std::array<void (*)(const IntegerTile&), kIntegerTileRows>;

template <DotKind kKind>
inline constexpr TilesByRows kTilesOf = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return TilesByRows{multiply_integer_tile<kKind, kIndex + 1>...};
}(std::make_integer_sequence<int, kIntegerTileRows>());

HWY_NOINLINE inline void multiply_unpacked(const IntegerProduct& product, Unpacker unpacker,
                                           const TilesByRows& tiles) {
  auto* slab = static_cast<UnpackedStep*>(product.tile);
  const auto rows = static_cast<int>(product.rows.size());
  const auto step_bytes = static_cast<int>(ceil_div<int64_t>(product.strip_bytes, product.steps));
  const int share = ceil_div(step_bytes, ceil_div(rows, kIntegerTileRows));
  for (int strip = 0; strip < product.strips; strip += kTileStrips) {
    const std::byte* weights = product.weights + strip * product.strip_bytes;
    for (int first = 0; first < product.steps; first += kSlabSteps) {
      const int steps = std::min(kSlabSteps, product.steps - first);
      for (int i = 0; i < kTileStrips; ++i) {
        unpacker(weights + i * product.strip_bytes, first, steps, slab + i, kTileStrips);
      }
      const int64_t next = first + steps < product.steps ? int64_t{first + steps} * step_bytes
                                                         : kTileStrips * product.strip_bytes;
      IntegerTile tile{slab,
                       first,
                       steps,
                       product.rows.data(),
                       product.sums + strip * kStripWidth,
                       weights + next,
                       share,
                       product.strip_bytes};
      for (int left = rows; left > 0; left -= kIntegerTileRows) {
        tiles[std::min(left, kIntegerTileRows) - 1](tile);
        tile.rows += kIntegerTileRows;
        tile.sums += kIntegerTileRows * kSumStride;
        tile.upcoming += steps * share;
      }
    }
  }
}

template <Format kFormat>
void multiply_integers(const IntegerProduct& product) {
  if (product.rows.size() > 1) {
    return multiply_unpacked(product, unpack<kFormat>, kTilesOf<PackedStep<kFormat>::kKind>);
  }
  for (int strip = 0; strip < product.strips; strip += kStreams) {
    multiply_row<kFormat>(product.weights + strip * product.strip_bytes, product.strip_bytes,
                          std::min(kStreams, product.strips - strip), product.steps,
                          product.rows.front(), product.sums + strip * kStripWidth);
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
