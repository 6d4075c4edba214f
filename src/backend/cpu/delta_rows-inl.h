// The delta rule, row by row. The state's columns are independent, so a band of them stays in the
// L1 cache through many rows.

namespace strait::cpu::HWY_NAMESPACE {

// A head's state is stored band by band, each as key_size rows of this many columns or fewer.
inline constexpr int kBandColumns = 2 * kLanes;
static_assert(kBandColumns <= kDeltaColumns);

struct BandVectors {
  Vector low;
  Vector high;
};

// One band of a state. kWhole says that it is kBandColumns wide.
template <bool kWhole>
struct Band {
  int keys;
  int columns;

  HWY_INLINE int width() const { return kWhole ? kBandColumns : columns; }
  HWY_INLINE BandVectors get(const float* row) const {
    return {load(row, width()), load(row + kLanes, width() - kLanes)};
  }
  HWY_INLINE void put(BandVectors values, float* row) const {
    store(values.low, row, width());
    store(values.high, row + kLanes, width() - kLanes);
  }
  static HWY_INLINE BandVectors multiply_add(BandVectors a, float b, BandVectors sum) {
    return {hn::MulAdd(a.low, splat(b), sum.low), hn::MulAdd(a.high, splat(b), sum.high)};
  }
  static HWY_INLINE BandVectors multiply(BandVectors a, float b) {
    return {hn::Mul(a.low, splat(b)), hn::Mul(a.high, splat(b))};
  }
  static HWY_INLINE BandVectors add(BandVectors a, BandVectors b) {
    return {hn::Add(a.low, b.low), hn::Add(a.high, b.high)};
  }

  // Calls body(key, key % 2). Even and odd keys have their own sums, lest each wait for the last.
  template <class Body>
  HWY_INLINE void for_keys(Body body) const {
    int64_t i = 0;
    for (; i + 2 <= keys; i += 2) {
      body(i, 0);
      body(i + 1, 1);
    }
    if (i < keys) body(i, 0);
  }

  // S'k. It prefetches the first half of the next band.
  HWY_INLINE BandVectors recall(const float* state, const float* k) const {
    BandVectors sums[2] = {{zeros(), zeros()}, {zeros(), zeros()}};
    for_keys([&](int64_t i, int odd) HWY_ATTR {
      hwy::Prefetch(state + keys * width() + i * kLanes);
      sums[odd] = multiply_add(get(state + i * width()), k[i], sums[odd]);
    });
    return add(sums[0], sums[1]);
  }

  static HWY_INLINE BandVectors updated(BandVectors state, float decay, float key,
                                        BandVectors delta) {
    return multiply_add(delta, key, multiply(state, decay));
  }

  // Takes in a pending row.
  HWY_INLINE void replay(float* state, const float* k, float decay, const float* deltas) const {
    const BandVectors delta = get(deltas);
    for (int64_t i = 0; i < keys; ++i)
      put(updated(get(state + i * width()), decay, k[i], delta), state + i * width());
  }

  // Takes in one row, whose value it replaces with the output. `recalled` is S'k for this row
  // before the call and for `next_k` after it, so each row makes one pass over the state. The last
  // row prefetches the rest of the next band.
  template <bool kLast>
  HWY_INLINE void update(const float* from, float* to, const float* q, const float* k,
                         const float* next_k, float decay, float beta, float* value,
                         float* kept_delta, BandVectors& recalled, const float* next_band) const {
    const BandVectors delta = multiply(multiply_add(recalled, -decay, get(value)), beta);
    if (kept_delta != nullptr) put(delta, kept_delta);
    BandVectors outs[2] = {{zeros(), zeros()}, {zeros(), zeros()}};
    BandVectors recalls[2] = {outs[0], outs[0]};
    for_keys([&](int64_t i, int odd) HWY_ATTR {
      if (kLast) hwy::Prefetch(next_band + (keys + i) * kLanes);
      const BandVectors state = updated(get(from + i * width()), decay, k[i], delta);
      put(state, to + i * width());
      outs[odd] = multiply_add(state, q[i], outs[odd]);
      if (!kLast) recalls[odd] = multiply_add(state, next_k[i], recalls[odd]);
    });
    recalled = add(recalls[0], recalls[1]);
    put(add(outs[0], outs[1]), value);
  }
};

// Up to kDeltaRows consecutive rows of one value head, ready for the recurrence.
struct DeltaRows {
  int count;
  int first_draft;                  // rows from here on leave the state as it is
  float* saved_states[kDeltaRows];  // the slot that also takes the state after each row, or null
  Table<float> q;
  Table<float> k;
  Table<float> v;
  Table<float> draft_deltas;
  float q_factors[kDeltaRows];  // that normalise
  float k_factors[kDeltaRows];
  float decays[kDeltaRows];
  float betas[kDeltaRows];
};

template <bool kWhole>
HWY_NOINLINE void advance_band(const DeltaRows& rows, int column, int columns, float* state,
                               float* draft_state, int64_t offset_in_slot) {
  const Band<kWhole> band{static_cast<int>(rows.k.width), columns};
  const int size = band.keys * columns;
  BandVectors recalled = band.recall(state, rows.k[0]);
  const float* from = state;
  for (int row = 0; row < rows.count; ++row) {
    float* to = row < rows.first_draft ? state : draft_state;
    float* kept =
        row < rows.first_draft ? nullptr : rows.draft_deltas[row - rows.first_draft] + column;
    if (row + 1 < rows.count) {
      band.template update<false>(from, to, rows.q[row], rows.k[row], rows.k[row + 1],
                                  rows.decays[row], rows.betas[row], rows.v[row] + column, kept,
                                  recalled, nullptr);
    } else {
      band.template update<true>(from, to, rows.q[row], rows.k[row], nullptr, rows.decays[row],
                                 rows.betas[row], rows.v[row] + column, kept, recalled,
                                 state + size);
    }
    if (float* saved = rows.saved_states[row]) convert(to, size, saved + offset_in_slot);
    from = to;
  }
}

template <bool kWhole>
HWY_NOINLINE void replay_band(int keys, int columns, float* state, const float* k, float decay,
                              const float* deltas) {
  Band<kWhole>{keys, columns}.replay(state, k, decay, deltas);
}

}  // namespace strait::cpu::HWY_NAMESPACE
