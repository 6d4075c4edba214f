// Integer products. A lone row takes each weight as it is decoded. More rows share the decoding of
// a step, which waits in registers while they go by.

namespace strait::cpu::HWY_NAMESPACE {

// Strips that go side by side: enough that a broadcast of the input can feed two dot products.
inline constexpr int kHeldStrips = kStripVectors == 1 ? 2 : 1;
inline constexpr int kHeldVectors = kHeldStrips * kStripVectors;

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
      const Vector product = Step::kZero == 0 ? hn::Mul(dot, input.scale(group, 0))
                                              : hn::MulSub(dot, input.scale(group, 0),
                                                           hn::Mul(input_sum, splat(Step::kZero)));
      Scaling& total = totals[v];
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

template <class Step>
  requires(kSumsPairs && Step::kLayout.bits == 2)
HWY_INLINE void add_packed_step(const Step& step, const InputStep& input,
                                Scaling (&totals)[kStripVectors]) {
  const typename Step::Quadrupled weights{step};
  Ints dots[2][1][kStripVectors];
  HWY_UNROLL(2)
  for (int group = 0; group < 2; ++group) {
    dot_group<Step::kKind>(weights, input, group, dots[group]);
    HWY_UNROLL(2)
    for (int v = 0; v < kStripVectors; ++v) {
      Vector& offset = totals[v].offset;
      offset = hn::MulAdd(weights.group_offset(group, v), input.sum<Step::kKind>(group, 0), offset);
    }
  }
  HWY_UNROLL(2)
  for (int v = 0; v < kStripVectors; ++v) {
    Vector& scale = totals[v].scale;
    scale = hn::MulAdd(as_floats(hn::Add(dots[0][0][v], dots[1][0][v])),
                       hn::Mul(input.scale(0, 0), splat(0.25F)), scale);
  }
}

// A block of kHeldStrips strips at a time.
template <Format kFormat>
HWY_NOINLINE void multiply_row(Streams streams, int steps, std::span<const Int8Row> rows,
                               float* HWY_RESTRICT sums) {
  using Step = PackedStep<kFormat>;
  constexpr Layout kLayout = Step::kLayout;
  constexpr int kBlockSteps = kLayout.block > 0 ? kLayout.block / kStepTerms : 8;
  constexpr int kBlockBytes = Step::kPlaces.step_at(kBlockSteps) - Step::kPlaces.step_at(0);
  constexpr int kLead = 4096;
  static_assert(kLead > kBlockBytes);
  const Int8Row row = rows.front();
  for (int first = 0; first < steps; first += kBlockSteps) {
    const int end = kLayout.block > 0 ? first + kBlockSteps : std::min(steps, first + kBlockSteps);
    StreamPrefetcher<kHeldStrips * ceil_div(kBlockBytes, kBlockSteps)> prefetcher(
        streams, Step::kPlaces.step_at(first) + kLead);
    HWY_UNROLL(1)
    for (int strip = 0; strip < kPanelStrips; strip += kHeldStrips) {
      Scaling totals[kHeldStrips][kStripVectors];
      Step strips[] = {{streams[strip], first}, {streams.back(), first}};  // the last may go unused
      HWY_UNROLL(1)
      for (InputStep input{&row, first}; input.step < end; ++input.step) {
        prefetcher.advance();
        HWY_UNROLL(2)
        for (int i = 0; i < kHeldStrips; ++i) {
          add_packed_step(strips[i], input, totals[i]);
          strips[i].advance();
        }
      }
      HWY_UNROLL(4)
      for (int v = 0; v < kHeldVectors; ++v) {
        const Scaling block = strips[v / kStripVectors].of_block(v % kStripVectors);
        const Scaling& total = totals[v / kStripVectors][v % kStripVectors];
        float* target = sums + int64_t{strip} * kStripWidth + v * kLanes;
        Vector sum = hn::MulAdd(total.scale, block.scale, load(target));
        if (kLayout.offsets != Offsets::kNone) sum = hn::MulAdd(total.offset, block.offset, sum);
        store(sum, target);
      }
    }
  }
}

// One step of kHeldStrips strips, as a byte for each weight and an f32 for each scale. No value has
// changed.
struct HeldStep {
  // GCC would compile a default one without the target's features.
  HWY_INLINE HeldStep() {}  // NOLINT(modernize-use-equals-default)

  Bytes quads[kStepQuads][kHeldVectors];
  Vector scales[2][kHeldVectors];  // by group
  Vector offsets[2][kHeldVectors];

  HWY_INLINE Bytes quad(int index, int vector) const { return quads[index][vector]; }

