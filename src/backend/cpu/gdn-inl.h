// Convolve, DecayGates and DeltaRule in one kernel.

namespace strait::cpu::HWY_NAMESPACE {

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
        draft_state_(context.per_thread<float>(launch.scratch[1])[thread]),
        chunk_(
            *reinterpret_cast<DeltaChunk*>(context.per_thread<float>(launch.scratch[2])[thread])) {}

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
  static constexpr bool kMayChunk = kHasBf16Dots && std::is_same_v<T, BF16>;
  static constexpr int kWindow = 4;  // taps of the convolution that are taken at once

  bool is_short() const { return sequence_.rows <= kMaxShortRows; }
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

  // One over the length of a query or a key, and over the root of `also`.
  float normaliser(const float* x, int also) const {
    constexpr float kEpsilon = 1e-6F;
    const float squares = sum_of_squares(x, shape_.key_size) + kEpsilon;
    return 1 / std::sqrt(squares * static_cast<float>(also));
  }

  // Brings the state up to date with the accepted drafts of the step before.
  void replay(int count) const {
    const int key_size = shape_.key_size;
    const Table<float> keys{operands_, delta_stride(shape_), key_size};
    for (int row = 0; row < count; ++row) {
      convert(pending<T>(rule_.pending_keys, value_head(0), key_size)[row], key_size, keys[row]);
      scale(keys[row], key_size, normaliser(keys[row], 1));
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
    const int64_t part = kDeltaRows * stride;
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
    convolve(first, count, q_channel(), rows.q);
    convolve(first, count, k_channel(), rows.k);
    // The value heads share their keys, so only the first keeps them.
    const Table<T> draft_keys = pending<T>(rule_.pending_keys, value_head(0), key_size);
    for (int row = 0; row < count; ++row) {
      if (row >= rows.first_draft)
        convert(rows.k[row], key_size, draft_keys[row - rows.first_draft]);
      rows.q_factors[row] = normaliser(rows.q[row], key_size);
      rows.k_factors[row] = normaliser(rows.k[row], 1);
    }
    const bool chunked = kMayChunk && DeltaChunk::takes(rows);
    if (chunked) {
      chunk_.take_keys(rows);
    } else {
      for (int row = 0; row < count; ++row) {
        scale(rows.q[row], key_size, rows.q_factors[row]);
        scale(rows.k[row], key_size, rows.k_factors[row]);
      }
    }
    const Table<T> out = context_.table<T>(rule_.out);
    for (int member = 0; member < group(); ++member) {
      const int head = value_head(member);
      convolve(first, count, v_channel(head), rows.v);
      prepare_gates(first, head, rows);
      rows.draft_deltas = pending<float>(rule_.pending_deltas, head, value_size);
      advance_head(rows, head, first == 0, chunked);
      for (int row = 0; row < count; ++row) {
        T* target = out[row_at(first + row)] + head * value_size;
        convert(rows.v[row], value_size, target);
        if (has_row(first + row + kDeltaRows))
          prefetch(target + kDeltaRows * out.stride, value_size);
      }
    }
  }

  void advance_head(const DeltaRows& rows, int head, bool afresh, bool chunked) const {
    const Table<float> states = context_.table<float>(rule_.state);
    if (kMayChunk && chunked) chunk_.take_decays(rows);
    for (int column = 0; column < shape_.value_size; column += kBandColumns) {
      const int columns = std::min(kBandColumns, shape_.value_size - column);
      const int64_t offset = band_at(head, column);
      float* state = states[sequence_.slot] + offset;
      if (afresh) std::fill_n(state, columns * shape_.key_size, 0.0F);
      if (kMayChunk && chunked) {
        chunk_.advance_band(rows, column, state);
      } else {
        const auto advance = columns == kBandColumns ? advance_band<true> : advance_band<false>;
        advance(rows, column, columns, state, draft_state_, offset);
      }
    }
  }

  // The convolution's results at `count` positions.
  HWY_NOINLINE void convolve(int first, int count, int channel, const Table<float>& out) const {
    // The window ends on the last tap. If that leaves too few for the first, zeros fill it up.
    for (int tap = (conv_.taps - 1) % kWindow + 1 - kWindow; tap < conv_.taps; tap += kWindow) {
      add_taps(tap, first, count, channel, out);
    }
    // In one loop with the sums, too few vectors would be in flight.
    const float* end = out[count];
    for (float* x = out[0]; x < end; x += kLanes) store(rounded<T>(silu<T>(load(x))), x);
    const Table<T> kept = context_.table<T>(conv_.out);
    for (int row = 0; row < count && kept; ++row)
      convert(out[row], out.width, kept[row_at(first + row)] + channel);
  }

  // Slides kWindow taps down each vector of channels.
  HWY_INLINE void add_taps(int first_tap, int first, int count, int channel,
                           Table<float> out) const {
    const auto width = static_cast<int>(out.width);
    const T* rows[kDeltaRows + kWindow - 1];
    for (int row = 0; row < count + kWindow - 1; ++row) {
      const int position = first - (conv_.taps - 1) + first_tap + row;
      rows[row] = position < 0 || first_tap + row < 0 ? nullptr : x_[position] + channel;
      if (rows[row] == nullptr) continue;
      if (has_row(position + kDeltaRows)) prefetch(x_[position + kDeltaRows] + channel, width);
      if (is_short()) prefetch(rows[row] + width, width);  // the next head's
    }
    const SmallWeight weight = context_.small_weight(conv_.weight);
    for (int i = 0; i < width; i += kLanes) {
      const auto input = [&](int row) HWY_ATTR {
        return rows[row] == nullptr ? zeros() : load(rows[row] + i, width - i);
      };
      Vector taps[kWindow];
      Vector window[kWindow];
      HWY_UNROLL(4)
      for (int j = 0; j < kWindow; ++j) {
        const int64_t index = int64_t{first_tap + j} * shape_.channels() + channel + i;
        taps[j] = index < 0 ? zeros() : load(weight, index, width - i);
        hwy::Prefetch(weight.data + (index + width) * size_of(weight.dtype));  // the next head's
        window[j] = j == 0 ? zeros() : input(j - 1);
      }
      for (int row = 0; row < count; ++row) {
        Vector sum = first_tap > 0 ? load(out[row] + i) : zeros();
        HWY_UNROLL(4)
        for (int j = 0; j < kWindow; ++j) {
          window[j] = j + 1 < kWindow ? window[j + 1] : input(row + j);
          sum = hn::MulAdd(taps[j], window[j], sum);
        }
        store(sum, out[row] + i);
      }
    }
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
  DeltaChunk& chunk_;
};

template <class T>
void gdn_step(const Context& context, const Launch& launch) {
  const int heads = launch.find<op::DeltaRule>()->shape.key_heads;
  const int sequences = context.shape.sequences();
  // By head first, each thread's share has a part of every long sequence. By sequence first, it
  // reads the states and rings in the order in which they lie.
  const bool by_head = context.shape.long_sequences > 0;
  context.pool.run(heads * sequences, [&](int task, int thread) {
    const Sequence& sequence = context.sequences[by_head ? task % sequences : task / heads];
    GdnTask<T>(context, launch, sequence, by_head ? task / sequences : task % heads, thread).run();
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
