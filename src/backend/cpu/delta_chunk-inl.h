// The delta rule on kDeltaRows rows at once, as matrix products. That takes a few more
// multiplications than going row by row, so it pays only with BF16 dot products.
//
// Let D[r][j] be the decay from after row j to after row r, g[r] that from the start, and a and b
// the factors that normalise k and q. Row j adds k[j] w[j]' to the state S, where
//   old[r] = a[r] (g[r] S'k[r] + sum over j < r of D[r][j] (k[r] . k[j]) w[j])
//   w[r]   = a[r] beta[r] (v[r] - old[r])
//   out[r] = b[r] (g[r] S'q[r] + sum over j <= r of D[r][j] (q[r] . k[j]) w[j])
// Unnormalised, k and q are exact in BF16. S and w are rounded to it as operands, and S stays f32.

namespace strait::cpu::HWY_NAMESPACE {

// It lies in a thread's scratch buffer.
class DeltaChunk {
 public:
  static bool takes(const DeltaRows& rows) {
    return rows.count == kRows && rows.first_draft >= kRows && rows.k.width <= kMostKeys &&
           rows.k.width % 2 == 0 && rows.v.width % kBandColumns == 0 &&
           std::ranges::count(rows.saved_states, nullptr) == kRows;
  }

  // For all the value heads that share them.
  HWY_NOINLINE void take_keys(const DeltaRows& rows) {
    keys_ = static_cast<int>(rows.k.width);
    for (int row = 0; row < kRows; ++row) {
      convert(rows.k[row], keys_, k_and_q_[row]);
      convert(rows.q[row], keys_, k_and_q_[kRows + row]);
    }
    for (int key = 0; key < keys_; key += 2) {
      BF16* pairs = panel_ + key * kPanelWidth;
      HWY_UNROLL(32)
      for (int row = 0; row < kRows; ++row) {
        std::memcpy(pairs + 2 * row, &k_and_q_[row][key], 2 * sizeof(BF16));
      }
    }
    for (int key = 0; key < keys_; key += 2) {
      for (int row = 0; row < kRows; row += 2 * kLanes) {
        const BF16* pairs = panel_ + key * kPanelWidth + 2 * row;
        const Words low = as_words(hn::Load(Pairs(), pairs));
        const Words high = as_words(hn::Load(Pairs(), pairs + 2 * kLanes));
        put(hn::ConcatEven(kWords, high, low), &k_by_key_[key][row]);
        put(hn::ConcatOdd(kWords, high, low), &k_by_key_[key + 1][row]);
      }
    }
    multiply_panel(k_and_q_[0], 2 * kRows, keys_, dots_[0], false);
  }

  // For one value head.
  HWY_NOINLINE void take_decays(const DeltaRows& rows) {
    constexpr float kForgotten = 1e-26F;  // lest subnormal numbers stall the processor
    float from_start = 1;
    for (int row = 0; row < kRows; ++row) {
      from_start *= rows.decays[row];
      from_start_[row] = from_start = from_start < kForgotten ? 0 : from_start;
    }
    for (int j = 0; j < kRows; j += kLanes) {
      Vector decays = zeros();
      for (int row = 0; row < kRows; ++row) {
        decays = hn::Mul(decays, splat(rows.decays[row]));
        decays = hn::IfThenZeroElse(hn::Lt(decays, splat(kForgotten)), decays);
        decays = hn::IfThenElse(hn::Eq(hn::Iota(kFloats, j), splat(static_cast<float>(row))),
                                splat(1), decays);
        for (const int i : {row, kRows + row})
          store(hn::Mul(decays, load(dots_[i] + j)), decayed_dots_[i] + j);
      }
      store(decays, to_end_ + j);
    }
  }

  // Replaces the band's columns of v with the outputs.
  HWY_NOINLINE void advance_band(const DeltaRows& rows, int column, float* state) {
    const Whole band{keys_};
    const float decay = from_start_[kRows - 1];
    for (int key = 0, keys = keys_; key < keys; key += 2) {
      float* lines = state + key * kBandColumns;
      const BandVectors even = band.get(lines);
      const BandVectors odd = band.get(lines + kBandColumns);
      put_in_panel(even, odd, key);
      band.put(Whole::multiply(even, decay), lines);
      band.put(Whole::multiply(odd, decay), lines + kBandColumns);
    }
    multiply_panel(k_and_q_[0], 2 * kRows, keys_, recalled_[0], false);
    for (int row = 0; row < kRows; ++row) solve(rows, row, rows.v[row] + column);
    for (int row = 0; row < kRows; row += 2) {
      put_in_panel(Whole::multiply(band.get(recalled_[row]), to_end_[row]),
                   Whole::multiply(band.get(recalled_[row + 1]), to_end_[row + 1]), row);
    }
    multiply_panel(k_by_key_[0], keys_, kRows, state, true);
  }

