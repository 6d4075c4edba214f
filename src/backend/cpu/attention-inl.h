// Flash attention over pages. The cache holds keys and values as panels, so both products are the
// tiles that projections use.

namespace strait::cpu::HWY_NAMESPACE {

// One key head's share of a page. Values come first, as panels of kPanelWidth elements whose terms
// are tokens; the last may be narrower, and a tile that reads past it lands in the keys. Keys are
// panels of kPanelWidth tokens whose terms are elements. A last element that has no partner to form
// a pair with follows them, token by token.
template <class T>
class HeadPage {
 public:
  static constexpr int kTogether = terms_together(kDType<T>);

  HeadPage(const Table<T>& cache, int page, int head, int size)
      : values_(cache[page] + int64_t{2} * kPageTokens * size * head), size_(size) {}

  int key_depth() const { return size_ - size_ % kTogether; }
  T* key_panel(int token) const { return values_ + kPageTokens * size_ + token * key_depth(); }
  T* unpaired_keys() const { return key_panel(kPageTokens); }
  T* value_panel(int element) const { return values_ + kPageTokens * element; }
  int value_width(int element) const { return std::min(kPanelWidth, size_ - element); }

  template <class From>
  void write(int token, const From* key, const From* value, op::KvScales scales) const {
    T* keys = key_panel(token - token % kPanelWidth) + token % kPanelWidth * kTogether;
    for (int i = 0; i < key_depth(); i += kTogether) {
      T together[kTogether];
      for (int j = 0; j < kTogether; ++j) together[j] = stored(key[i + j], scales.key);
      std::memcpy(keys + i * kPanelWidth, together, sizeof(together));
    }
    if (key_depth() < size_) unpaired_keys()[token] = stored(key[size_ - 1], scales.key);
    // Tiles take tokens in pairs, and zero times a stale partner might be NaN.
    const bool opens_pair = kTogether == 2 && token % 2 == 0;
    for (int first = 0; first < size_; first += kPanelWidth) {
      const int width = value_width(first);
      T* values = value_panel(first) + interleaved_index(kDType<T>, 0, token, width);
      if (opens_pair) std::memset(static_cast<void*>(values), 0, 2 * width * sizeof(T));
      for (int i = 0; i < width; ++i)
        values[i * kTogether] = stored(value[first + i], scales.value);
    }
  }

 private:
  template <class From>
  static T stored(From element, float scale) {
    if constexpr (std::is_same_v<T, Fp8>) {
      return Fp8{float_to_fp8(to_float(element) / scale)};
    } else {
      return element;
    }
  }

  T* values_;
  int size_;
};

// The launch after it attends, and knows the heads.
template <class T, class Cached>
void store_kv(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::StoreKv>();
  const int size = std::next(&launch)->find<op::Attend>()->head_size;
  const Table<T> k = context.table<T>(op.k);
  const Table<T> v = context.table<T>(op.v);
  const Table<Cached> cache = context.table<Cached>(op.cache);
  context.for_rows(op.k, [&](int first_row) {
    // The two tokens of a pair go together, and in order.
    const Sequence& sequence = context.sequence_of_row(first_row);
    const int start = position_of_row(sequence, first_row);
    if (start % 2 != 0 && first_row != sequence.first_row) return;
    const int end = std::min((start | 1) + 1, sequence.position + sequence.rows);
    for (int position = start, row = first_row; position < end; ++position, ++row) {
      for (int head = 0; head * size < k.width; ++head) {
        HeadPage<Cached>(cache, context.page(sequence, position), head, size)
            .write(position % kPageTokens, k[row] + head * size, v[row] + head * size, op.scales);
      }
    }
  });
}

// A sequence's queries for one key head are numbered token by token, and within a token by head. A
// task takes a block of them through the pages. When decoding would leave threads idle, the pages
// are cut into parts, which are merged afterwards. f32 never does that, as the sums' order would
// then depend on the batch.
template <class T, class Cached>
class Attention {
 public:
  Attention(const Context& context, const Launch& launch)
      : context_(context),
        op_(*launch.find<op::Attend>()),
        size_(op_.head_size),
        group_(op_.heads / op_.kv_heads),
        stride_(attention_sum_stride(size_)),
        q_(context.table<T>(op_.q)),
        cache_(context.table<Cached>(op_.cache)),
        out_(context.table<T>(op_.out)),
        operands_(context.per_thread<float>(launch.scratch[0])),
        sums_(context.per_thread<float>(launch.scratch[1])),
        parts_(context.table<float>(launch.scratch[2]).data),
        first_tasks_(context.table<int32_t>(launch.scratch[3]).data),
        first_parts_(context.table<int32_t>(launch.scratch[4]).data) {}

