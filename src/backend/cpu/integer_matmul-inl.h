// Integer products. One row takes its weights straight from their packed form. More rows share the
// unpacking of a slab of them, and then tiles that depend only on the DotKind.

namespace strait::cpu::HWY_NAMESPACE {

// Adds a step's products to what its block's scale and offset will multiply.
template <class Step>
HWY_INLINE void add_packed_step(const Step& step, const InputStep& input,
                                Scaling (&totals)[kStripVectors]) {
  constexpr DotKind kKind = Step::kKind;
  HWY_UNROLL(2)
  for (int group = 0; group < kKind.groups; ++group) {
    Ints dots[1][kStripVectors];
    dot_group<kKind>(step, input, group, dots);
    const Vector input_sum = input.sum<kKind>(group, 0);
    HWY_UNROLL(4)
    for (int v = 0; v < kStripVectors; ++v) {
      const Vector dot = as_floats(dots[0][v]);
      const Vector product = Step::kZero == 0 ? hn::Mul(dot, input.scale(0))
                                              : hn::MulSub(dot, input.scale(0),
                                                           hn::Mul(input_sum, splat(Step::kZero)));
      Scaling& total = totals[v];
      if constexpr (Step::kLayout.group > 0) {
        const Scaling factors = step.of_group(group, v);
        total = {hn::MulAdd(product, factors.scale, total.scale),
                 hn::MulAdd(input_sum, factors.offset, total.offset)};
      } else if constexpr (Step::kLayout.block > kStepTerms) {
        total = {hn::Add(product, total.scale), hn::Add(input_sum, total.offset)};
      } else {
        total = {product, input_sum};
      }
    }
  }
}

// A block of each strip in turn.
template <Format kFormat>
HWY_NOINLINE void multiply_row(Streams streams, int steps, Int8Row row, float* HWY_RESTRICT sums) {
  using Step = PackedStep<kFormat>;
  constexpr Layout kLayout = Step::kLayout;
  constexpr int kBlockSteps = kLayout.block > 0 ? kLayout.block / kStepTerms : 8;
  constexpr int kBlockBytes = Step::kPlaces.step_at(kBlockSteps) - Step::kPlaces.step_at(0);
  constexpr int kLead = kBlockBytes + kPackedLead;
  for (int first = 0; first < steps; first += kBlockSteps) {
    const int end = kLayout.block > 0 ? first + kBlockSteps : std::min(steps, first + kBlockSteps);
    StreamPrefetcher<ceil_div(kBlockBytes, kBlockSteps)> prefetcher(
        streams, Step::kPlaces.step_at(first) + kLead);
    float* target = sums;
    HWY_UNROLL(1)
    for (int strip = 0; strip < streams.count; ++strip) {
      Scaling totals[kStripVectors] = {};
      Step step(streams[strip], first);
      HWY_UNROLL(1)
      for (InputStep input{&row, first}; input.step < end; ++input.step, step.advance()) {
        prefetcher.advance();
        add_packed_step(step, input, totals);
      }
      HWY_UNROLL(4)
      for (int v = 0; v < kStripVectors; ++v, target += kLanes) {
        const Scaling block = step.of_block(v);
        const Vector sum = hn::MulAdd(totals[v].scale, block.scale, load(target));
        store(kLayout.offsets == Offsets::kNone ? sum
                                                : hn::MulAdd(totals[v].offset, block.offset, sum),
              target);
      }
    }
  }
}

using RowKernel = void (*)(Streams, int steps, Int8Row, float* sums);

HWY_NOINLINE inline void multiply_packed(const IntegerProduct& product, RowKernel kernel) {
  std::fill_n(product.sums, product.strips.count * kStripWidth, 0.0F);
  for (int first = 0; first < product.strips.count; first += kStreams) {
    kernel({product.strips, first}, product.steps(), product.rows.front(),
           product.sums + first * kStripWidth);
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
  std::array<const std::byte*, kTileStrips> upcoming;
  int upcoming_bytes;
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
  int upcoming = 0;
  const int64_t end = tile.first_step + tile.steps;
  for (InputStep input{rows, tile.first_step}; input.step < end; ++input.step) {
    for (int i = 0; i < tile.upcoming_bytes; i += kLineBytes) {
      HWY_UNROLL(2)
      for (int strip = 0; strip < kTileStrips; ++strip) {
        hwy::Prefetch(tile.upcoming[strip] + upcoming + i);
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
          const Scaling weights = step.scaling(group, v);
          Vector& sum = sums[row][v];
          if (!kKind.is_signed) sum = hn::MulAdd(weights.offset, input.sum<kKind>(group, row), sum);
          sum = hn::MulAdd(as_floats(dots[row][v]), hn::Mul(weights.scale, input.scale(row)), sum);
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
  const int depth = product.steps();
  const auto step_bytes =
      static_cast<int>(ceil_div<int64_t>(product.strips.matrix.strip_bytes(), depth));
  const int share = ceil_div(step_bytes, ceil_div(rows, kIntegerTileRows));
  for (int strip = 0; strip < product.strips.count; strip += kTileStrips) {
    for (int first = 0; first < depth; first += kSlabSteps) {
      const int steps = std::min(kSlabSteps, depth - first);
      IntegerTile tile{slab, first, steps, product.rows.data(), product.sums + strip * kStripWidth,
                       {},   share};
      for (int i = 0; i < kTileStrips; ++i) {
        const std::byte* weights = product.strips[strip + i];
        unpacker(weights, first, steps, slab + i, kTileStrips);
        tile.upcoming[i] = first + steps < depth ? weights + (first + steps) * step_bytes
                                                 : product.strips[strip + kTileStrips + i];
      }
      for (int left = rows; left > 0; left -= kIntegerTileRows) {
        tiles[std::min(left, kIntegerTileRows) - 1](tile);
        tile.rows += kIntegerTileRows;
        tile.sums += kIntegerTileRows * kSumStride;
        for (const std::byte*& upcoming : tile.upcoming) upcoming += steps * share;
      }
    }
  }
}

template <Format kFormat>
void multiply_integers(const IntegerProduct& product) {
  if (product.rows.size() > 1) {
    return multiply_unpacked(product, unpack<kFormat>, kTilesOf<PackedStep<kFormat>::kKind>);
  }
  multiply_packed(product, multiply_row<kFormat>);
}

}  // namespace strait::cpu::HWY_NAMESPACE
