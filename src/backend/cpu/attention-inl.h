// Attention over pages, with a running softmax.

namespace strait::cpu::HWY_NAMESPACE {

// A sequence's queries for one key head are numbered token by token, and within a token by head. A
// task takes a block of them through the pages. When decoding would leave threads idle, the pages
// are cut into parts, which are merged afterwards. f32 never does that, as the sums' order would
// then depend on the batch.
//
// In a sparse layer a row's pages are made of the tokens that it attends to. Rows that drop no
// block share theirs.
template <class T, class Cached>
class Attention {
 public:
  Attention(const Context& context, const Launch& launch)
      : context_(context),
        op_(*launch.find<op::Attend>()),
        size_(op_.head_size),
        group_(op_.heads / op_.kv_heads),
        stride_(attention_sum_stride(size_)),
        score_factor_(restoring(op_.scales.key) / std::sqrt(static_cast<float>(size_))),
        q_(context.table<T>(op_.q)),
        cache_(context, op_),
        chosen_(context.table<int32_t>(op_.blocks)),
        out_(context.table<T>(op_.out)),
        operands_(context.per_thread<float>(launch.scratch[0])),
        sums_(context.per_thread<float>(launch.scratch[1])),
        parts_(context.table<float>(launch.scratch[2]).data),
        first_tasks_(context.table<int32_t>(launch.scratch[3]).data),
        first_parts_(context.table<int32_t>(launch.scratch[4]).data),
        gathered_(chosen_ ? context.per_thread<Cached>(launch.scratch[5]) : Table<Cached>()) {}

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

  // How many tokens the row at this position attends to.
  int attended(int position) const {
    const int length = position + 1;
    if (!chosen_) return length;
    return static_cast<int>(
        std::min<int64_t>(length, chosen_.width * op_.block + length % op_.block));
  }
  int pages_of(const Sequence& sequence) const {
    return ceil_div(attended(sequence.position + sequence.rows - 1), kPageTokens);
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
    float* sums = parts > 1 ? part_sums(first_parts_[index] + part, queries)
                            : sums_[thread] + queries.count * kPageTokens;
    const int last = position_of(queries, queries.count - 1);
    const bool row_by_row = attended(last) <= last;
    for (int done = 0, count = 0; done < queries.count; done += count) {
      count = queries.count - done;
      if (row_by_row) count = std::min(count, group_ - (first + done) % group_);
      accumulate({sequence, queries.head, first + done, count}, part, parts, thread,
                 sums + done * stride_);
    }
    if (parts > 1) return;
    for (int i = 0; i < queries.count; ++i) finish(sums + i * stride_, head_of(out_, queries, i));
  }

  // A page's worth of the tokens that the last of the queries attends to.
  AttendedPage<Cached> page_of(const Queries& queries, int index, int thread) const {
    const Sequence& sequence = queries.sequence;
    const int position = position_of(queries, queries.count - 1);
    const int length = attended(position);
    const int first = index * kPageTokens;
    const int32_t* blocks = chosen_[sequence.first_row + position - sequence.position];
    const auto run_at = [&](int offset) {
      int token = first + offset;
      if (chosen_) {
        const int place = token / op_.block;
        const bool open = (place + 1) * op_.block > length;
        token += ((open ? position / op_.block : blocks[place]) - place) * op_.block;
      }
      return cache_.run_with(sequence, token, queries.head);
    };
    return {size_, cache_.run_tokens(), length - first, gathered_[thread], run_at};
  }

