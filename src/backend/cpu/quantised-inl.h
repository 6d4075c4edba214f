// How a product or a look-up reads a quantised matrix. Integer codes have kernels of their own, in
// integer_kernels.cc. FP8 is in fp8-inl.h.

namespace strait::cpu::HWY_NAMESPACE {

// A panel of integer codes under f32 activations, which are never rounded. As for multiply_fp8(),
// the tile's weights are the start of its first strip.
inline void multiply_dequantised(Format format, int first_term, const Tile& tile, int rows,
                                 float* buffer) {
  constexpr int kStripFloats = kStripWidth * kBlockDepth;
  const auto* strip = static_cast<const std::byte*>(tile.weights);
  for (int i = 0; i < kPanelStrips; ++i, strip += tile.strip_bytes) {
    integer_kernels(format).dequantise(strip, first_term / kStepTerms,
                                       ceil_div(tile.depth, kStepTerms), buffer + i * kStripFloats);
  }
  Tile panel = tile;
  panel.weights = buffer;
  panel.strip_bytes = kStripFloats * sizeof(float);
  panel.term_bytes = kStripWidth * sizeof(float);
  multiply_rows<PlainLayout<float>>(panel, rows);
}

// Terms `first` to `end` of staged rows, times these strips.
template <class T>
HWY_NOINLINE void multiply_staged(const Strips& strips, int first, int end, int rows,
                                  const void* operands, int operand_bytes, float* sums,
                                  float* buffer) {
  const Format format = strips.matrix.format;
  const auto multiply = is_fp8(format) ? multiply_fp8<WidenedFp8<T>> : multiply_dequantised;
  for (int strip = 0; strip < strips.count; strip += kPanelStrips) {
    for (int term = first; term < end; term += kBlockDepth) {
      multiply(format, term,
               {.weights = strips[strip],
                .strip_bytes = strips.matrix.stream_bytes(),
                .depth = std::min(kBlockDepth, end - term),
                .operands = static_cast<const std::byte*>(operands) +
                            (term - first) / kBlockDepth * rows * kOperandStride * operand_bytes,
                .sums = sums + strip * kStripWidth,
                .sum_stride = kSumStride,
                .resume = term > 0},
               rows, buffer);
    }
  }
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
  QuantisedScratch() = default;

  // Finds those buffers, from number `first` on.
  QuantisedScratch(const Context& context, const Launch& launch, size_t first, int64_t width) {
    const std::span<const ValueId> buffers = std::span(launch.scratch).subspan(first);
    if (buffers.size() % 2 == 1) tiles = context.per_thread<float>(buffers.back());
    if (buffers.size() < 2) return;
    const int64_t steps = input_steps(width);
    input = {{context.table<int8_t>(buffers[0]).data, steps * kStepTerms},
             {context.table<InputScales>(buffers[1]).data, steps}};
  }

  // Rounds the input for a matrix of this format, unless the one before took it the same way.
  template <class T>
  void prepare(Pool& pool, Format format, const Table<T>& x, int rows) {
    if (!input || !has_integer_codes(format) || block == input_block(format)) return;
    block = input_block(format);
    share_rows(pool, rows, x.width, [&](int row) {
      round_to_int8(x[row], static_cast<int>(x.width), block, input[row]);
    });
  }

  Table<float> tiles;
  Int8Table input;
  int block = 0;
};

template <class T>
void look_up_quantised(const Weight& table, const PackedMatrix& packed, int token, T* out) {
  const CodedStrip places{layout_of(table.format)};
  const std::byte* strip = packed.strip(0, token / kStripWidth);
  const int row = token % kStripWidth;
  for (int step = 0; step * kStepTerms < table.columns; ++step) {
    float values[kStepTerms * kStripWidth];
    if (is_fp8(table.format)) {
      const auto* codes = reinterpret_cast<const uint8_t*>(strip + places.step_at(step));
      const float scale = reinterpret_cast<const float*>(strip + places.block_at(step))[row];
      for (int term = 0; term < kStepTerms; ++term) {
        const uint8_t code = codes[fp8_index(row, term)];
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