  void run() {
    const auto sequences = static_cast<int>(context_.sequences.size());
    divide_work();
    context_.pool.run(first_tasks_[sequences], [&](int task, int thread) {
      const int32_t* next = std::upper_bound(first_tasks_, first_tasks_ + sequences, task);
      run_task(static_cast<int>(next - first_tasks_) - 1, task - next[-1], thread);
    });
    for (int index = 0; index < sequences; ++index) {
      if (part_count(index) > 1) merge_parts(index);
    }
  }

 private:
  static constexpr bool kFp8 = std::is_same_v<Cached, Fp8>;
  using Layout = LayoutFor<T, std::conditional_t<kFp8, F16, T>>;
  using Operand = Layout::Operand;
  static constexpr int kLeastPartPages = 2;

  struct Queries {
    const Sequence& sequence;
    int head;
    int first;
    int count;
  };

  static int pages_of(const Sequence& sequence) {
    return ceil_div(sequence.position + sequence.rows, kPageTokens);
  }
  int blocks_of(const Sequence& sequence) const {
    return ceil_div(sequence.rows * group_, kBlockRows);
  }
  int part_count(int index) const {
    return std::max(first_parts_[index + 1] - first_parts_[index], 1);
  }
  int position_of(const Queries& queries, int i) const {
    return queries.sequence.position + (queries.first + i) / group_;
  }
  T* head_of(const Table<T>& table, const Queries& queries, int i) const {
    const int query = queries.first + i;
    return table[queries.sequence.first_row + query / group_] +
           (queries.head * group_ + query % group_) * size_;
  }
  float& top_of(float* sums) const { return sums[stride_ - 2]; }
  float& total_of(float* sums) const { return sums[stride_ - 1]; }

  float* part_sums(int part, const Queries& queries) const {
    const int rows = std::min(context_.schedule.options.limits.rows, kMaxShortRows);
    return parts_ +
           ((int64_t{part} * op_.kv_heads + queries.head) * rows * group_ + queries.first) *
               stride_;
  }

  // A panel of the cache has its two strips side by side within each term.
  static Tile tile_of(const Cached* panel, int width, const Cached* upcoming) {
    return {.weights = panel,
            .strip_bytes = kStripWidth * Layout::kTerms * sizeof(Cached),
            .term_bytes = width * static_cast<int>(sizeof(Cached)),
            .columns = kPanelWidth,
            .upcoming = (upcoming - panel) * static_cast<int64_t>(sizeof(Cached))};
  }

  // What turns the tiles' sums into those of the numbers that were cached.
  static float restoring(float scale) { return kFp8 ? scale * kFp8Shortfall : 1; }

  static void multiply(Tile tile, int rows) {
    if constexpr (kFp8) {
      HWY_ALIGN F16 halves[kBlockDepth * kPanelWidth];
      // A narrow panel's last term is read as wide as any other.
      const int count = (tile.depth - 1) * tile.term_bytes + kPanelWidth;
      constexpr hn::Repartition<int16_t, Floats> kWords;
      HWY_UNROLL(4)
      for (int i = 0; i < count; i += 2 * kLanes) {
        hn::Store(load_fp8_as_f16(kWords, static_cast<const int8_t*>(tile.weights) + i), kWords,
                  reinterpret_cast<int16_t*>(halves) + i);
      }
      tile.upcoming +=
          reinterpret_cast<intptr_t>(tile.weights) - reinterpret_cast<intptr_t>(halves);
      tile.weights = halves;
      tile.strip_bytes *= sizeof(F16);
      tile.term_bytes *= sizeof(F16);
      multiply_rows<Layout>(tile, rows);
    } else {
      multiply_rows<Layout>(tile, rows);
    }
  }

