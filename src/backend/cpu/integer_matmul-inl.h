// Integer products. One or two rows take their weights straight from the packed form. More rows
// share the unpacking of a slab of them, and then tiles that depend only on the DotKind.

namespace strait::cpu::HWY_NAMESPACE {

// Adds a step's products to what its block's scale and offset will multiply.
template <class Step, int kRows>
HWY_INLINE void add_packed_step(const Step& step, const InputStep& input,
                                Scaling (&totals)[kRows][kStripVectors]) {
  constexpr DotKind kKind = Step::kKind;
  HWY_UNROLL(2)
  for (int group = 0; group < kKind.groups; ++group) {
    Ints dots[kRows][kStripVectors];
    dot_group<kKind>(step, input, group, dots);
    HWY_UNROLL(2)
    for (int row = 0; row < kRows; ++row) {
      const Vector input_sum = input.sum<kKind>(group, row);
      HWY_UNROLL(4)
      for (int v = 0; v < kStripVectors; ++v) {
        const Vector dot = as_floats(dots[row][v]);
        const Vector product =
            Step::kZero == 0
                ? hn::Mul(dot, input.scale(group, row))
                : hn::MulSub(dot, input.scale(group, row), hn::Mul(input_sum, splat(Step::kZero)));
        Scaling& total = totals[row][v];
        if constexpr (Step::kLayout.group > 0) {
          const Scaling factors = step.of_group(group, v);
          total = {hn::MulAdd(product, factors.scale, total.scale),
                   hn::MulAdd(input_sum, factors.offset, total.offset)};
        } else if (Step::kLayout.block > kStepTerms || group > 0) {
          total = {hn::Add(product, total.scale), hn::Add(input_sum, total.offset)};
        } else {
          total = {product, input_sum};
        }
      }
    }
  }
}

template <class Step>
  requires(kSumsPairs && Step::kLayout.bits == 2)
HWY_INLINE void add_packed_step(const Step& step, const InputStep& input,
                                Scaling (&totals)[1][kStripVectors]) {
  const typename Step::Quadrupled weights{step};
  Ints dots[2][1][kStripVectors];
  HWY_UNROLL(2)
  for (int group = 0; group < 2; ++group) {
    dot_group<Step::kKind>(weights, input, group, dots[group]);
    HWY_UNROLL(2)
    for (int v = 0; v < kStripVectors; ++v) {
      Vector& offset = totals[0][v].offset;
      offset = hn::MulAdd(weights.group_offset(group, v), input.sum<Step::kKind>(group, 0), offset);
    }
  }
  HWY_UNROLL(2)
  for (int v = 0; v < kStripVectors; ++v) {
    Vector& scale = totals[0][v].scale;
    scale = hn::MulAdd(as_floats(hn::Add(dots[0][0][v], dots[1][0][v])),
                       hn::Mul(input.scale(0, 0), splat(0.25F)), scale);
  }
}

// A block of each strip in turn.
template <Format kFormat, int kRows>
HWY_NOINLINE void multiply_streams(Streams streams, int steps, const Int8Row* HWY_RESTRICT rows,
                                   float* HWY_RESTRICT sums) {
  using Step = PackedStep<kFormat>;
  constexpr Layout kLayout = Step::kLayout;
  constexpr int kBlockSteps = kLayout.block > 0 ? kLayout.block / kStepTerms : 8;
  constexpr int kBlockBytes = Step::kPlaces.step_at(kBlockSteps) - Step::kPlaces.step_at(0);
  constexpr int kLead = kBlockBytes + kPackedLead;
  for (int first = 0; first < steps; first += kBlockSteps) {
    const int end = kLayout.block > 0 ? first + kBlockSteps : std::min(steps, first + kBlockSteps);
    StreamPrefetcher<ceil_div(kBlockBytes, kBlockSteps)> prefetcher(
        streams, Step::kPlaces.step_at(first) + kLead);
    HWY_UNROLL(1)
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      Scaling totals[kRows][kStripVectors];
      Step step(streams[strip], first);
      HWY_UNROLL(1)
      for (InputStep input{rows, first}; input.step < end; ++input.step, step.advance()) {
        prefetcher.advance();
        add_packed_step(step, input, totals);
      }
      HWY_UNROLL(4)
      for (int v = 0; v < kStripVectors; ++v) {
        const Scaling block = step.of_block(v);
        HWY_UNROLL(2)
        for (int row = 0; row < kRows; ++row) {
          float* target = sums + int64_t{strip} * kStripWidth + (row * kSumStride + v * kLanes);
          Vector sum = hn::MulAdd(totals[row][v].scale, block.scale, load(target));
          if (kLayout.offsets != Offsets::kNone)
            sum = hn::MulAdd(totals[row][v].offset, block.offset, sum);
          store(sum, target);
        }
      }
    }
  }
}