  template <class Step>
  HWY_INLINE void decode(const std::byte* const* strips, int index) {
    HWY_UNROLL(4)
    for (int v = 0; v < kHeldVectors; ++v) {
      const Step step(strips[v / kStripVectors], index);
      HWY_UNROLL(8)
      for (int i = 0; i < kStepQuads; ++i) quads[i][v] = step.lifted_quad(i, v % kStripVectors);
      HWY_UNROLL(2)
      for (int group = 0; group < Step::kKind.groups; ++group) {
        const Scaling scaling = step.scaling(group, v % kStripVectors);
        scales[group][v] = scaling.scale;
        offsets[group][v] = scaling.offset;
      }
    }
  }

  template <DotKind kKind>
  HWY_INLINE void add_products(const InputStep& input, float* HWY_RESTRICT sums) const {
    // The groups of a step share either the weights' scale or the input's, which then comes last.
    Vector scaled[kHeldRows][kHeldVectors];
    Vector totals[kHeldRows][kHeldVectors];
    HWY_UNROLL(2)
    for (int group = 0; group < kKind.groups; ++group) {
      Ints dots[kHeldRows][kHeldVectors];
      dot_group<kKind>(*this, input, group, dots);
      HWY_UNROLL(2)
      for (int row = 0; row < kHeldRows; ++row) {
        HWY_UNROLL(4)
        for (int v = 0; v < kHeldVectors; ++v) {
          float* target = sums + row * kSumStride + v * kLanes;
          Vector& total = totals[row][v];
          if (group == 0) total = load(target);
          if (kKind.zero == Zero::kOffset)
            total = hn::MulAdd(offsets[group][v], input.sum<kKind>(group, row), total);
          const Vector own = kKind.halves_input ? input.scale(group, row) : scales[group][v];
          const Vector shared = kKind.halves_input ? scales[group][v] : input.scale(0, row);
          const Vector dot = as_floats(dots[row][v]);
          scaled[row][v] = group == 0 ? hn::Mul(dot, own) : hn::MulAdd(dot, own, scaled[row][v]);
          if (group + 1 == kKind.groups) store(hn::MulAdd(scaled[row][v], shared, total), target);
        }
      }
    }
  }
};

template <Format kFormat>
HWY_NOINLINE void multiply_held(Streams streams, int steps, std::span<const Int8Row> rows,
                                float* HWY_RESTRICT sums) {
  using Step = PackedStep<kFormat>;
  constexpr int kBlockSteps = 8;  // of the longest block
  constexpr int kStepBytes =
      ceil_div<int>(Step::kPlaces.step_at(kBlockSteps) - Step::kPlaces.step_at(0), kBlockSteps);
  constexpr int kLead = 6144;
  StreamPrefetcher<kPanelStrips * kStepBytes> prefetcher(streams, kLead);
  const Int8Row* const end = rows.data() + rows.size();
  for (int step = 0; step < steps; ++step, prefetcher.advance()) {
    HWY_UNROLL(1)
    for (int strip = 0; strip < kPanelStrips; strip += kHeldStrips) {
      HeldStep weights;
      weights.decode<Step>(&streams[strip], step);
      float* target = sums + strip * kStripWidth;
      for (InputStep input{rows.data(), step}; input.rows < end; input.rows += kHeldRows) {
        weights.add_products<Step::kLiftedKind>(input, target);
        target += kHeldRows * kSumStride;
      }
    }
  }
}

HWY_NOINLINE inline void multiply_panels(const IntegerProduct& product,
                                         void (*kernel)(Streams, int, std::span<const Int8Row>,
                                                        float*)) {
  for (size_t row = 0; row < product.rows.size(); ++row) {
    std::fill_n(product.sums + row * kSumStride, product.strips.count * kStripWidth, 0.0F);
  }
  for (int first = 0; first < product.strips.count; first += kPanelStrips) {
    kernel({product.strips[first], product.strips[first + 1]}, product.steps(), product.rows,
           product.sums + first * kStripWidth);
  }
}

template <Format kFormat>
void multiply_integers(const IntegerProduct& product) {
  multiply_panels(product,
                  product.rows.size() == 1 ? multiply_row<kFormat> : multiply_held<kFormat>);
}

// Dot products alone, on 4-bit weights that never leave the L1 cache.
inline int64_t repeat_dots(int repeats) {
  constexpr int kRows = kLanes == 16 ? 5 : 4;
  HeldStep weights;
  for (auto& vectors : weights.quads) {
    for (Bytes& quad : vectors) quad = hn::Zero(kBytes);
  }
  int8_t codes[kRows][kStepTerms] = {};
  Int8Row rows[kRows];
  for (int row = 0; row < kRows; ++row) rows[row].codes = codes[row];
  for (int repeat = 0; repeat < repeats; ++repeat) {
    Ints dots[kRows][kHeldVectors];
    asm volatile("" : "+m"(weights), "+m"(codes));
    dot_group<dot_kind(kStepTerms, 15)>(weights, InputStep{rows, 0}, 0, dots);
    asm volatile("" : : "m"(dots));
  }
  return int64_t{2} * repeats * kRows * kHeldStrips * kStripWidth * kStepTerms;
}

}  // namespace strait::cpu::HWY_NAMESPACE
