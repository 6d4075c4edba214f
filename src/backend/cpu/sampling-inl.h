// op::Sample. No filter sorts the vocabulary: each finds a floor that few tokens reach, and only
// those are looked at one by one.

namespace strait::cpu::HWY_NAMESPACE {

// Calls visit(token), in order, for the scores that reach `floor`.
template <class Visit>
HWY_INLINE void for_scores_from(const float* scores, int count, float floor, Visit visit) {
  for (int first = 0; first < count; first += kLanes) {
    if (hn::AllFalse(kFloats, hn::Ge(load(scores + first, count - first), splat(floor)))) continue;
    for (int token = first; token < std::min(count, first + kLanes); ++token) {
      if (scores[token] >= floor) visit(token);
    }
  }
}

// A row of scores and the highest of each block of them, so that only one pass reads them all.
class Scores {
 public:
  HWY_NOINLINE void summarise(const float* values, int count) {
    values_ = values;
    count_ = count;
    block_ = round_up(ceil_div(count, kMostBlocks), kLanes);
    for (int i = 0; i < blocks(); ++i) tops_[i] = maximum(values + i * block_, size_of_block(i));
    top_ = maximum(tops_, blocks());
  }

  float operator[](int token) const { return values_[token]; }
  float top() const { return top_; }

  // Lists the tokens that reach `floor`, in order, and returns their number.
  HWY_NOINLINE int gather(float floor, int32_t* tokens) const {
    int found = 0;
    for (int i = 0; i < blocks(); ++i) {
      if (tops_[i] < floor) continue;
      for_scores_from(values_ + i * block_, size_of_block(i), floor,
                      [&](int place) { tokens[found++] = i * block_ + place; });
    }
    return found;
  }

  // Of the tokens that reach `floor`, where the best has 1.
  double mass(float floor, float temperature) const {
    double total = 0;
    for (int i = 0; i < blocks(); ++i) {
      if (tops_[i] < floor) continue;
      total +=
          sum_of_exponentials(values_ + i * block_, size_of_block(i), top_, 1 / temperature, floor);
    }
    return total;
  }

 private:
  static constexpr int kMostBlocks = 1024;

  int blocks() const { return ceil_div(count_, block_); }
  int size_of_block(int index) const { return std::min(block_, count_ - index * block_); }

  const float* values_ = nullptr;
  int count_ = 0;
  int block_ = 1;
  float top_ = 0;
  float tops_[kMostBlocks];
};

// Draws from one row of logits, with a score and an integer for each token as its scratch.
class Sampler {
 public:
  Sampler(const Sampling& sampling, int vocabulary, float* steered, int32_t* candidates)
      : sampling_(sampling),
        count_(std::min(vocabulary, sampling.token_limit)),
        steered_(steered),
        candidates_(candidates) {}

  // token_at(p) is the sequence's token at each position p up to `position`. `mask` may be null.
  template <class TokenAt>
  int draw(const float* logits, std::span<const TokenBias> biases, const uint32_t* mask,
           int position, TokenAt token_at) {
    if (sampling_.has_penalties() || !biases.empty() || mask != nullptr) {
      if (logits != steered_) convert(logits, count_, steered_);
      for (const TokenBias& bias : biases) {
        if (bias.token < count_) steered_[bias.token] += bias.bias;
      }
      if (sampling_.has_penalties()) penalise(position, token_at);
      if (mask != nullptr) drop_forbidden(mask);
      logits = steered_;
    }
    scores_.summarise(logits, count_);

    // A temperature so small that the scores overflow leaves only the best token, as zero does.
    if (!std::isfinite(scores_.top() * (1 / sampling_.temperature))) {
      return gather(scores_.top()) > 0 ? candidates_[0] : 0;  // none, if every score is NaN
    }
    float floor = sampling_.min_p > 0 ? below_top(-std::log(sampling_.min_p)) : -kInfinity;
    if (sampling_.top_k > 0 && sampling_.top_k < count_) floor = std::max(floor, top_k_floor());
    if (sampling_.top_p < 1) floor = top_p_floor(floor);
    return highest_with_noise(floor, position);
  }

