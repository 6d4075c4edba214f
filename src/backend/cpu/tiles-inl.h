// The one inner loop of every matrix product, attention's included: a few rows of operands times
// one panel, summed in registers. Each sum takes its terms in order, however many rows share the
// tile, so a row's result does not depend on its batch.
//
// A layout is a policy with:
//   Element, Operand   what a panel stores, and what the rows are staged as
//   kTerms             the terms that one step takes
//   accumulate()       one step, on kVectors vectors of columns

namespace strait::cpu::HWY_NAMESPACE {

inline constexpr int kRegisters = HWY_TARGET == HWY_AVX2 ? 16 : 32;
inline constexpr int kTileRows = kLanes == 16 ? 8 : 6;

template <int kRows, int kVectors>
HWY_INLINE void multiply_add(const Vector (&weights)[kVectors], const float* x,
                             Vector (&sums)[kRows][kVectors]) {
  HWY_UNROLL(8)
  for (int row = 0; row < kRows; ++row) {
    const Vector operand = splat(x[row * kOperandStride]);
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = hn::MulAdd(weights[v], operand, sums[row][v]);
#if HWY_TARGET == HWY_AVX2
      // Keeps each sum in its register. Left alone, GCC moves them about and spills some.
      asm("" : "+x"(sums[row][v].raw));
#endif
    }
  }
}

// Where a step's weights are. Vectors go through the columns of one strip, then of the next.
template <class Element, int kTerms>
struct StepWeights {
  const Element* first;
  int64_t strip_stride;

  HWY_INLINE const Element* operator[](int vector) const {
    const int column = vector * kLanes;
    return first + column / kStripWidth * strip_stride + column % kStripWidth * kTerms;
  }
};

// F16 or F32, one term at a time.
template <class W>
struct PlainLayout {
  using Element = W;
  using Operand = float;
  static constexpr int kTerms = 1;

  template <int kRows, int kVectors>
  static HWY_INLINE void accumulate(StepWeights<W, kTerms> step, const float* x,
                                    Vector (&sums)[kRows][kVectors]) {
    Vector weights[kVectors];
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) weights[v] = load(step[v]);
    multiply_add(weights, x, sums);
  }
};

using Pairs = hn::Repartition<BF16, Floats>;

// Pairs of BF16, widened in registers by a shift and a mask.
struct WidenedPairLayout {
  using Element = BF16;
  using Operand = float;
  static constexpr int kTerms = 2;

  template <int kRows, int kVectors>
  static HWY_INLINE void accumulate(StepWeights<BF16, kTerms> step, const float* x,
                                    Vector (&sums)[kRows][kVectors]) {
    Vector weights[kVectors];
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = hn::PromoteEvenTo(kFloats, hn::LoadU(Pairs(), step[v]));
    }
    multiply_add(weights, x, sums);
    // Loads the pairs again: AVX2 has no register left to keep them in.
    asm("" : "+r"(step.first));
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) {
      weights[v] = hn::PromoteOddTo(kFloats, hn::LoadU(Pairs(), step[v]));
    }
    multiply_add(weights, x + 1, sums);
  }
};

#if HWY_NATIVE_DOT_BF16 && HWY_ARCH_X86
// Pairs of BF16 times pairs of BF16, in one instruction.
struct DotPairLayout {
  using Element = BF16;
  using Operand = BF16;
  static constexpr int kTerms = 2;

  template <int kRows, int kVectors>
  static HWY_INLINE void accumulate(StepWeights<BF16, kTerms> step, const BF16* x,
                                    Vector (&sums)[kRows][kVectors]) {
    hn::Vec<Pairs> weights[kVectors];
    HWY_UNROLL(16)
    for (int v = 0; v < kVectors; ++v) weights[v] = hn::LoadU(Pairs(), step[v]);
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      float pair = 0;
      std::memcpy(&pair, x + row * kOperandStride, sizeof(pair));
      const auto operand = hn::BitCast(Pairs(), splat(pair));
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) {
        Vector unused = zeros();  // only emulations use a second sum
        sums[row][v] =
            hn::ReorderWidenMulAccumulate(kFloats, weights[v], operand, sums[row][v], unused);
      }
    }
  }
};
using Bf16Layout = DotPairLayout;
#else
using Bf16Layout = WidenedPairLayout;
#endif
inline constexpr bool kHasBf16Dots = !std::is_same_v<Bf16Layout, WidenedPairLayout>;

// sums[row][column] = (or +=) the sum over terms of operands[row][term] * weights[column][term].
struct Tile {
  const void* weights;
  int64_t strip_bytes;  // from one strip to the next
  int term_bytes;       // from one term to the next, on average
  int depth;            // terms; whole steps, and at most kBlockDepth
  const void* operands;
  float* sums;
  int sum_stride;
  bool resume;       // adds to the sums instead of replacing them
  int64_t upcoming;  // how many bytes past its weights lie those that are worth prefetching
};

