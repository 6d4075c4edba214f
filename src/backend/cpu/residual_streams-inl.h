// The kernels of a residual that is several streams, and of the n-gram embedding that feeds them.

namespace strait::cpu::HWY_NAMESPACE {

template <class T>
void scaled_silu(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Silu>();
  const Table<T> x = context.table<T>(op.x);
  const Table<T> out = context.table<T>(op.out);
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    for (int64_t i = 0; i < out.width; i += kLanes) {
      const int64_t left = out.width - i;
      store(silu<T>(hn::Mul(load(x[row] + i, left), splat(op.factor))), out[row] + i, left);
    }
  });
}

// out = base + factor * x. A null `base` is zero.
template <class T>
HWY_NOINLINE void add_scaled(const T* base, float factor, const T* x, int64_t count, T* out) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vector before = base != nullptr ? load(base + i, count - i) : zeros();
    store(hn::MulAdd(splat(factor), load(x + i, count - i), before), out + i, count - i);
  }
}

template <class T>
void inject(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Inject>();
  const Table<T> streams = context.table<T>(op.streams);
  const Table<T> gates = context.table<T>(op.gates);
  const Table<T> update = context.table<T>(op.update);
  const Table<T> out = context.table<T>(op.out);
  const int64_t size = update.width;
  const int64_t count = out.width / size;
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    for (int64_t s = 0; s < count; ++s) {
      const float weight =
          gates ? 2 * sigmoid(to_float(gates[row][s]) / static_cast<float>(count)) : 1;
      add_scaled(streams ? streams[row] + s * size : nullptr, weight, update[row], size,
                 out[row] + s * size);
    }
  });
}

template <class T>
void mix_streams(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::MixStreams>();
  const Table<T> streams = context.table<T>(op.streams);
  const Table<T> gates = context.table<T>(op.gates);
  const Table<T> out = context.table<T>(op.out);
  const float share = static_cast<float>(out.width) / static_cast<float>(streams.width);
  context.for_rows(op.streams, [&](int row) HWY_ATTR {
    for (int64_t i = 0; i < out.width; i += kLanes) {
      const int64_t left = out.width - i;
      Vector sum = zeros();
      for (int64_t column = i; column < streams.width; column += out.width) {
        sum = hn::MulAdd(load(streams[row] + column, left),
                         sigmoid<T>(load(gates[row] + column, left)), sum);
      }
      store(hn::Mul(sum, splat(share)), out[row] + i, left);
    }
  });
}

template <class T>
void gate_streams(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::GateStreams>();
  const Table<T> key = context.table<T>(op.key);
  const Table<T> query = context.table<T>(op.query);
  const Table<T> value = context.table<T>(op.value);
  const Table<T> out = context.table<T>(op.out);
  const int64_t size = value.width;
  context.for_rows(op.out, [&](int row) HWY_ATTR {
    for (int64_t first = 0; first < out.width; first += size) {
      Vector products = zeros();
      for (int64_t i = 0; i < size; i += kLanes) {
        products = hn::MulAdd(load(key[row] + first + i, size - i),
                              load(query[row] + first + i, size - i), products);
      }
      constexpr float kLeastMatch = 1e-6F;
      const float match = sum_of_lanes(products) / std::sqrt(static_cast<float>(size));
      const float root = std::sqrt(std::max(std::abs(match), kLeastMatch));
      add_scaled<T>(nullptr, sigmoid(match == 0 ? 0 : std::copysign(root, match)), value[row], size,
                    out[row] + first);
    }
  });
}

template <class T>
void embed_ngrams(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::EmbedNgrams>();
  const HostTable& table = *context.host_tables[op.table];
  const Table<int32_t> history = context.table<int32_t>(op.history);
  const Table<T> out = context.table<T>(op.out);
  context.for_rows(op.out, [&](int row) {
    const Sequence& sequence = context.sequence_of_row(row);
    const auto token_at = [&](int position) {
      return history[context.page(sequence, position)][position % kPageTokens];
    };
    std::array<int64_t, kMaxNgramHeads> room;
    const std::span<int64_t> found = std::span(room).first(op.hash.heads());
    op.hash.find_rows(position_of_row(sequence, row), token_at, found);
    table.gather(found, kDType<T>, reinterpret_cast<std::byte*>(out[row]));
  });
}

// Loading has sorted the weight by tap.
template <class T>
void convolve(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Convolve>();
  const SmallWeight weight = context.small_weight(op.weight);
  const Table<T> out = context.table<T>(op.out);
  const int reach = (op.taps - 1) * op.dilation;
  for_rows_with_ring<T>(context, op, reach, [&](int row, int position, const Ring<T>& x) HWY_ATTR {
    constexpr int64_t kBand = 512;
    for (int64_t first = 0; first < out.width; first += kBand) {
      const int64_t count = std::min(kBand, out.width - first);
      float sums[kBand] = {};
      for (int tap = 0; tap < op.taps; ++tap) {
        const int source = position - reach + tap * op.dilation;
        if (source < 0) continue;
        const T* input = x[source] + first;
        for (int64_t i = 0; i < count; i += kLanes) {
          const Vector factor = load(weight, tap * out.width + first + i, count - i);
          store(hn::MulAdd(factor, load(input + i, count - i), load(sums + i)), sums + i);
        }
      }
      for (int64_t i = 0; i < count; i += kLanes) {
        store(silu<T>(load(sums + i)), out[row] + first + i, count - i);
      }
    }
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