  void accumulate(const Queries& queries, int part, int parts, int thread, float* sums) const {
    auto* weights = reinterpret_cast<Operand*>(operands_[thread]);
    Operand* staged = weights + queries.count * kOperandStride;
    float* scores = sums_[thread];
    int lengths[kBlockRows];
    for (int i = 0; i < queries.count; ++i) {
      lengths[i] = attended(position_of(queries, i));
      stage_row<Layout>(head_of(q_, queries, i), size_, queries.count, i, staged);
      std::fill_n(sums + i * stride_, stride_, 0.0F);
      top_of(sums + i * stride_) = std::numeric_limits<float>::lowest();
    }
    const int length = attended(position_of(queries, queries.count - 1));
    const int pages = ceil_div(length, kPageTokens);
    const int first_page = pages * part / parts;
    const int end_page = pages * (part + 1) / parts;
    AttendedPage<Cached> next = page_of(queries, first_page, thread);
    for (int index = first_page; index < end_page; ++index) {
      const AttendedPage<Cached> page = next;
      if (index + 1 < end_page) next = page_of(queries, index + 1, thread);
      const int tokens = std::min(kPageTokens, length - index * kPageTokens);
      score(queries, page, next, tokens, staged, scores);
      for (int i = 0; i < queries.count; ++i) {
        const int visible = lengths[i] - index * kPageTokens;
        weigh(scores + i * kPageTokens, visible, sums + i * stride_, weights + i * kOperandStride);
      }
      for (int element = 0; element < size_; element += kPanelWidth) {
        Tile tile = tile_of(page.values(element), page.value_width(element),
                            page.upcoming((size_ + element) * kPageTokens, next));
        tile.depth = round_up(tokens, Layout::kTerms);
        tile.operands = weights;
        tile.sums = sums + element;
        tile.sum_stride = stride_;
        tile.resume = true;
        multiply(tile, queries.count);
      }
    }
  }

  void score(const Queries& queries, const AttendedPage<Cached>& page,
             const AttendedPage<Cached>& next, int tokens, const Operand* staged,
             float* scores) const {
    for (int token = 0; token < tokens; token += kPanelWidth) {
      const KeyPanel<Cached> keys = page.keys(token);
      const int depth = keys.depth();
      for (int term = 0; term == 0 || term < depth; term += page.key_terms()) {
        Tile tile = tile_of(keys.terms(term), kPanelWidth,
                            page.upcoming(token * size_ + term * kPanelWidth, next));
        tile.depth = std::min(page.key_terms(), depth - term);
        tile.operands =
            staged + term / kBlockDepth * queries.count * kOperandStride + term % kBlockDepth;
        tile.sums = scores + token;
        tile.sum_stride = kPageTokens;
        tile.resume = term > 0;
        multiply(tile, queries.count);
      }
      for (int i = 0; depth < size_ && i < queries.count; ++i) {
        keys.add_unpaired(head_of(q_, queries, i), scores + i * kPageTokens + token);
      }
    }
  }

  // Turns one query's scores on a page into softmax weights, and rescales its sums to match.
  HWY_INLINE void weigh(const float* scores, int visible, float* sums, Operand* weights) const {
    constexpr int kVectors = kPageTokens / kLanes;
    Vector scaled[kVectors];
    Vector tops = splat(-kInfinity);
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      scaled[v] = hn::Mul(load(scores + v * kLanes), splat(score_factor_));
      if (HWY_UNLIKELY(visible < kPageTokens))
        scaled[v] = mask_past(scaled[v], visible - v * kLanes);
      tops = hn::Max(tops, scaled[v]);
    }
    if (!hn::AllFalse(kFloats, hn::Gt(tops, splat(top_of(sums))))) {
      raise_top(sums, hn::ReduceMax(kFloats, tops));
    }
    const Vector top = splat(top_of(sums));
    Vector total = zeros();
    HWY_UNROLL(8)
    for (int v = 0; v < kVectors; ++v) {
      const Vector x = hn::Sub(scaled[v], top);
      // The fast one is within 7e-6, which is 500 times finer than bf16.
      const Vector weight =
          std::is_same_v<T, BF16> ? hn::FastExpMinusOrZero(kFloats, x) : hn::Exp(kFloats, x);
      store(weight, weights + v * kLanes);
      total = hn::Add(total, rounded<Operand>(weight));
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
  float score_factor_;
  Table<T> q_;
  KvPages<Cached> cache_;
  Table<int32_t> chosen_;  // false if attention is dense
  Table<T> out_;
  Table<float> operands_;
  Table<float> sums_;
  float* parts_;
  int32_t* first_tasks_;
  int32_t* first_parts_;
  Table<Cached> gathered_;
};

template <class T, class Cached>
void attend(const Context& context, const Launch& launch) {
  Attention<T, Cached>(context, launch).run();
}

}  // namespace strait::cpu::HWY_NAMESPACE
