// How a product or a look-up reads a quantised matrix. Integer codes have kernels of their own, in
// integer_kernels.cc. FP8 is one more layout of the float tiles.

namespace strait::cpu::HWY_NAMESPACE {

// Pairs of FP8, widened in registers. The sums lack a factor of kFp8Shortfall.
struct Fp8PairLayout {
  using Element = Fp8;
  using Operand = float;
  static constexpr int kTerms = 2;

  template <int kRows, int kVectors>
  static HWY_INLINE void accumulate(StepWeights<Fp8, kTerms> step, const float* x,
                                    Vector (&sums)[kRows][kVectors]) {
    HWY_UNROLL(2)
    for (int term = 0; term < kTerms; ++term) {
      Vector weights[kVectors];
      HWY_UNROLL(16)
      for (int v = 0; v < kVectors; ++v) {
        const auto pairs = hn::LoadU(Fp8Words(), reinterpret_cast<const int16_t*>(step[v]));
        weights[v] = widen_fp8(hn::ShiftRight<1>(term == 0 ? hn::ShiftLeft<8>(pairs) : pairs));
      }
      multiply_add(weights, x + term, sums);
      // Loads the pairs again: AVX2 has no register left to keep them in.
      asm("" : "+r"(step.first));
    }
  }
};

// The scales of a strip's rows, at this step.
inline const float* fp8_scales(const CodedStrip& places, const std::byte* strip, int step) {
  return reinterpret_cast<const float*>(strip + places.block_at(step));
}

// Each block of terms is summed in `buffer`, and then scaled.
inline void multiply_fp8(Format format, int first_term, const Tile& tile, int rows, float* buffer) {
  const CodedStrip places{layout_of(format)};
  const auto* strips = static_cast<const std::byte*>(tile.weights);
  const int block = places.layout.block > 0 ? places.layout.block : kBlockDepth;
  for (int term = 0; term < tile.depth; term += block) {
    const int step = (first_term + term) / kStepTerms;
    Tile part = tile;
    part.weights = strips + places.step_at(step);
    part.depth = std::min(block, tile.depth - term);
    part.operands = static_cast<const float*>(tile.operands) + term;
    part.sums = buffer;
    part.sum_stride = tile.columns;
    part.resume = false;
    multiply_rows<Fp8PairLayout>(part, rows);
    for (int column = 0; column < tile.columns; column += kLanes) {
      const std::byte* strip = strips + column / kStripWidth * tile.strip_bytes;
      const Vector scale = hn::Mul(load(fp8_scales(places, strip, step) + column % kStripWidth),
                                   splat(kFp8Shortfall));
      for (int row = 0; row < rows; ++row) {
        float* sums = tile.sums + row * tile.sum_stride + column;
        const Vector before = tile.resume || term > 0 ? load(sums) : zeros();
        store(hn::MulAdd(load(buffer + row * tile.columns + column), scale, before), sums);
      }
    }
  }
}

// Integer codes under f32 activations, which are never rounded.
inline void multiply_dequantised(Format format, int first_term, const Tile& tile, int rows,
                                 float* buffer) {
  constexpr int kStripFloats = kStripWidth * kBlockDepth;
  const auto* strip = static_cast<const std::byte*>(tile.weights);
  for (int column = 0; column < tile.columns; column += kPanelWidth) {
    for (int i = 0; i < kPanelWidth / kStripWidth; ++i, strip += tile.strip_bytes) {
      integer_kernels(format).dequantise(strip, first_term / kStepTerms,
                                         ceil_div(tile.depth, kStepTerms),
                                         buffer + i * kStripFloats);
    }
    Tile panel = tile;
    panel.weights = buffer;
    panel.strip_bytes = kStripFloats * sizeof(float);
    panel.term_bytes = kStripWidth * sizeof(float);
    panel.columns = kPanelWidth;
    panel.sums += column;
    panel.upcoming = 0;
    multiply_rows<PlainLayout<float>>(panel, rows);
  }
}

// As multiply_rows(), on f32 operands, where the tile's weights are the start of a quantised strip.
HWY_NOINLINE inline void multiply_quantised(Format format, int first_term, const Tile& tile,
                                            int rows, float* buffer) {
  (is_fp8(format) ? multiply_fp8 : multiply_dequantised)(format, first_term, tile, rows, buffer);
}

// The rows of a product's input as int8. It is false if no product of the launch takes them so.
struct Int8Table {
  Table<int8_t> codes;
  Table<InputScales> scales;

  Int8Row operator[](int64_t row) const { return {codes[row], scales[row]}; }
  explicit operator bool() const { return static_cast<bool>(codes); }
};

// What a launch with a quantised matrix has besides: see KernelChooser::add_quantised_scratch().
struct QuantisedScratch {
  Table<float> tiles;
  Int8Table input;
};

// Finds those buffers, from number `first` on, and rounds the input for all of the launch.
template <class T>
QuantisedScratch prepare_quantised(const Context& context, const Launch& launch, size_t first,
                                   const Table<T>& x, int rows) {
  if (launch.scratch.size() == first) return {};
  QuantisedScratch scratch{context.per_thread<float>(launch.scratch[first])};
  if (launch.scratch.size() == first + 1) return scratch;
  const auto width = static_cast<int>(x.width);
  const int steps = ceil_div(width, kStepTerms);
  scratch.input = {{context.table<int8_t>(launch.scratch[first + 1]).data, steps * kStepTerms},
                   {context.table<InputScales>(launch.scratch[first + 2]).data, steps}};
  constexpr int kTaskElements = 16384;
  const int batch = ceil_div(kTaskElements, width);
  context.pool.run(ceil_div(rows, batch), [&](int task, int) {
    for (int row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) {
      round_to_int8(x[row], width, scratch.input[row]);
    }
  });
  return scratch;
}

template <class T>
void look_up_quantised(const Weight& table, const PackedMatrix& packed, int token, T* out) {
  const CodedStrip places{layout_of(table.format)};
  const std::byte* strip = packed.strip(0, token / kStripWidth);
  const int row = token % kStripWidth;
  for (int step = 0; step * kStepTerms < table.columns; ++step) {
    float values[kStepTerms * kStripWidth];
    if (is_fp8(table.format)) {
      const auto* codes = reinterpret_cast<const uint8_t*>(strip + places.step_at(step));
      const float scale = fp8_scales(places, strip, step)[row];
      for (int term = 0; term < kStepTerms; ++term) {
        const uint8_t code = codes[interleaved_index(DType::kFP8, row, term, kStripWidth)];
        values[term * kStripWidth + row] = scale * fp8_to_float(code);
      }
    } else {
      integer_kernels(table.format).dequantise(strip, step, 1, values);
    }
    for (int term = 0; term < std::min(kStepTerms, table.columns - step * kStepTerms); ++term) {
      out[step * kStepTerms + term] = hwy::ConvertScalarTo<T>(values[term * kStripWidth + row]);
    }
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
