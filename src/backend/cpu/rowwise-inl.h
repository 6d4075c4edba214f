// The kernels that treat each row alone.

namespace strait::cpu::HWY_NAMESPACE {

// op::NormWeight, ready for the rows, streams or heads of one size.
class RmsNorm {
 public:
  RmsNorm(const Context& context, const op::NormWeight& norm, int64_t size)
      : weight_(context.small_weight(norm.weight)), norm_(norm), size_(size) {}

  template <class T>
  float inverse_rms(const T* x) const {
    return 1 / std::sqrt(sum_of_squares(x, size_) / static_cast<float>(size_) + norm_.epsilon);
  }

  template <class T>
  HWY_INLINE Vector at(const T* x, float inverse_rms, int64_t i, int64_t left) const {
    const Vector gain = hn::Add(load(weight_, i, left), splat(norm_.offset));
    return hn::Mul(hn::Mul(load(x + i, left), splat(inverse_rms)), gain);
  }

  // To each stream of a row. `out` may be `x`.
  template <class T>
  HWY_NOINLINE void apply(const T* x, int streams, T* out) const {
    for (int64_t end = size_; end <= streams * size_; end += size_) {
      const float factor = inverse_rms(x + end - size_);
      for (int64_t i = end - size_; i < end; i += kLanes)
        store(at(x, factor, i, end - i), out + i, end - i);
    }
  }

 private:
  SmallWeight weight_;
  op::NormWeight norm_;
  int64_t size_;
};

template <class T, class Combine>
HWY_INLINE void combine_rows(const T* a, const T* b, int64_t width, T* out, Combine combine) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store(combine(load(a + i, width - i), load(b + i, width - i)), out + i, width - i);
  }
}

template <class T, class Combine>
void elementwise(const Context& context, ValueId first, ValueId second, ValueId result,
                 Combine combine) {
  const Table<T> a = context.table<T>(first);
  const Table<T> b = context.table<T>(second);
  const Table<T> out = context.table<T>(result);
  context.for_rows(result, [&](int row) HWY_ATTR {
    combine_rows(a[row], b[row], out.width, out[row], combine);
  });
}

struct Plus {
  HWY_INLINE Vector operator()(Vector a, Vector b) const { return hn::Add(a, b); }
};
template <class T>
struct SiluTimes {
  HWY_INLINE Vector operator()(Vector gate, Vector up) const { return hn::Mul(silu<T>(gate), up); }
};
template <class T>
struct TimesSigmoid {
  HWY_INLINE Vector operator()(Vector x, Vector gate) const { return hn::Mul(x, sigmoid<T>(gate)); }
};

template <class T>
void add(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Add>();
  elementwise<T>(context, op.residual, op.update, op.out, Plus());
}

template <class T>
void swiglu(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::SwiGlu>();
  elementwise<T>(context, op.gate, op.up, op.out, SiluTimes<T>());
}

template <class T>
void sigmoid_gate(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::SigmoidGate>();
  elementwise<T>(context, op.x, op.gate, op.out, TimesSigmoid<T>());
}

template <class T>
void norm(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Norm>();
  const Table<T> x = context.table<T>(op.x);
  const Table<T> out = context.table<T>(op.out);
  const RmsNorm norm(context, op.norm, x.width / op.streams);
  context.for_rows(op.out, [&](int row) { norm.apply(x[row], op.streams, out[row]); });
}

template <class T>
void add_norm(const Context& context, const Launch& launch) {
  const auto& add = *launch.find<op::Add>();
  const auto& op = *launch.find<op::Norm>();
  const Table<T> residual = context.table<T>(add.residual);
  const Table<T> update = context.table<T>(add.update);
  const Table<T> out = context.table<T>(op.out);
  const Table<T> sum = context.table<T>(add.out) ? context.table<T>(add.out) : out;
  const RmsNorm norm(context, op.norm, sum.width / op.streams);
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    combine_rows(residual[row], update[row], sum.width, sum[row], Plus());
    if (out) norm.apply(sum[row], op.streams, out[row]);
  });
}