 private:
  HWY_NOINLINE void drop_forbidden(const uint32_t* mask) {
    static_assert(32 % kLanes == 0);
    const hn::RebindToUnsigned<decltype(kFloats)> words;
    const auto lane_bits = hn::Shl(hn::Set(words, 1), hn::Iota(words, 0));
    for (int i = 0; i < count_; i += kLanes) {
      const auto allowed = hn::TestBit(hn::Set(words, mask[i / 32] >> i % 32), lane_bits);
      store(hn::IfThenElse(hn::RebindMask(kFloats, allowed), load(steered_ + i, count_ - i),
                           splat(-kInfinity)),
            steered_ + i, count_ - i);
    }
  }

  template <class TokenAt>
  void penalise(int position, TokenAt token_at) {
    constexpr int32_t kDone = -1;
    int32_t* in_reply = candidates_;
    for (int p = 0; p <= position; ++p) in_reply[token_at(p)] = 0;
    for (int p = sampling_.prompt_length; p <= position; ++p) ++in_reply[token_at(p)];
    for (int p = 0; p <= position; ++p) {
      const int token = token_at(p);
      if (token >= count_ || in_reply[token] == kDone) continue;
      steered_[token] = sampling_.penalise(steered_[token], std::exchange(in_reply[token], kDone));
    }
  }

  // The score of a token that is exp(distance) times less likely than the best.
  float below_top(float distance) const {
    return scores_.top() - std::max(distance, 0.0F) * sampling_.temperature;
  }
  float relative(int token) const {
    return (scores_[token] - scores_.top()) / sampling_.temperature;
  }
  int gather(float floor) { return scores_.gather(floor, candidates_); }

  // Leaves the best of the candidates from `first` to `end` before `middle`.
  void partition(int first, int middle, int end) {
    std::nth_element(candidates_ + first, candidates_ + middle, candidates_ + end,
                     [this](int a, int b) { return scores_[a] > scores_[b]; });
  }

  float top_k_floor() {
    constexpr int kWidestReach = 64;
    int found = 0;
    for (int reach = 1; found < sampling_.top_k && reach <= kWidestReach; reach *= 2) {
      found = gather(below_top(static_cast<float>(reach)));
    }
    // Tokens further down than that can neither win nor add to the others' mass.
    if (found < sampling_.top_k) return -kInfinity;
    partition(0, sampling_.top_k - 1, found);
    return scores_[candidates_[sampling_.top_k - 1]];
  }

  // The score of the token at which the best ones' mass reaches top_p, found by halving.
  float top_p_floor(float floor) {
    double needed = sampling_.top_p * scores_.mass(floor, sampling_.temperature);
    // All tokens below this one together have less mass than top-p drops.
    const float negligible =
        below_top(std::log(static_cast<float>(count_) / (1 - sampling_.top_p)));
    int first = 0;
    int end = gather(std::max(floor, negligible));
    while (end - first > 1) {
      const int middle = std::midpoint(first, end);
      partition(first, middle, end);
      double mass = 0;
      for (int i = first; i < middle; ++i) mass += std::exp(relative(candidates_[i]));
      if (mass >= needed) {
        end = middle;
      } else {
        needed -= mass;
        first = middle;
      }
    }
    return scores_[candidates_[first]];
  }

  int highest_with_noise(float floor, int position) {
    // Bounds on the noise spare most tokens their logarithms: it lies between -2.9 and 16.7, and
    // below 4.7 unless its uniform number passes 0.99.
    constexpr float kNoiseRange = 19.6F;
    constexpr float kUsualUnit = 0.99F;
    constexpr float kUsualNoise = 4.7F;
    const uint64_t stream = random_bits(sampling_.seed, position);
    const int found = gather(std::max(floor, below_top(kNoiseRange)));
    int winner = 0;
    float best = -kInfinity;
    for (const int token : std::span(candidates_, found)) {
      const float score = scores_[token] / sampling_.temperature;
      if (score + kUsualNoise < best && random_unit(stream, token) < kUsualUnit) continue;
      const float noisy = score + sampling_.gumbel_noise(position, token);
      if (noisy > best) {
        best = noisy;
        winner = token;
      }
    }
    return winner;
  }

