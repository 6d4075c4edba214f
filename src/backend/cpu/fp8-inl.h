// FP8 times staged operands. The codes become F16 or BF16 in a buffer, which is then multiplied as
// such weights are: x86 widens F16 twice as fast from memory as from a register.

namespace strait::cpu::HWY_NAMESPACE {

// Widens a line of a strip: see fp8_index().
HWY_INLINE void widen_fp8_line(const std::byte* line, F16* HWY_RESTRICT target) {
  constexpr hn::Repartition<int16_t, Floats> kWords;
  auto* halves = reinterpret_cast<int16_t*>(target);
  HWY_UNROLL(4)
  for (int i = 0; i < kQuadBytes / 2; i += 2 * kLanes) {
    const auto pairs = hn::LoadU(kWords, reinterpret_cast<const int16_t*>(line) + i);
    hn::Store(fp8_as_f16(kWords, hn::ShiftRight<1>(hn::ShiftLeft<8>(pairs))), kWords, halves + i);
    hn::Store(fp8_as_f16(kWords, hn::ShiftRight<1>(pairs)), kWords, halves + kQuadBytes / 2 + i);
  }
}

// The same numbers, as pairs.
HWY_INLINE void widen_fp8_line(const std::byte* line, BF16* HWY_RESTRICT target) {
  HWY_ALIGN F16 halves[kQuadBytes];
  widen_fp8_line(line, halves);
  constexpr hn::RebindToUnsigned<Floats> kWords;
  HWY_UNROLL(2)
  for (int first = 0; first < kQuadBytes; first += 2 * kStripWidth) {
    for (int row = 0; row < kStripWidth; row += kLanes) {
      const auto even = hn::BitCast(kWords, load(halves + first + row));
      const auto odd = hn::BitCast(kWords, load(halves + first + kStripWidth + row));
      hn::Store(hn::BitCast(Pairs(), hn::Or(hn::ShiftRight<16>(even), odd)), Pairs(),
                target + first + 2 * row);
    }
  }
}

// What the tiles take FP8 as, under activations of type T: BF16 if it has dot products.
template <class T>
using WidenedFp8 =
    std::conditional_t<std::is_same_v<typename LayoutFor<T, BF16>::Operand, BF16>, BF16, F16>;

// The terms that are summed before they are scaled: a block, for the format that has them.
inline constexpr int kFp8Terms = layout_of(Format::kFp8Block).block;
inline constexpr int kFp8Bytes = kFp8Terms * kStripWidth;

inline constexpr int kFp8LinesAtOnce = 4;
using Fp8Prefetcher = StreamPrefetcher<kFp8LinesAtOnce * kQuadBytes>;

HWY_INLINE Vector fp8_scales(const std::byte* block, int row) {
  return hn::Mul(load(reinterpret_cast<const float*>(block) + row), splat(kFp8Shortfall));
}

// One row times kFp8Terms widened terms of a strip. Meanwhile it widens the codes that come next,
// which keeps all the vector units busy, and no load waits for a store.
HWY_INLINE void add_fp8_block(const F16* halves, const float* x, const std::byte* scales,
                              const std::byte* next_codes, F16* next_halves,
                              Fp8Prefetcher& prefetcher, float* out) {
  Vector sums[4][kStripVectors];
  HWY_UNROLL(16)
  for (int i = 0; i < 4 * kStripVectors; ++i) sums[i / kStripVectors][i % kStripVectors] = zeros();
  HWY_UNROLL(1)
  for (int64_t first = 0; first < kFp8Bytes;) {
    prefetcher.advance();
    HWY_UNROLL(4)
    for (int line = 0; line < kFp8LinesAtOnce; ++line, first += kQuadBytes, x += 4) {
      widen_fp8_line(next_codes + first, next_halves + first);
      HWY_UNROLL(4)
      for (int term = 0; term < 4; ++term) {
        HWY_UNROLL(4)
        for (int v = 0; v < kStripVectors; ++v) {
          const Vector weights = load(halves + first + term * kStripWidth + v * kLanes);
          sums[term][v] = hn::MulAdd(weights, splat(x[term]), sums[term][v]);
        }
      }
    }
  }
  HWY_UNROLL(4)
  for (int v = 0; v < kStripVectors; ++v, out += kLanes) {
    const Vector sum = hn::Add(hn::Add(sums[0][v], sums[1][v]), hn::Add(sums[2][v], sums[3][v]));
    store(hn::MulAdd(sum, fp8_scales(scales, v * kLanes), load(out)), out);
  }
}

// One staged row, whose terms are whole blocks, times these strips.
HWY_NOINLINE inline void multiply_fp8_row(const Strips& strips, const float* operands, float* sums,
                                          float* buffer) {
  const CodedStrip places{layout_of(strips.matrix.format)};
  const int blocks = strips.matrix.depth / kFp8Terms;
  const int64_t first_codes = places.step_at(0);
  const int64_t code_stride = places.step_at(kFp8Terms / kStepTerms) - first_codes;
  const int64_t scale_stride = places.block_at(kFp8Terms / kStepTerms);
  auto* halves = reinterpret_cast<F16*>(buffer);
  F16* next_halves = halves + kFp8Bytes;
  std::fill_n(sums, strips.count * kStripWidth, 0.0F);
  for (int first = 0; first < strips.count; first += kPanelStrips) {
    const Streams streams{strips[first], strips[first + 1]};
    for (int i = 0; i < kFp8Bytes; i += kQuadBytes)
      widen_fp8_line(streams[0] + first_codes + i, halves + i);
    for (int block = 0; block < blocks; ++block) {
      const int64_t codes = first_codes + block * code_stride;
      const int term = block * kFp8Terms;
      const float* x = operands + term / kBlockDepth * kOperandStride + term % kBlockDepth;
      constexpr int kLead = 2048;  // bytes past the block that comes next
      Fp8Prefetcher prefetcher(streams, codes + code_stride + kLead);
      for (int i = 0; i < kPanelStrips; ++i) {
        // After the last block nothing comes, and some other is widened in vain.
        const std::byte* next = i + 1 < kPanelStrips
                                    ? streams[i + 1] + codes
                                    : streams[0] + codes + (block + 1 < blocks ? code_stride : 0);
        add_fp8_block(halves, x, streams[i] + block * scale_stride, next, next_halves, prefetcher,
                      sums + (first + i) * kStripWidth);
        std::swap(halves, next_halves);
      }
    }
  }
}

// A panel times any number of rows.
template <class Half>
void multiply_fp8(Format format, int first_term, const Tile& tile, int rows, float* buffer) {
  using Layout = LayoutFor<BF16, Half>;
  constexpr int kSums = kBlockRows * kPanelWidth;
  static_assert(kSums * sizeof(float) + kPanelStrips * kFp8Bytes * sizeof(Half) <=
                kWeightTileFloats * sizeof(float));
  auto* halves = reinterpret_cast<Half*>(buffer + kSums);
  const CodedStrip places{layout_of(format)};
  const auto* panel = static_cast<const std::byte*>(tile.weights);
  for (int term = 0; term < tile.depth; term += kFp8Terms) {
    const int step = (first_term + term) / kStepTerms;
    const int depth = std::min(kFp8Terms, tile.depth - term);
    const std::byte* codes = panel + places.step_at(step);
    for (int first = 0; first < depth * kStripWidth; first += kQuadBytes) {
      HWY_UNROLL(2)
      for (int strip = 0; strip < kPanelStrips; ++strip) {
        const std::byte* line = codes + strip * tile.strip_bytes + first;
        hwy::Prefetch(line + 2 * kFp8Bytes);
        widen_fp8_line(line, halves + strip * kFp8Bytes + first);
      }
    }
    multiply_rows<Layout>({.weights = halves,
                           .strip_bytes = kFp8Bytes * sizeof(Half),
                           .term_bytes = kStripWidth * sizeof(Half),
                           .depth = depth,
                           .operands = static_cast<const Layout::Operand*>(tile.operands) + term,
                           .sums = buffer,
                           .sum_stride = kPanelWidth},
                          rows);
    const std::byte* block = panel + places.block_at(step);
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Vector scale =
          fp8_scales(block + column / kStripWidth * tile.strip_bytes, column % kStripWidth);
      for (int row = 0; row < rows; ++row) {
        float* sums = tile.sums + row * tile.sum_stride + column;
        const Vector before = tile.resume || term > 0 ? load(sums) : zeros();
        store(hn::MulAdd(load(buffer + row * kPanelWidth + column), scale, before), sums);
      }
    }
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
