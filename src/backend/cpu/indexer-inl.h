// The indexer, which keeps a key for each block and chooses the blocks that attention reads.

namespace strait::cpu::HWY_NAMESPACE {

template <class T>
void pool_keys(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::PoolKeys>();
  const Table<T> out = context.table<T>(op.out);
  const int reach = op.block - 1;
  for_rows_with_ring<T>(context, op, reach, [&](int row, int position, const Ring<T>& x) HWY_ATTR {
    const bool ends_block = position % op.block == reach;
    for (int64_t i = 0; i < out.width; i += kLanes) {
      Vector sum = zeros();
      for (int source = position - reach; ends_block && source <= position; ++source) {
        sum = hn::Add(sum, load(x[source] + i, out.width - i));
      }
      store(hn::Mul(sum, splat(1 / static_cast<float>(op.block))), out[row] + i, out.width - i);
    }
  });
}

// A page holds its blocks' keys as strips, so a tile may take its two from different pages. With
// long blocks the strips are narrow, and a tile's other columns read whatever follows them.
template <class T>
class BlockKeys {
 public:
  BlockKeys(const Context& context, ValueId cache, int block)
      : context_(context),
        cache_(context.table<T>(cache)),
        block_(block),
        size_(static_cast<int>(cache_.width) / (kPageTokens / block)) {}

  int size() const { return size_; }
  int strip_width() const { return std::min(kStripWidth, kPageTokens / block_); }

  KeyPanel<T> strip(const Sequence& sequence, int index) const {
    const int position = index * strip_width() * block_;
    return {cache_[context_.page(sequence, position)] + position % kPageTokens / block_ * size_,
            size_, strip_width()};
  }

 private:
  const Context& context_;
  Table<T> cache_;
  int block_;
  int size_;
};

template <class T>
void store_block_keys(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::StoreBlockKeys>();
  const Table<T> keys = context.table<T>(op.keys);
  const BlockKeys<T> cache(context, op.cache, op.block);
  context.for_rows(op.keys, [&](int row) {
    const Sequence& sequence = context.sequence_of_row(row);
    const int position = position_of_row(sequence, row);
    if ((position + 1) % op.block != 0) return;
    const int block = position / op.block;
    cache.strip(sequence, block / cache.strip_width())
        .write(block % cache.strip_width(), keys[row]);
  });
}

// Scores are never negative, so their bits are in the same order as integers.
using Ranks = hn::RebindToSigned<Floats>;

HWY_INLINE hn::Mask<Ranks> above(const float* scores, int32_t rank) {
  return hn::Gt(hn::BitCast(Ranks(), load(scores)), hn::Set(Ranks(), rank));
}

HWY_NOINLINE inline int count_above(const float* scores, int count, int32_t rank) {
  auto counts = hn::Zero(Ranks());
  HWY_UNROLL(4)
  for (int i = 0; i < count; i += kLanes) {
    counts = hn::Sub(counts, hn::VecFromMask(Ranks(), above(scores + i, rank)));
  }
  return hn::ReduceSum(Ranks(), counts);
}

// Lists the places of the highest scores, which outnumber the list and have room for a vector more.
// The cut is found bit by bit, in at most 31 passes that no clustering of the scores can upset.
HWY_NOINLINE inline void list_highest(float* scores, int count, std::span<int32_t> list) {
  const auto wanted = static_cast<int>(list.size());
  store(splat(-1), scores + count);
  int32_t cut = 0;
  for (int32_t bit = 1 << 30; bit > 0; bit /= 2) {
    const int reaching = count_above(scores, count, cut + (bit - 1));
    if (reaching >= wanted) cut += bit;
    if (reaching == wanted) break;
  }
  int ties = wanted - count_above(scores, count, cut);
  for (int first = 0, listed = 0; listed < wanted; first += kLanes) {
    const auto candidates = above(scores + first, ties > 0 ? cut - 1 : cut);
    for (uint64_t lanes = hn::BitsFromMask(Ranks(), candidates); lanes != 0; lanes &= lanes - 1) {
      const int place = first + std::countr_zero(lanes);
      if (std::bit_cast<int32_t>(scores[place]) > cut || ties-- > 0) list[listed++] = place;
    }
  }
}

// The step's rows go through in waves: as many as there is room for the scores of. A task scores a
// few rows against a part of their keys, so a lone row also keeps all threads busy.
template <class T>
class BlockSelection {
 public:
  BlockSelection(const Context& context, const Launch& launch)
      : context_(context),
        op_(*launch.find<op::SelectBlocks>()),
        multiplier_(Multiplier<T>::of(kDType<T>)),
        keys_(context, op_.cache, op_.block),
        q_(context.table<T>(op_.q)),
        out_(context.table<int32_t>(op_.out)),
        operands_(context.per_thread<float>(launch.scratch[0])),
        sums_(context.per_thread<float>(launch.scratch[1])),
        scores_(context.table<float>(launch.scratch[2]).data) {}

  void run() const {
    const int rows = context_.shape.rows();
    const int wave = indexer_wave_rows(op_.heads, context_.schedule.options);
    for (int first = 0; first < rows; first += wave) run_wave(first, std::min(rows, first + wave));
  }

