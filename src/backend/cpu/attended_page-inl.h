// The tokens that attention takes at a time: a page of the cache, or a page's worth of chosen
// blocks.

namespace strait::cpu::HWY_NAMESPACE {

// Takes a unit of kElements from each run in turn, `units` times over, from `offset` on.
template <class T, int kElements, int kRuns>
void interleave(T* const* runs, int64_t offset, int units, T* HWY_RESTRICT target) {
  for (; units > 0; --units, offset += kElements) {
    HWY_UNROLL(8)
    for (int run = 0; run < kRuns; ++run, target += kElements) {
      std::memcpy(target, runs[run] + offset, kElements * sizeof(T));
    }
  }
}

// Gives the tiles their panels. From several runs it gathers them, each in place of the last, into
// a buffer that stays in the L1 cache.
template <class T>
class AttendedPage {
 public:
  // run_at(token) is the run that starts with one of its tokens.
  template <class RunAt>
  AttendedPage(int size, int run_tokens, int tokens, T* buffer, RunAt run_at)
      : size_(size), run_tokens_(run_tokens), buffer_(buffer) {
    // Absent tokens repeat the first, whose numbers are finite and get no weight.
    for (int run = 0; run * run_tokens < kPageTokens; ++run) {
      runs_[run] = run * run_tokens < tokens ? run_at(run * run_tokens).data() : runs_[0];
    }
  }

  // The panel that starts with this token.
  KeyPanel<T> keys(int token) const {
    if (is_whole()) return run(0).key_panel(token);
    static constexpr auto kByPower = []<int... kPower>(std::integer_sequence<int, kPower...>) {
      return std::array{interleave<T, (kTogether << kPower), (kPanelWidth >> kPower)>...};
    }(std::make_integer_sequence<int, std::bit_width(unsigned{kPanelWidth})>());
    const int first = token / run_tokens_;
    kByPower[std::countr_zero<unsigned>(run_tokens_)](&runs_[first], run_tokens_ * size_,
                                                      size_ / kTogether, buffer_);
    const KeyPanel<T> panel{buffer_, size_, kPanelWidth};
    for (int i = 0; panel.depth() < size_ && i * run_tokens_ < kPanelWidth; ++i) {
      std::copy_n(run(first + i).key_panel(0).unpaired(), run_tokens_,
                  panel.unpaired() + i * run_tokens_);
    }
    return panel;
  }

  int value_width(int element) const { return run(0).value_width(element); }

  const T* values(int element) const {
    if (is_whole()) return run(0).value_panel(element);
    const int count = run_tokens_ * value_width(element);
    for (int i = 0; i * run_tokens_ < kPageTokens; i += run_tokens_ < kTogether ? 2 : 1) {
      if (run_tokens_ < kTogether) {
        interleave<T, 1, 2>(&runs_[i], element, count, buffer_ + i * count);
      } else {
        std::copy_n(run(i).value_panel(element), count, buffer_ + i * count);
      }
    }
    return buffer_;
  }

  // What to prefetch once the tiles have taken so many elements, keys first. A whole page looks
  // half a page ahead. Gathering a panel touches every run, so it needs all of them early.
  const T* upcoming(int taken, const AttendedPage& next) const {
    if (is_whole()) return (taken < kPageTokens * size_ ? runs_ : next.runs_)[0] + taken;
    const int run_size = 2 * run_tokens_ * size_;
    return next.runs_[taken / run_size] + taken % run_size;
  }

  // A tile prefetches one stretch, as long as its own. So with short runs, one of keys takes no
  // more terms than one of values does.
  int key_terms() const { return is_whole() ? kBlockDepth : kPageTokens; }

 private:
  static constexpr int kTogether = KeyPanel<T>::kTogether;

  bool is_whole() const { return run_tokens_ == kPageTokens; }
  TokenRun<T> run(int index) const { return {runs_[index], size_, run_tokens_}; }

  std::array<T*, kPageTokens> runs_;
  int size_;
  int run_tokens_;
  T* buffer_;
};

}  // namespace strait::cpu::HWY_NAMESPACE