  const Sampling& sampling_;
  int count_;
  float* steered_;
  int32_t* candidates_;
  Scores scores_;  // the logits or `steered_`, not yet divided by the temperature
};

// Fills `likeliest` with tokens and their logits. Few tokens beat the last of those found so far.
HWY_NOINLINE inline void find_likeliest(const float* logits, int count,
                                        std::span<TokenLogprob> likeliest) {
  std::ranges::fill(likeliest, TokenLogprob{0, -kInfinity});
  for (int first = 0; first < count; first += kLanes) {
    const Vector least = splat(likeliest.back().logprob);
    if (hn::AllFalse(kFloats, hn::Gt(load(logits + first, count - first), least))) continue;
    for (int token = first; token < std::min(count, first + kLanes); ++token) {
      const auto place = std::ranges::upper_bound(likeliest, logits[token], std::greater(),
                                                  &TokenLogprob::logprob);
      if (place == likeliest.end()) continue;
      std::shift_right(place, likeliest.end(), 1);
      *place = {token, logits[token]};
    }
  }
}

// Writes what the result says about one output beside its token.
template <class T>
void report_logprobs(const float* logits, int vocabulary, int top_logprobs, int output,
                     StepResult& result) {
  const float top = maximum(logits, vocabulary);
  const float log_sum = std::log(sum_of_exponentials<T>(logits, vocabulary, top));
  const float chosen = logits[result.tokens[output]];
  result.logprobs[output] = chosen - top - log_sum;
  if (top_logprobs == 0) return;

  int rank = 1;
  for_scores_from(logits, vocabulary, chosen,
                  [&](int token) { rank += logits[token] > chosen ? 1 : 0; });
  result.ranks[output] = rank;
  const auto likeliest = std::span(result.top).subspan(output * kMaxTopLogprobs, top_logprobs);
  find_likeliest(logits, vocabulary, likeliest);
  for (TokenLogprob& entry : likeliest) entry.logprob = entry.logprob - top - log_sum;
}

// Puts a row's logits for common and rare tokens in the vocabulary's order.
inline const float* join_logits(const Context& context, const op::Propose& op, int row,
                                float* whole) {
  const Table<float> common = context.table<float>(op.logits);
  if (op.rare.count() == 0) return common[row];
  std::copy_n(common[row], op.rare.first, whole);
  if (context.shape.drafts_rare_tokens) {
    std::copy_n(context.table<float>(op.rare_logits)[row], op.rare.count(), whole + op.rare.first);
  } else {
    std::fill_n(whole + op.rare.first, op.rare.count(), -kInfinity);
  }
  std::copy(common[row] + op.rare.first, common[row] + common.width, whole + op.rare.end);
  return whole;
}

// Draws the tokens of a Sample or a Propose. What comes of them is left to StepState.
template <class T, class Sample>
void sample(const Context& context, const Launch& launch) {
  constexpr bool kDrafts = std::is_same_v<Sample, op::Propose>;
  const auto& op = *launch.find<Sample>();
  const Table<float> logits = context.table<float>(op.logits);
  const Table<int32_t> history = context.table<int32_t>(op.history);
  const int vocabulary = context.schedule.plan.vocabulary;
  const int lanes = std::min(sampling_threads(context.schedule.options), context.shape.outputs);
  context.pool.run(lanes, [&](int lane, int) HWY_ATTR {
    float* scores = context.table<float>(launch.scratch[0]).data + int64_t{lane} * vocabulary;
    int32_t* candidates =
        context.table<int32_t>(launch.scratch[1]).data + int64_t{lane} * vocabulary;
    for (const Sequence& sequence : context.sequences) {
      const SlotProgress& progress = *context.progress[sequence.slot];
      const auto token_at = [&](int position) {
        if (kDrafts && position >= progress.length) return progress.token_at(position);
        return history[context.page(sequence, position)][position % kPageTokens];
      };
      for (int i = 0; i < sequence.outputs; ++i) {
        const int output = sequence.first_output + i;
        if (output % lanes != lane) continue;
        const float* row = logits[output];
        if constexpr (kDrafts) row = join_logits(context, op, output, scores);
        int token = kDrafts ? kNoTarget : context.step.targets[output];
        if (token == kNoTarget) {
          const int position =
              sequence.position + sequence.rows - sequence.outputs + i + (kDrafts ? 1 : 0);
          const int mask = sequence.mask_of(output);
          token = Sampler(sequence.sampling, vocabulary, scores, candidates)
                      .draw(row, context.step.biases_of(sequence),
                            mask < 0 ? nullptr : &context.step.masks[mask * mask_words(vocabulary)],
                            position, token_at);
        }
        context.result->tokens[output] = token;
        if (!kDrafts)
          report_logprobs<T>(row, vocabulary, sequence.top_logprobs, output, *context.result);
      }
    }
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