// The vectors of columns that one pass over the terms has registers for.
constexpr int pass_vectors(int rows) {
  int vectors = kPanelWidth / kLanes;
  while ((rows + 1) * vectors + 2 > kRegisters) vectors /= 2;
  return vectors;
}

// Each step prefetches `prefetch_stride` bytes further than the last.
template <class Layout, int kRows, int kVectors = pass_vectors(kRows)>
void multiply_tile(const Tile& tile, int prefetch_stride) {
  using Element = Layout::Element;
  constexpr int kStrips = kVectors * kLanes / kStripWidth;
  const int64_t strip_stride = tile.strip_bytes / int64_t{sizeof(Element)};
  const int64_t pitch = tile.term_bytes * Layout::kTerms / sizeof(Element);
  const int64_t sum_stride = tile.sum_stride;
  for (int strip = 0; strip < kPanelStrips; strip += kStrips) {
    float* const target = tile.sums + strip * kStripWidth;
    Vector sums[kRows][kVectors];
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(16)
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = tile.resume ? load(target + row * sum_stride + v * kLanes) : zeros();
      }
    }
    if constexpr (kRows == kTileRows) {  // the next tile cannot start without its sums
      for (int row = kRows; row < 2 * kRows; ++row)
        prefetch(target + row * sum_stride, kVectors * kLanes);
    }
    const Element* weights = static_cast<const Element*>(tile.weights) + strip * strip_stride;
    const auto* upcoming = reinterpret_cast<const std::byte*>(weights) + tile.upcoming;
    const auto* x = static_cast<const Layout::Operand*>(tile.operands);
    for (const auto* end = x + tile.depth; x < end; x += Layout::kTerms) {
      HWY_UNROLL(4)
      for (int i = 0; i < kStrips; ++i)
        hwy::Prefetch(upcoming + i * strip_stride * int64_t{sizeof(Element)});
      Layout::accumulate({weights, strip_stride}, x, sums);
      weights += pitch;
      upcoming += prefetch_stride;
    }
    HWY_UNROLL(8)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(16)
      for (int v = 0; v < kVectors; ++v)
        store(sums[row][v], target + row * sum_stride + v * kLanes);
    }
  }
}

// Any number of rows. Their tiles share the prefetching between them, so that memory stays busy
// while later tiles work on a panel that is already in the cache.
template <class Layout>
void multiply_rows(Tile tile, int rows) {
  static constexpr auto kByRows = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{multiply_tile<Layout, kIndex + 1>...};
  }(std::make_integer_sequence<int, kTileRows>());
  const int step_bytes = tile.term_bytes * Layout::kTerms;
  const int stride = ceil_div(step_bytes, ceil_div(rows, kTileRows));
  for (int left = rows; left > 0; left -= kTileRows) {
    const int count = std::min(left, kTileRows);
    kByRows[count - 1](tile, stride);
    tile.operands = static_cast<const Layout::Operand*>(tile.operands) + count * kOperandStride;
    tile.sums += count * tile.sum_stride;
    tile.upcoming += tile.depth / Layout::kTerms * stride;
  }
}

// The layout of weights of type W under activations of type T.
template <class T, class W>
using LayoutFor =
    std::conditional_t<!std::is_same_v<W, BF16>, PlainLayout<W>,
                       std::conditional_t<std::is_same_v<T, BF16>, Bf16Layout, WidenedPairLayout>>;

// Stages the terms of one row, padded to a pair, in blocks of kBlockDepth that lie `rows` rows of
// operands apart.
template <class Layout, class T>
void stage_row(const T* x, int terms, int rows, int row, void* operands) {
  using Operand = Layout::Operand;
  Operand* target = static_cast<Operand*>(operands) + row * kOperandStride;
  for (int first = 0; first < terms; first += kBlockDepth, target += rows * kOperandStride) {
    const int count = std::min(kBlockDepth, terms - first);
    convert(x + first, count, target);
    if (count % 2 != 0) target[count] = hwy::ConvertScalarTo<Operand>(0.0F);
  }
}

// A layout's functions, so that the loops around them need not be compiled for each layout.
template <class T>
struct Multiplier {
  void (*stage)(const T* x, int terms, int rows, int row, void* operands);
  void (*multiply)(Tile tile, int rows);
  int operand_bytes;

  template <class Layout>
  static constexpr Multiplier of() {
    return {stage_row<Layout, T>, multiply_rows<Layout>, sizeof(typename Layout::Operand)};
  }

  static Multiplier of(DType weights);
};

template <class T>
Multiplier<T> Multiplier<T>::of(DType weights) {
  if (weights == DType::kBF16) return of<LayoutFor<T, BF16>>();
  return weights == DType::kF16 ? of<LayoutFor<T, F16>>() : of<LayoutFor<T, float>>();
}

// Only kernels.cc compiles the tiles.
extern template struct Multiplier<BF16>;
extern template struct Multiplier<float>;

}  // namespace strait::cpu::HWY_NAMESPACE