template <class T>
void gated_norm(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::GatedNorm>();
  const Table<T> x = context.table<T>(op.x);
  const Table<T> gate = context.table<T>(op.gate);
  const Table<T> out = context.table<T>(op.out);
  const int size = context.schedule.plan.weights[op.norm.weight].columns;
  const RmsNorm norm(context, op.norm, size);
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    for (int64_t head = 0; head < x.width; head += size) {
      const float factor = norm.inverse_rms(x[row] + head);
      for (int i = 0; i < size; i += kLanes) {
        const Vector z = load(gate[row] + head + i, size - i);
        const Vector opening = hn::Mul(op.sigmoid ? splat(1) : z, sigmoid<T>(z));
        store(hn::Mul(norm.at(x[row] + head, factor, i, size - i), opening), out[row] + head + i,
              size - i);
      }
    }
  });
}

// The cosines and sines of some of a position's angles, times the magnitude.
struct Turns {
  static constexpr int kMax = 64;

  Turns(const float* frequencies, int count, int position, float magnitude) {
    constexpr double kCircle = 2 * std::numbers::pi;
    for (int j = 0; j < count; ++j) {
      // Angles grow with the position, far past what the vector functions are accurate for.
      const double angle = static_cast<float>(position) * frequencies[j];
      sines[j] = static_cast<float>(angle - kCircle * std::nearbyint(angle * (1 / kCircle)));
    }
    for (int j = 0; j < count; j += kLanes) {
      Vector sine;
      Vector cosine;
      hn::SinCos(kFloats, load(sines + j, count - j), sine, cosine);
      store(hn::Mul(sine, splat(magnitude)), sines + j);
      store(hn::Mul(cosine, splat(magnitude)), cosines + j);
    }
  }

  float cosines[kMax];
  float sines[kMax];
};

template <class T>
void rotate(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Rotate>();
  const Table<T> x = context.table<T>(op.x);
  const Table<T> out = context.table<T>(op.out);
  const auto* frequencies =
      reinterpret_cast<const float*>(context.small_weight(op.frequencies).data);
  const int pairs = context.schedule.plan.weights[op.frequencies].columns;
  const bool normed = op.norm.weight != kNoWeight;
  const RmsNorm norm(context, op.norm, op.head_size);
  const auto input = [&](const T* head, float factor, int i, int left) HWY_ATTR {
    return normed ? norm.at(head, factor, i, left) : load(head + i, left);
  };
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    const int position = position_of_row(context.sequence_of_row(row), row) - op.lag;
    for (int first = 0; first == 0 || first < pairs; first += Turns::kMax) {
      const int count = std::min(Turns::kMax, pairs - first);
      const Turns turns(frequencies + first, count, position, op.magnitude);
      for (int64_t column = 0; column < x.width; column += op.head_size) {
        const T* head = x[row] + column;
        T* target = out[row] + column;
        const float factor = normed ? norm.inverse_rms(head) : 1;
        for (int j = 0; j < count; j += kLanes) {
          const Vector a = input(head, factor, first + j, count - j);
          const Vector b = input(head, factor, pairs + first + j, count - j);
          const Vector cosine = load(turns.cosines + j);
          const Vector sine = load(turns.sines + j);
          store(hn::NegMulAdd(b, sine, hn::Mul(a, cosine)), target + first + j, count - j);
          store(hn::MulAdd(a, sine, hn::Mul(b, cosine)), target + pairs + first + j, count - j);
        }
        for (int i = 2 * pairs; first == 0 && i < op.head_size; i += kLanes) {
          store(input(head, factor, i, op.head_size - i), target + i, op.head_size - i);
        }
      }
    }
  });
}

// One row of a table that a tied head has made into panels, or that is still row-major.
template <class W, class T>
void look_up(const Weight& table, const PackedMatrix& packed, int token, T* out) {
  if (!table.is_matrix) {
    const W* row = reinterpret_cast<const W*>(packed.data) + int64_t{token} * table.columns;
    return convert(row, table.columns, out);
  }
  const W* strip = reinterpret_cast<const W*>(packed.strip(0, token / kStripWidth));
  for (int term = 0; term < table.columns; ++term) {
    const W value = strip[interleaved_index(kDType<W>, token % kStripWidth, term, kStripWidth)];
    out[term] = hwy::ConvertScalarTo<T>(to_float(value));
  }
}