 private:
  int blocks_of(int row) const {
    return (position_of_row(context_.sequence_of_row(row), row) + 1) / op_.block;
  }

  void run_wave(int first, int end) const {
    int most_blocks = 0;
    for (int row = first; row < end; ++row) most_blocks = std::max(most_blocks, blocks_of(row));
    const Table<float> scores{scores_, indexer_score_stride(most_blocks)};
    const auto list = [&](int index, int) { list_blocks(first + index, scores[index]); };
    if (most_blocks <= out_.width) {
      for (int index = 0; index < end - first; ++index) list(index, 0);
      return;
    }
    const int task_rows = indexer_task_rows(op_.heads);
    const int groups = ceil_div(end - first, task_rows);
    const int parts = ceil_div(4 * context_.pool.threads(), groups);
    // Neighbouring tasks share their keys.
    context_.pool.run(groups * parts, [&](int task, int thread) {
      const int start = first + task % groups * task_rows;
      for (int row = start, count = 0; row < std::min(end, start + task_rows); row += count) {
        const Sequence& sequence = context_.sequence_of_row(row);
        count = std::min({end, start + task_rows, sequence.first_row + sequence.rows}) - row;
        score(row, count, task / groups, parts, thread, {scores[row - first], scores.stride});
      }
    });
    context_.pool.run(end - first, list);
  }

  void list_blocks(int row, float* scores) const {
    const int blocks = blocks_of(row);
    const std::span<int32_t> list(out_[row], out_.width);
    if (blocks > out_.width) return list_highest(scores, blocks, list);
    std::iota(list.begin(), list.begin() + blocks, 0);
    std::fill(list.begin() + blocks, list.end(), op::SelectBlocks::kNoBlock);
  }

  const T* query(int first_row, int index) const {
    return q_[first_row + index / op_.heads] + index % op_.heads * keys_.size();
  }

  // Some rows of one sequence. All are scored as far as the last, past what the others see.
  void score(int first_row, int rows, int part, int parts, int thread, Table<float> scores) const {
    const int blocks = blocks_of(first_row + rows - 1);
    if (blocks <= out_.width) return;
    const int queries = rows * op_.heads;
    for (int i = 0; i < queries; ++i) {
      multiplier_.stage(query(first_row, i), keys_.size(), queries, i, operands_[thread]);
    }
    const Sequence& sequence = context_.sequence_of_row(first_row);
    const int width = keys_.strip_width();
    const int strips = ceil_div(blocks, width);
    const auto strip_at = [&](int index) {
      return keys_.strip(sequence, std::min(index, strips - 1));
    };
    const int64_t panels = ceil_div(strips, 2);
    const auto start_of = [&](int index) { return 2 * static_cast<int>(panels * index / parts); };
    for (int first = start_of(part), end = start_of(part + 1); first < end; first += 2) {
      const KeyPanel<T> pair[] = {strip_at(first), strip_at(first + 1)};
      multiply(pair[0], pair[1], strip_at(first + 2), queries, thread);
      for (int half = 0; half < 2; ++half) {
        float* products = sums_[thread] + half * kStripWidth;
        for (int i = 0; pair[half].depth() < keys_.size() && i < queries; ++i) {
          pair[half].add_unpaired(query(first_row, i), products + i * kPanelWidth);
        }
        for (int row = 0; row < rows; ++row) {
          sum_heads(products + row * op_.heads * kPanelWidth, width,
                    scores[row] + (first + half) * width);
        }
      }
    }
  }

  void multiply(const KeyPanel<T>& low, const KeyPanel<T>& high, const KeyPanel<T>& next,
                int queries, int thread) const {
    constexpr int kBytes = sizeof(T);
    const auto* operands = reinterpret_cast<const std::byte*>(operands_[thread]);
    for (int term = 0; term == 0 || term < low.depth(); term += kBlockDepth) {
      multiplier_.multiply({.weights = low.terms(term),
                            .strip_bytes = (high.data - low.data) * kBytes,
                            .term_bytes = low.width * kBytes,
                            .depth = std::min(kBlockDepth, low.depth() - term),
                            .operands = operands,
                            .sums = sums_[thread],
                            .sum_stride = kPanelWidth,
                            .resume = term > 0,
                            .upcoming = (next.data - low.data) * kBytes},
                           queries);
      operands += queries * kOperandStride * multiplier_.operand_bytes;
    }
  }

  void sum_heads(const float* products, int width, float* scores) const {
    for (int i = 0; i < width; i += kLanes) {
      Vector sum = zeros();
      for (int head = 0; head < op_.heads; ++head) {
        sum = hn::Add(sum, hn::Max(load(products + head * kPanelWidth + i), zeros()));
      }
      // Not even a NaN may have its sign set, or a list could come out short.
      store(hn::Abs(sum), scores + i, width - i);
    }
  }

  const Context& context_;
  const op::SelectBlocks& op_;
  Multiplier<T> multiplier_;
  BlockKeys<T> keys_;
  Table<T> q_;
  Table<int32_t> out_;
  Table<float> operands_;
  Table<float> sums_;
  float* scores_;
};

template <class T>
void select_blocks(const Context& context, const Launch& launch) {
  BlockSelection<T>(context, launch).run();
}

}  // namespace strait::cpu::HWY_NAMESPACE
