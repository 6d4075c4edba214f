// The layout of attention's cache. It holds keys and values as panels, so both of attention's
// products are the tiles that projections use.

namespace strait::cpu::HWY_NAMESPACE {

// The keys and values of some consecutive tokens, for one key head. Values come first, as panels of
// kPanelWidth elements whose terms are tokens; the last may be narrower, and a tile that reads past
// it lands in the keys. A run of one token is just its value and then its key.
template <class T>
class TokenRun {
 public:
  static constexpr int kTogether = KeyPanel<T>::kTogether;

  TokenRun(T* data, int size, int tokens) : data_(data), size_(size), tokens_(tokens) {}

  T* data() const { return data_; }

  // The one that starts with this token.
  KeyPanel<T> key_panel(int token) const {
    return {data_ + (tokens_ + token) * size_, size_, std::min(tokens_, kPanelWidth)};
  }
  T* value_panel(int element) const { return data_ + tokens_ * element; }
  int value_width(int element) const { return std::min(kPanelWidth, size_ - element); }

  template <class From>
  HWY_NOINLINE void write(int token, const From* key, const From* value,
                          op::KvScales scales) const {
    key_panel(token - token % kPanelWidth).write(token % kPanelWidth, key, scales.key);
    // Tiles take tokens in pairs, and zero times a stale partner might be NaN.
    const int together = std::min(kTogether, tokens_);
    const bool opens_pair = together == 2 && token % 2 == 0;
    for (int first = 0; first < size_; first += kPanelWidth) {
      const int width = value_width(first);
      T* values = value_panel(first) + interleaved_index(kDType<T>, 0, token, width);
      if (opens_pair) std::memset(static_cast<void*>(values), 0, 2 * width * sizeof(T));
      for (int i = 0; i < width; ++i)
        values[i * together] = as_cached<T>(value[first + i], scales.value);
    }
  }

 private:
  T* data_;
  int size_;
  int tokens_;
};

// A key head's share of a page is one run. In a sparse layer it is a run for each block, so that
// no cache line of a chosen block holds tokens that were not chosen.
template <class T>
class KvPages {
 public:
  KvPages(const Context& context, const op::Attend& op)
      : context_(context),
        cache_(context.table<T>(op.cache)),
        size_(op.head_size),
        run_tokens_(op.blocks == kNoValue ? kPageTokens : std::min(op.block, kPanelWidth)) {}

  int run_tokens() const { return run_tokens_; }

  TokenRun<T> run_with(const Sequence& sequence, int position, int head) const {
    const int first = position % kPageTokens & -run_tokens_;
    return {cache_[context_.page(sequence, position)] +
                int64_t{2} * size_ * (head * kPageTokens + first),
            size_, run_tokens_};
  }

 private:
  const Context& context_;
  Table<T> cache_;
  int size_;
  int run_tokens_;  // a power of two
};

// The next launch that attends is of the same layer, and knows the layout.
template <class T, class Cached>
void store_kv(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::StoreKv>();
  const Launch* reader = &launch;
  while (reader->find<op::Attend>() == nullptr) ++reader;
  const op::Attend& attend = *reader->find<op::Attend>();
  const int size = attend.head_size;
  const Table<T> k = context.table<T>(op.k);
  const Table<T> v = context.table<T>(op.v);
  const KvPages<Cached> pages(context, attend);
  context.for_rows(op.k, [&](int first_row) {
    // The two tokens of a pair go together, and in order.
    const Sequence& sequence = context.sequence_of_row(first_row);
    const int start = position_of_row(sequence, first_row);
    if (start % 2 != 0 && first_row != sequence.first_row) return;
    const int end = std::min((start | 1) + 1, sequence.position + sequence.rows);
    for (int position = start, row = first_row; position < end; ++position, ++row) {
      for (int head = 0; head < attend.kv_heads; ++head) {
        pages.run_with(sequence, position, head)
            .write(position % pages.run_tokens(), k[row] + head * size, v[row] + head * size,
                   op.scales);
      }
    }
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