// For Embed and EmbedNext.
template <class T, class Embed>
void embed(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<Embed>();
  const Weight& table = context.schedule.plan.weights[op.table];
  const PackedMatrix packed = context.matrix(op.table);
  const Table<T> out = context.table<T>(op.out);
  const auto copy_row = table.quantised()             ? look_up_quantised<T>
                        : table.dtype == DType::kBF16 ? look_up<BF16, T>
                        : table.dtype == DType::kF16  ? look_up<F16, T>
                                                      : look_up<float, T>;
  context.for_rows(op.out, [&](int row) {
    const int32_t token = context.tokens[row];
    if constexpr (std::is_same_v<Embed, op::Embed>) {
      const Sequence& sequence = context.sequence_of_row(row);
      const int position = position_of_row(sequence, row);
      context.table<int32_t>(op.history)[context.page(sequence, position)][position % kPageTokens] =
          token;
    }
    copy_row(table, packed, token, out[row]);
  });
}

template <class T>
void select_outputs(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::SelectOutputs>();
  const Table<T> x = context.table<T>(op.x);
  const Table<T> out = context.table<T>(op.out);
  for (const Sequence& sequence : context.sequences) {
    const int first_row = sequence.first_row + sequence.rows - sequence.outputs;
    for (int i = 0; i < sequence.outputs; ++i) {
      convert(x[first_row + i], x.width, out[sequence.first_output + i]);
    }
  }
}

// No instruction set gathers 16-bit elements from memory.
template <class T>
void gather(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Gather>();
  const Table<T> x = context.table<T>(op.x);
  const Table<T> out = context.table<T>(op.out);
  const Table<int32_t> experts = context.table<int32_t>(op.experts);
  const auto* orders = reinterpret_cast<const int32_t*>(context.small_weight(op.order).data);
  const int64_t columns = context.schedule.plan.weights[op.order].columns;
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    for (int64_t first = 0; first < out.width; first += columns) {
      const int32_t* order = orders + (experts ? experts[row][first / columns] * columns : 0);
      const T* source = x[row] + first % x.width;
      T* target = out[row] + first;
#pragma GCC unroll 4
      for (int64_t i = 0; i < columns; ++i) target[i] = source[order[i]];
    }
  });
}

// Keeps the best logits so far in order, by insertion: most of them fail the first comparison.
template <class T>
void choose_experts(const T* logits, int experts, int chosen, int32_t* ids, float* best) {
  for (int expert = 0; expert < experts; ++expert) {
    const float logit = to_float(logits[expert]);
    if (expert >= chosen && !(logit > best[chosen - 1])) continue;
    int place = std::min(expert, chosen - 1);
    for (; place > 0 && logit > best[place - 1]; --place) {
      best[place] = best[place - 1];
      ids[place] = ids[place - 1];
    }
    best[place] = logit;
    ids[place] = expert;
  }
}

template <class T>
void route(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Route>();
  const Table<T> logits = context.table<T>(op.logits);
  const Table<int32_t> ids = context.table<int32_t>(op.experts);
  const Table<float> weights = context.table<float>(op.weights);
  context.for_rows(op.logits, [&](int row) HWY_ATTR {
    float* best = weights[row];
    choose_experts(logits[row], static_cast<int>(logits.width), op.chosen, ids[row], best);
    const float top = best[0];
    const float total = op.renormalise ? sum_of_exponentials(best, op.chosen, top)
                                       : sum_of_exponentials(logits[row], logits.width, top);
    for (int j = 0; j < op.chosen; ++j) best[j] = std::exp(best[j] - top) / total;
  });
}

template <class T>
void combine(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Combine>();
  const Table<T> routed = context.table<T>(op.routed);
  const Table<float> weights = context.table<float>(op.weights);
  const Table<T> shared = context.table<T>(op.shared);
  const Table<T> shared_gate = context.table<T>(op.shared_gate);
  const Table<T> out = context.table<T>(op.out);
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    const float opening = shared_gate ? sigmoid(to_float(*shared_gate[row])) : 0;
    for (int64_t i = 0; i < out.width; i += kLanes) {
      const int64_t left = out.width - i;
      Vector sum = zeros();
      for (int j = 0; j < weights.width; ++j) {
        sum = hn::MulAdd(splat(weights[row][j]), load(routed[row] + j * out.width + i, left), sum);
      }
      if (shared) sum = hn::MulAdd(splat(opening), load(shared[row] + i, left), sum);
      store(sum, out[row] + i, left);
    }
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
