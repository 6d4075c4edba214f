// Convolve, DecayGates and DeltaRule in one kernel, recurrent for every length: the state's columns
// are independent, so a band of them stays in the L1 cache through many rows.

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

  // S'k
  HWY_INLINE BandVectors recall(const float* state, const float* k) const {
    BandVectors sums[2] = {{zeros(), zeros()}, {zeros(), zeros()}};
    for_keys([&](int64_t i, int odd)
                 HWY_ATTR { sums[odd] = multiply_add(get(state + i * width()), k[i], sums[odd]); });
    return add(sums[0], sums[1]);
  }

  static HWY_INLINE BandVectors updated(BandVectors state, float decay, float key,
                                        BandVectors delta) {
    return multiply_add(delta, key,
                        {hn::Mul(state.low, splat(decay)), hn::Mul(state.high, splat(decay))});
  }

  // Takes in a pending row.
  HWY_INLINE void replay(float* state, const float* k, float decay, const float* deltas) const {
    const BandVectors delta = get(deltas);
    for (int64_t i = 0; i < keys; ++i)
      put(updated(get(state + i * width()), decay, k[i], delta), state + i * width());
  }

  // Takes in one row, whose value it replaces with the output. `recalled` is S'k for this row
  // before the call and for `next_k` after it, so each row makes one pass over the state. The last
  // row prefetches the next band.
  template <bool kLast>
  HWY_INLINE void update(const float* from, float* to, const float* q, const float* k,
                         const float* next_k, float decay, float beta, float* value,
                         float* kept_delta, BandVectors& recalled, const float* next_band) const {
    const BandVectors error = multiply_add(recalled, -decay, get(value));
    const BandVectors delta{hn::Mul(error.low, splat(beta)), hn::Mul(error.high, splat(beta))};
    if (kept_delta != nullptr) put(delta, kept_delta);
    BandVectors outs[2] = {{zeros(), zeros()}, {zeros(), zeros()}};
    BandVectors recalls[2] = {outs[0], outs[0]};
    for_keys([&](int64_t i, int odd) HWY_ATTR {
      if (kLast) prefetch(next_band + i * width(), kBandColumns);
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

// The work of one sequence on one key head, with the value heads that use it. It owns their
// channels of the rings.
template <class T>
class GdnTask {
 public:
  GdnTask(const Context& context, const Launch& launch, const Sequence& sequence, int key_head,
          int thread)
      : context_(context),
        conv_(*launch.find<op::Convolve>()),
        gates_(*launch.find<op::DecayGates>()),
        rule_(*launch.find<op::DeltaRule>()),
        shape_(rule_.shape),
        sequence_(sequence),
        key_head_(key_head),
        first_draft_(sequence.position + sequence.rows - sequence.drafts),
        x_(context, conv_, sequence, conv_.taps - 1),
        operands_(context.per_thread<float>(launch.scratch[0])[thread]),
        draft_state_(context.per_thread<float>(launch.scratch[1])[thread]) {}

  void run() const {
    // A short sequence fits one batch of rows, which is all that the draft state lasts for.
    static_assert(kMaxShortRows <= kDeltaRows);
    if (sequence_.position > 0)
      replay(sequence_.position - context_.progress[sequence_.slot]->folded);
    const int end = sequence_.position + sequence_.rows;
    for (int first = sequence_.position; first < end; first += kDeltaRows) {
      advance(first, std::min(kDeltaRows, end - first));
    }
    x_.remember(q_channel(), shape_.key_size);
    x_.remember(k_channel(), shape_.key_size);
    for (int member = 0; member < group(); ++member) {
      x_.remember(v_channel(value_head(member)), shape_.value_size);
    }
  }

 private:
  int group() const { return shape_.value_heads / shape_.key_heads; }
  int value_head(int member) const {
    return shape_.interleaved ? member * shape_.key_heads + key_head_
                              : key_head_ * group() + member;
  }
  int q_channel() const { return key_head_ * shape_.key_size; }
  int k_channel() const { return shape_.keys() + q_channel(); }
  int v_channel(int head) const { return 2 * shape_.keys() + head * shape_.value_size; }
  int row_at(int position) const { return sequence_.first_row + position - sequence_.position; }

  // For the prefetches: a head's rows lie too far apart for the hardware to see them coming.
  bool has_row(int position) const { return position < sequence_.position + sequence_.rows; }

  // A value head's rows of a pending value, each so wide.
  template <class Element>
  Table<Element> pending(ValueId id, int head, int width) const {
    return {context_.table<Element>(id)[sequence_.slot] + head * kPendingRows * width, width,
            width};
  }

  // Divides a query or a key by its length and by the root of `also`.
  void normalise(float* x, int also) const {
    constexpr float kEpsilon = 1e-6F;
    const float squares = sum_of_squares(x, shape_.key_size) + kEpsilon;
    scale(x, shape_.key_size, 1 / std::sqrt(squares * static_cast<float>(also)));
  }

  // Brings the state up to date with the accepted drafts of the step before.
  void replay(int count) const {
    const int key_size = shape_.key_size;
    const Table<float> keys{operands_, delta_stride(shape_), key_size};
    for (int row = 0; row < count; ++row) {
      convert(pending<T>(rule_.pending_keys, value_head(0), key_size)[row], key_size, keys[row]);
      normalise(keys[row], 1);
    }
    for (int member = 0; member < group() && count > 0; ++member) {
      const int head = value_head(member);
      const auto deltas = pending<float>(rule_.pending_deltas, head, shape_.value_size);
      const auto decays = pending<float>(rule_.pending_decays, head, 1);
      for (int column = 0; column < shape_.value_size; column += kBandColumns) {
        const int columns = std::min(kBandColumns, shape_.value_size - column);
        float* state = context_.table<float>(rule_.state)[sequence_.slot] + band_at(head, column);
        for (int row = 0; row < count; ++row) {
          const auto replay = columns == kBandColumns ? replay_band<true> : replay_band<false>;
          replay(key_size, columns, state, keys[row], *decays[row], deltas[row] + column);
        }
      }
    }
  }

  int64_t band_at(int head, int column) const {
    return int64_t{head * shape_.value_size + column} * shape_.key_size;
  }

  void advance(int first, int count) const {
    const int key_size = shape_.key_size;
    const int value_size = shape_.value_size;
    const int64_t stride = delta_stride(shape_);
    const int64_t part = (kDeltaRows + conv_.taps) * stride;
    DeltaRows rows{.count = count,
                   .first_draft = first_draft_ - first,
                   .q = {operands_, stride, key_size},
                   .k = {operands_ + part, stride, key_size},
                   .v = {operands_ + 2 * part, stride, value_size}};
    for (const Save& save : context_.step.saves_of(sequence_)) {
      const int row = sequence_.position + save.after - 1 - first;
      if (row >= 0 && row < count)
        rows.saved_states[row] = context_.table<float>(rule_.state)[save.slot];
    }
    const Table<float> taps{operands_ + 3 * part, stride};
    prepare_channels(first, count, q_channel(), taps, rows.q);
    prepare_channels(first, count, k_channel(), taps, rows.k);
    // The value heads share their keys, so only the first keeps them.
    const Table<T> draft_keys = pending<T>(rule_.pending_keys, value_head(0), key_size);
    for (int row = 0; row < count; ++row) {
      if (row >= rows.first_draft)
        convert(rows.k[row], key_size, draft_keys[row - rows.first_draft]);
      normalise(rows.q[row], key_size);
      normalise(rows.k[row], 1);
    }
    const Table<T> out = context_.table<T>(rule_.out);
    for (int member = 0; member < group(); ++member) {
      const int head = value_head(member);
      prepare_channels(first, count, v_channel(head), taps, rows.v);
      prepare_gates(first, head, rows);
      rows.draft_deltas = pending<float>(rule_.pending_deltas, head, value_size);
      advance_head(rows, head, first == 0);
      for (int row = 0; row < count; ++row) {
        T* target = out[row_at(first + row)] + head * value_size;
        convert(rows.v[row], value_size, target);
        if (has_row(first + row + kDeltaRows))
          prefetch(target + kDeltaRows * out.stride, value_size);
      }
    }
  }

  void advance_head(const DeltaRows& rows, int head, bool afresh) const {
    const Table<float> states = context_.table<float>(rule_.state);
    for (int column = 0; column < shape_.value_size; column += kBandColumns) {
      const int columns = std::min(kBandColumns, shape_.value_size - column);
      const int64_t offset = band_at(head, column);
      float* state = states[sequence_.slot] + offset;
      if (afresh) std::fill_n(state, columns * shape_.key_size, 0.0F);
      const auto advance = columns == kBandColumns ? advance_band<true> : advance_band<false>;
      advance(rows, column, columns, state, draft_state_, offset);
    }
  }

  // The convolution's results at `count` positions.
  void prepare_channels(int first, int count, int channel, const Table<float>& taps,
                        const Table<float>& out) const {
    convolve(first, count, channel, taps, out);
    const Table<T> kept = context_.table<T>(conv_.out);
    for (int row = 0; row < count && kept; ++row)
      convert(out[row], out.width, kept[row_at(first + row)] + channel);
  }

  // Stages the inputs, from taps - 1 positions before `first`, in the rows that results replace.
  HWY_NOINLINE void convolve(int first, int count, int channel, Table<float> taps,
                             Table<float> out) const {
    const SmallWeight weight = context_.small_weight(conv_.weight);
    const int tap_count = conv_.taps;
    for (int tap = 0; tap < tap_count; ++tap) {
      const int64_t weights = tap * shape_.channels() + channel;
      for (int i = 0; i < out.width; i += kLanes)
        store(load(weight, weights + i, out.width - i), taps[tap] + i);
    }
    for (int row = 0; row < count + tap_count - 1; ++row) {
      const int position = first - (tap_count - 1) + row;
      const T* x = position < 0 ? nullptr : x_[position] + channel;
      if (has_row(position + kDeltaRows)) prefetch(x_[position + kDeltaRows] + channel, out.width);
      for (int i = 0; i < out.width; i += kLanes) {
        store(x == nullptr ? zeros() : load(x + i, out.width - i), out[row] + i);
      }
    }
    // Short loops over independent rows keep many vectors in flight.
    for (int i = 0; i < out.width; i += kLanes) {
      for (int row = 0; row < count; ++row) {
        Vector sum = zeros();
        HWY_UNROLL(4)
        for (int tap = 0; tap < tap_count; ++tap) {
          sum = hn::MulAdd(load(taps[tap] + i), load(out[row + tap] + i), sum);
        }
        store(sum, out[row] + i);
      }
    }
    for (float* x = out[0]; x < out[count]; x += kLanes) store(rounded<T>(silu(load(x))), x);
  }

  void prepare_gates(int first, int head, DeltaRows& rows) const {
    const int heads = shape_.value_heads;
    const Table<T> a = context_.table<T>(gates_.a);
    const Table<T> b = context_.table<T>(gates_.b);
    const Table<float> kept = context_.table<float>(gates_.out);
    const float rate = -std::exp(element(context_.small_weight(gates_.a_log), head));
    const float bias = element(context_.small_weight(gates_.dt_bias), head);
    const Table<float> draft_decays = pending<float>(rule_.pending_decays, head, 1);
    for (int row = 0; row < rows.count; ++row) {
      constexpr float kLinearFrom = 20;
      const int at = row_at(first + row);
      const float time = to_float(a[at][head]) + bias;
      const float g = rate * (time > kLinearFrom ? time : std::log1p(std::exp(time)));
      rows.betas[row] = sigmoid(to_float(b[at][head]));
      if (kept) {
        kept[at][head] = g;
        kept[at][heads + head] = rows.betas[row];
      }
      // A smaller decay leaves nothing but subnormal numbers, which stall some processors.
      constexpr float kForgetsBelow = -60;
      rows.decays[row] = g < kForgetsBelow ? 0 : std::exp(g);
      if (row >= rows.first_draft) *draft_decays[row - rows.first_draft] = rows.decays[row];
    }
  }

  const Context& context_;
  const op::Convolve& conv_;
  const op::DecayGates& gates_;
  const op::DeltaRule& rule_;
  op::DeltaShape shape_;
  const Sequence& sequence_;
  int key_head_;
  int first_draft_;  // a position
  Ring<T> x_;
  float* operands_;
  float* draft_state_;
};

template <class T>
void gdn_step(const Context& context, const Launch& launch) {
  const int heads = launch.find<op::DeltaRule>()->shape.key_heads;
  const int sequences = context.shape.sequences();
  // By head first, so that each thread's share has a part of every long sequence.
  context.pool.run(heads * sequences, [&](int task, int thread) {
    GdnTask<T>(context, launch, context.sequences[task % sequences], task / sequences, thread)
        .run();
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