  void divide_work() {
    int64_t short_pages = 0;
    for (int index = 0; index < context_.shape.short_sequences; ++index) {
      short_pages += pages_of(context_.sequences[index]);
    }
    const int threads = context_.pool.threads();
    const bool may_cut = !std::is_same_v<T, float> && threads > 1;
    const int64_t most_parts = max_context_parts(threads, op_.kv_heads);
    first_tasks_[0] = first_parts_[0] = 0;
    for (int index = 0; const Sequence& sequence : context_.sequences) {
      int parts = 0;
      if (may_cut && index < context_.shape.short_sequences) {
        const int pages = pages_of(sequence);
        parts = std::min<int>(pages * most_parts / short_pages, pages / kLeastPartPages);
      }
      first_parts_[index + 1] = first_parts_[index] + parts;
      first_tasks_[index + 1] =
          first_tasks_[index] + op_.kv_heads * blocks_of(sequence) * part_count(index);
      ++index;
    }
  }

  void run_task(int index, int task, int thread) const {
    const Sequence& sequence = context_.sequences[index];
    const int parts = part_count(index);
    const int blocks = blocks_of(sequence);
    const int part = task % parts;
    // Later blocks see more pages. They come first, which leaves the small tasks to be stolen.
    const int first = (blocks - 1 - task / parts % blocks) * kBlockRows;
    const Queries queries{sequence, task / parts / blocks, first,
                          std::min(kBlockRows, sequence.rows * group_ - first)};
    const int pages = position_of(queries, queries.count - 1) / kPageTokens + 1;
    float* sums = parts > 1 ? part_sums(first_parts_[index] + part, queries)
                            : sums_[thread] + queries.count * kPageTokens;
    accumulate(queries, pages * part / parts, pages * (part + 1) / parts, thread, sums);
    if (parts > 1) return;
    for (int i = 0; i < queries.count; ++i) finish(sums + i * stride_, head_of(out_, queries, i));
  }

  void accumulate(const Queries& queries, int first_page, int end_page, int thread,
                  float* sums) const {
    auto* weights = reinterpret_cast<Operand*>(operands_[thread]);
    Operand* staged = weights + queries.count * kOperandStride;
    float* scores = sums_[thread];
    for (int i = 0; i < queries.count; ++i) {
      stage_row<Layout>(head_of(q_, queries, i), size_, queries.count, i, staged);
      std::fill_n(sums + i * stride_, stride_, 0.0F);
      top_of(sums + i * stride_) = std::numeric_limits<float>::lowest();
    }
    const auto page_at = [&](int index) {
      return HeadPage<Cached>(cache_, context_.page(queries.sequence, index * kPageTokens),
                              queries.head, size_);
    };
    const int length = position_of(queries, queries.count - 1) + 1;
    for (int index = first_page; index < end_page; ++index) {
      const HeadPage<Cached> page = page_at(index);
      const int tokens = std::min(kPageTokens, length - index * kPageTokens);
      score(queries, page, tokens, staged, scores);
      for (int i = 0; i < queries.count; ++i) {
        const int visible = position_of(queries, i) + 1 - index * kPageTokens;
        weigh(scores + i * kPageTokens, visible, sums + i * stride_, weights + i * kOperandStride);
      }
      const Cached* next_keys = page_at(std::min(index + 1, end_page - 1)).key_panel(0);
      for (int element = 0; element < size_; element += kPanelWidth) {
        Tile tile = tile_of(page.value_panel(element), page.value_width(element),
                            next_keys + element * kPageTokens);
        tile.depth = round_up(tokens, Layout::kTerms);
        tile.operands = weights;
        tile.sums = sums + element;
        tile.sum_stride = stride_;
        tile.resume = true;
        multiply(tile, queries.count);
      }
    }
  }

