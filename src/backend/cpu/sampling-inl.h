// op::Sample. No filter sorts the vocabulary: vector passes find a floor that few tokens reach, and
// only those are looked at one by one.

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

// The lowest token among those with the highest score.
HWY_NOINLINE inline int best_token(const float* scores, int count, float top) {
  int best = count;
  for_scores_from(scores, count, top, [&](int token) { best = std::min(best, token); });
  return best < count ? best : 0;  // none, if every score is NaN
}

// Draws from one row of logits, with a score and an integer for each token as its scratch.
class Sampler {
 public:
  Sampler(const Sampling& sampling, int vocabulary, float* scores, int32_t* candidates)
      : sampling_(sampling),
        count_(std::min(vocabulary, sampling.token_limit)),
        scores_(scores),
        candidates_(candidates) {}

  // token_at(p) is the sequence's token at each position p up to `position`. `mask` may be null.
  template <class TokenAt>
  int draw(const float* logits, std::span<const TokenBias> biases, const uint32_t* mask,
           int position, TokenAt token_at) {
    const bool greedy = sampling_.temperature == 0;
    if (greedy && !sampling_.has_penalties() && biases.empty() && mask == nullptr) {
      return best_token(logits, count_, maximum(logits, count_));
    }
    convert(logits, count_, scores_);
    for (const TokenBias& bias : biases) {
      if (bias.token < count_) scores_[bias.token] += bias.bias;
    }
    if (sampling_.has_penalties()) penalise(position, token_at);
    if (mask != nullptr) drop_forbidden(mask);
    if (greedy) return best_token(scores_, count_, maximum(scores_, count_));

    const float unscaled_top = maximum(scores_, count_);
    top_ = unscaled_top / sampling_.temperature;
    // A temperature so small that the scores overflow leaves only the best token.
    if (!std::isfinite(top_)) return best_token(scores_, count_, unscaled_top);
    for (int i = 0; i < count_; i += kLanes) {
      const Vector scores = load(scores_ + i, count_ - i);
      store(hn::Div(scores, splat(sampling_.temperature)), scores_ + i, count_ - i);
    }
    float floor = sampling_.min_p > 0 ? top_ + std::log(sampling_.min_p) : -kInfinity;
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
      store(hn::IfThenElse(hn::RebindMask(kFloats, allowed), load(scores_ + i, count_ - i),
                           splat(-kInfinity)),
            scores_ + i, count_ - i);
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
      scores_[token] = sampling_.penalise(scores_[token], std::exchange(in_reply[token], kDone));
    }
  }

  HWY_NOINLINE int gather(float floor) {
    int found = 0;
    for_scores_from(scores_, count_, floor, [&](int token) { candidates_[found++] = token; });
    return found;
  }

  // Leaves the best of the candidates from `first` to `end` before `middle`.
  void partition(int first, int middle, int end) {
    std::nth_element(candidates_ + first, candidates_ + middle, candidates_ + end,
                     [this](int a, int b) { return scores_[a] > scores_[b]; });
  }

  float top_k_floor() {
    constexpr int kWidestReach = 64;
    int found = 0;
    for (int reach = 1; found < sampling_.top_k && reach <= kWidestReach; reach *= 2) {
      found = gather(top_ - static_cast<float>(reach));
    }
    // Tokens further down than that can neither win nor add to the others' mass.
    if (found < sampling_.top_k) return -kInfinity;
    partition(0, sampling_.top_k - 1, found);
    return scores_[candidates_[sampling_.top_k - 1]];
  }

  // The score of the token at which the best ones' mass reaches top_p, found by halving.
  float top_p_floor(float floor) {
    double needed = double{sampling_.top_p} * sum_of_exponentials(scores_, count_, top_, floor);
    // All tokens below this one together have less mass than top-p drops.
    const float negligible = top_ + std::log((1 - sampling_.top_p) / static_cast<float>(count_));
    int first = 0;
    int end = gather(std::min(std::max(floor, negligible), top_));
    while (end - first > 1) {
      const int middle = std::midpoint(first, end);
      partition(first, middle, end);
      double mass = 0;
      for (int i = first; i < middle; ++i) mass += std::exp(scores_[candidates_[i]] - top_);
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
    const int found = gather(std::min(std::max(floor, top_ - kNoiseRange), top_));
    int winner = 0;
    float best = -kInfinity;
    for (const int token : std::span(candidates_, found)) {
      if (scores_[token] + kUsualNoise < best && random_unit(stream, token) < kUsualUnit) continue;
      const float noisy = scores_[token] + sampling_.gumbel_noise(position, token);
      if (noisy > best) {
        best = noisy;
        winner = token;
      }
    }
    return winner;
  }

  const Sampling& sampling_;
  int count_;
  float* scores_;
  int32_t* candidates_;
  float top_ = 0;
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
inline void report_logprobs(const float* logits, int vocabulary, int top_logprobs, int output,
                            StepResult& result) {
  const float top = maximum(logits, vocabulary);
  const float log_sum = std::log(sum_of_exponentials(logits, vocabulary, top));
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

// Draws the tokens of a Sample or a Propose. What comes of them is left to StepState.
template <class Sample>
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
          report_logprobs(row, vocabulary, sequence.top_logprobs, output, *context.result);
      }
    }
  });
}

}  // namespace strait::cpu::HWY_NAMESPACE
