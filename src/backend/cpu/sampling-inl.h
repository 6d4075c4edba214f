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

  // token_at(p) is the sequence's token at each position p up to `position`.
  template <class TokenAt>
  int draw(const float* logits, int position, TokenAt token_at) {
    const bool greedy = sampling_.temperature == 0;
    if (greedy && !sampling_.has_penalties()) {
      return best_token(logits, count_, maximum(logits, count_));
    }
    convert(logits, count_, scores_);
    if (sampling_.has_penalties()) penalise(logits, position, token_at);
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
  template <class TokenAt>
  void penalise(const float* logits, int position, TokenAt token_at) {
    int32_t* in_reply = candidates_;
    for (int p = 0; p <= position; ++p) in_reply[token_at(p)] = 0;
    for (int p = sampling_.prompt_length; p <= position; ++p) ++in_reply[token_at(p)];
    for (int p = 0; p <= position; ++p) {
      const int token = token_at(p);
      scores_[token] = sampling_.penalise(logits[token], in_reply[token]);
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

// Counts the accepted drafts and notes how far the slots have come.
inline void commit(const Context& context, const Sequence& sequence, int32_t& accepted) {
  const int committed = sequence.rows - sequence.drafts;
  const int32_t* drafts = context.step.tokens.data() + sequence.first_row + committed;
  const int last_output = sequence.first_output + sequence.outputs - sequence.drafts - 1;
  const std::vector<int32_t>& sampled = context.result.tokens;
  accepted = 0;
  while (accepted < sequence.drafts && drafts[accepted] == sampled[last_output + accepted]) {
    ++accepted;
  }
  const int folded = sequence.position + committed;
  *context.progress[sequence.slot] = {folded + accepted, folded,
                                      sequence.outputs > 0 ? sampled[last_output + accepted] : 0};
  if (sequence.save_after > 0) {
    const int saved = sequence.position + sequence.save_after;
    *context.progress[sequence.save_slot] = {saved, saved, 0};
  }
}

inline void sample(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Sample>();
  const Table<float> logits = context.table<float>(op.logits);
  const Table<int32_t> history = context.table<int32_t>(op.history);
  const int vocabulary = context.schedule.plan.vocabulary;
  const int lanes = std::min(sampling_threads(context.schedule.options), context.shape.outputs);
  context.pool.run(lanes, [&](int lane, int) HWY_ATTR {
    float* scores = context.table<float>(launch.scratch[0]).data + int64_t{lane} * vocabulary;
    int32_t* candidates =
        context.table<int32_t>(launch.scratch[1]).data + int64_t{lane} * vocabulary;
    for (const Sequence& sequence : context.sequences) {
      const auto token_at = [&](int position) {
        return history[context.page(sequence, position)][position % kPageTokens];
      };
      for (int i = 0; i < sequence.outputs; ++i) {
        const int output = sequence.first_output + i;
        if (output % lanes != lane) continue;
        const float* row = logits[output];
        int token = context.step.targets[output];
        if (token == kNoTarget) {
          const int position = sequence.position + sequence.rows - sequence.outputs + i;
          token = Sampler(sequence.sampling, vocabulary, scores, candidates)
                      .draw(row, position, token_at);
        }
        const float top = maximum(row, vocabulary);
        context.result.tokens[output] = token;
        context.result.logprobs[output] =
            row[token] - top - std::log(sum_of_exponentials(row, vocabulary, top));
      }
    }
  });
  for (size_t index = 0; index < context.sequences.size(); ++index) {
    commit(context, context.sequences[index], context.result.accepted[index]);
  }
}

}  // namespace strait::cpu::HWY_NAMESPACE