using StreamKernel = void (*)(Streams, int steps, const Int8Row* rows, float* sums);

HWY_NOINLINE inline void multiply_packed(const IntegerProduct& product, StreamKernel kernel) {
  for (size_t row = 0; row < product.rows.size(); ++row) {
    std::fill_n(product.sums + row * kSumStride, product.strips.count * kStripWidth, 0.0F);
  }
  for (int first = 0; first < product.strips.count; first += kPanelStrips) {
    kernel({product.strips[first], product.strips[first + 1]}, product.steps(), product.rows.data(),
           product.sums + first * kStripWidth);
  }
}

inline constexpr int kIntegerTileRows = kLanes == 16 ? 5 : 4;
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
    // The groups of a step share either the weights' scale or the input's, which then comes last.
    Vector scaled[kRows][kTileVectors];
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
          if (kKind.zero == Zero::kOffset)
            sum = hn::MulAdd(weights.offset, input.sum<kKind>(group, row), sum);
          const Vector own = kKind.halves_input ? input.scale(group, row) : weights.scale;
          const Vector shared = kKind.halves_input ? weights.scale : input.scale(0, row);
          const Vector dot = as_floats(dots[row][v]);
          scaled[row][v] = group == 0 ? hn::Mul(dot, own) : hn::MulAdd(dot, own, scaled[row][v]);
          if (group + 1 == kKind.groups) sum = hn::MulAdd(scaled[row][v], shared, sum);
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

// Two tiles share what is left, since a low one waits on its own sums.
constexpr int next_tile_rows(int left) {
  if (left >= 2 * kIntegerTileRows) return kIntegerTileRows;
  return left > kIntegerTileRows ? left / 2 : left;
}

HWY_NOINLINE inline void multiply_unpacked(const IntegerProduct& product, Unpacker unpacker,
                                           const TilesByRows& tiles) {
  auto* slab = static_cast<UnpackedStep*>(product.tile);
  const auto rows = static_cast<int>(product.rows.size());
  const int depth = product.steps();
  const auto step_bytes =
      static_cast<int>(ceil_div<int64_t>(product.strips.matrix.strip_bytes(), depth));
  // Unpacking takes as long as two rows do. It prefetches its share, so that memory never rests.
  constexpr int kUnpackingRows = 2;
  const int row_share = ceil_div(step_bytes, rows + kUnpackingRows);
  for (int strip = 0; strip < product.strips.count; strip += kTileStrips) {
    for (int first = 0; first < depth; first += kSlabSteps) {
      const int steps = std::min(kSlabSteps, depth - first);
      IntegerTile tile{slab, first, steps, product.rows.data(), product.sums + strip * kStripWidth};
      for (int i = 0; i < kTileStrips; ++i) {
        const std::byte* weights = product.strips[strip + i];
        const std::byte* next = weights + (first + steps) * step_bytes + kPackedLead;
        tile.upcoming[i] = unpacker(weights, first, steps, slab + i, kTileStrips, next,
                                    kUnpackingRows * row_share);
      }
      for (int left = rows, count = 0; left > 0; left -= count) {
        count = next_tile_rows(left);
        tile.upcoming_bytes = count * row_share;
        tiles[count - 1](tile);
        tile.rows += count;
        tile.sums += count * kSumStride;
        for (const std::byte*& upcoming : tile.upcoming) upcoming += steps * tile.upcoming_bytes;
      }
    }
  }
}

// A tile's dot products alone, on 4-bit weights that never leave the L1 cache.
inline int64_t repeat_dots(int repeats) {
  UnpackedStep weights[kTileStrips] = {};
  int8_t codes[kIntegerTileRows][kStepTerms] = {};
  Int8Row rows[kIntegerTileRows];
  for (int row = 0; row < kIntegerTileRows; ++row) rows[row].codes = codes[row];
  for (int repeat = 0; repeat < repeats; ++repeat) {
    Ints dots[kIntegerTileRows][kTileVectors];
    asm volatile("" : "+m"(weights), "+m"(codes));
    dot_group<dot_kind(kStepTerms, 15)>(TileStep{weights}, InputStep{rows, 0}, 0, dots);
    asm volatile("" : : "m"(dots));
  }
  return int64_t{2} * repeats * kIntegerTileRows * kTileStrips * kStripWidth * kStepTerms;
}

template <Format kFormat>
void multiply_integers(const IntegerProduct& product) {
  if (product.rows.size() == 1) return multiply_packed(product, multiply_streams<kFormat, 1>);
  if (product.rows.size() == 2) return multiply_packed(product, multiply_streams<kFormat, 2>);
  multiply_unpacked(product, unpack<kFormat>, kTilesOf<PackedStep<kFormat>::kTileKind>);
}

}  // namespace strait::cpu::HWY_NAMESPACE