 private:
  using Whole = Band<true>;
  static constexpr int kRows = kDeltaRows;
  static constexpr int kMostKeys = 128;
  static_assert(kRows == kPanelWidth && (!kHasBf16Dots || kBandColumns == kPanelWidth));

  // Not every instruction set shuffles BF16 numbers as such.
  static constexpr hn::RebindToUnsigned<Pairs> kWords{};
  using Words = hn::Vec<decltype(kWords)>;
  static HWY_INLINE Words as_words(hn::Vec<Pairs> values) { return hn::BitCast(kWords, values); }
  static HWY_INLINE void put(Words words, BF16* target) {
    hn::StoreU(hn::BitCast(Pairs(), words), Pairs(), target);
  }

  // Two terms of a band's columns.
  HWY_INLINE void put_in_panel(BandVectors even, BandVectors odd, int term) {
    const Words first = as_words(hn::OrderedDemote2To(Pairs(), even.low, even.high));
    const Words second = as_words(hn::OrderedDemote2To(Pairs(), odd.low, odd.high));
    BF16* pairs = panel_ + term * kPanelWidth;
    put(hn::InterleaveWholeLower(kWords, first, second), pairs);
    put(hn::InterleaveWholeUpper(kWords, first, second), pairs + 2 * kLanes);
  }

  void multiply_panel(const BF16* operands, int rows, int depth, float* sums, bool resume) const {
    multiply_rows<Bf16Layout>({.weights = panel_,
                               .strip_bytes = 2 * kStripWidth * sizeof(BF16),
                               .term_bytes = kPanelWidth * sizeof(BF16),
                               .depth = depth,
                               .operands = operands,
                               .sums = sums,
                               .sum_stride = kPanelWidth,
                               .resume = resume},
                              rows);
  }

  // Replaces S'k with w, and the value with the output.
  HWY_INLINE void solve(const DeltaRows& rows, int row, float* value) {
    const Whole earlier{.keys = row};
    const float* by_k = decayed_dots_[row];
    const float* by_q = decayed_dots_[kRows + row];
    BandVectors recalls[2] = {Whole::multiply(earlier.get(recalled_[row]), from_start_[row]),
                              {zeros(), zeros()}};
    BandVectors outs[2] = {Whole::multiply(earlier.get(recalled_[kRows + row]), from_start_[row]),
                           recalls[1]};
    earlier.for_keys([&](int64_t j, int odd) HWY_ATTR {
      const BandVectors w = earlier.get(recalled_[j]);
      recalls[odd] = Whole::multiply_add(w, by_k[j], recalls[odd]);
      outs[odd] = Whole::multiply_add(w, by_q[j], outs[odd]);
    });
    const float factor = rows.k_factors[row];
    const BandVectors error =
        Whole::multiply_add(Whole::add(recalls[0], recalls[1]), -factor, earlier.get(value));
    const BandVectors w = Whole::multiply(error, factor * rows.betas[row]);
    earlier.put(w, recalled_[row]);
    const BandVectors out = Whole::multiply_add(w, by_q[row], Whole::add(outs[0], outs[1]));
    earlier.put(Whole::multiply(out, rows.q_factors[row]), value);
  }

  HWY_ALIGN BF16 k_and_q_[2 * kRows][kOperandStride];
  HWY_ALIGN BF16 k_by_key_[kMostKeys][kOperandStride];
  HWY_ALIGN BF16 panel_[kMostKeys * kPanelWidth];  // k, a band of S, or w
  float dots_[2 * kRows][kRows];                   // of k and then q, with k
  float decayed_dots_[2 * kRows][kRows];
  float recalled_[2 * kRows][kPanelWidth];  // S'k and then S'q
  float from_start_[kRows];
  float to_end_[kRows];
  int keys_;
};
static_assert(sizeof(DeltaChunk) <= kDeltaChunkFloats * sizeof(float));

}  // namespace strait::cpu::HWY_NAMESPACE