  void score(const Queries& queries, const HeadPage<Cached>& page, int tokens,
             const Operand* staged, float* scores) const {
    const int depth = page.key_depth();
    for (int token = 0; token < tokens; token += kPanelWidth) {
      for (int term = 0; term == 0 || term < depth; term += kBlockDepth) {
        Tile tile = tile_of(page.key_panel(token) + term * kPanelWidth, kPanelWidth,
                            page.value_panel(0) + token * depth + term * kPanelWidth);
        tile.depth = std::min(kBlockDepth, depth - term);
        tile.operands = staged + term / kBlockDepth * queries.count * kOperandStride;
        tile.sums = scores + token;
        tile.sum_stride = kPageTokens;
        tile.resume = term > 0;
        multiply(tile, queries.count);
      }
    }
    if constexpr (HeadPage<Cached>::kTogether == 2) {
      for (int i = 0; depth < size_ && i < queries.count; ++i) {
        const float last = to_float(head_of(q_, queries, i)[depth]);
        for (int token = 0; token < tokens; ++token) {
          scores[i * kPageTokens + token] += last * to_float(page.unpaired_keys()[token]);
        }
      }
    }
  }

  // Turns one query's scores on a page into softmax weights, and rescales its sums to match.
  void weigh(const float* scores, int visible, float* sums, Operand* weights) const {
    const float factor = restoring(op_.scales.key) / std::sqrt(static_cast<float>(size_));
    const float page_top = maximum(scores, std::min(visible, kPageTokens)) * factor;
    if (page_top > top_of(sums)) raise_top(sums, page_top);
    const Vector top = splat(top_of(sums));
    Vector total = zeros();
    for (int token = 0; token < kPageTokens; token += kLanes) {
      const Vector score = hn::MulSub(load(scores + token), splat(factor), top);
      const Vector weight = rounded<Operand>(hn::Exp(kFloats, mask_past(score, visible - token)));
      store(weight, weights + token);
      total = hn::Add(total, weight);
    }
    total_of(sums) += sum_of_lanes(total);
  }

  void raise_top(float* sums, float top) const {
    const float factor = std::exp(top_of(sums) - top);
    scale(sums, size_, factor);
    total_of(sums) *= factor;
    top_of(sums) = top;
  }

  void finish(float* sums, T* out) const {
    scale(sums, size_, restoring(op_.scales.value) / total_of(sums));
    convert(sums, size_, out);
  }

  void merge_parts(int index) const {
    const Sequence& sequence = context_.sequences[index];
    for (int head = 0; head < op_.kv_heads; ++head) {
      for (int query = 0; query < sequence.rows * group_; ++query) {
        const Queries one{sequence, head, query, 1};
        float* sums = part_sums(first_parts_[index], one);
        for (int part = first_parts_[index] + 1; part < first_parts_[index + 1]; ++part) {
          float* more = part_sums(part, one);
          if (top_of(more) > top_of(sums)) raise_top(sums, top_of(more));
          const float factor = std::exp(top_of(more) - top_of(sums));
          for (int i = 0; i < size_; i += kLanes) {
            store(hn::MulAdd(load(more + i), splat(factor), load(sums + i)), sums + i);
          }
          total_of(sums) += factor * total_of(more);
        }
        finish(sums, head_of(out_, one, 0));
      }
    }
  }

  const Context& context_;
  const op::Attend& op_;
  int size_;
  int group_;
  int stride_;
  Table<T> q_;
  Table<Cached> cache_;
  Table<T> out_;
  Table<float> operands_;
  Table<float> sums_;
  float* parts_;
  int32_t* first_tasks_;
  int32_t* first_parts_;
};

template <class T, class Cached>
void attend(const Context& context, const Launch& launch) {
  Attention<T, Cached>(context, launch).run();
}

}  // namespace strait::cpu::HWY_NAMESPACE
