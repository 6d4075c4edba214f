// Sampling without a sort. Many blocks sum the logits up by group; one block for each output then
// visits only the groups that can hold a winner.
#include "backend/cuda/device/basics.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kGroup = kCudaLogitGroup;
constexpr int kEach = kGroup / kWarp;
constexpr int kGroupsABlock = 8;
constexpr int kDrawThreads = 1024;
constexpr int kMaxGroups = kCudaMaxVocabulary / kGroup;

// A score above the complement of its token, so that the largest is the winner.
using Bid = unsigned long long;  // NOLINT(google-runtime-int): what the shuffles take

STRAIT_DEVICE Bid bid(float score, int token) {
  return Bid{sort_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
STRAIT_DEVICE int token_of(Bid bid) { return static_cast<int>(~static_cast<uint32_t>(bid)); }
STRAIT_DEVICE uint32_t key_of(Bid bid) { return bid >> 32; }

struct alignas(16) Summary {
  float raw_top;
  float raw_sum;  // of exp(logit - raw_top)
  Bid best;       // among the scores: the logits after biases, penalties and temperature
};

struct Arguments {
  StepTables step;
  Rows<float> logits;
  Rows<int32_t> history;
  SlotProgress* progress;
  Rows<float> scratch;
  int groups;
  // Of a Propose.
  int pass;
  op::RareTokens rare;
  Rows<float> rare_logits;  // absent if the step does not draft those

  STRAIT_DEVICE float logit(int output, int token) const {
    if (rare.holds(token)) return rare_logits ? rare_logits[output][token - rare.first] : -INFINITY;
    const int column = token >= rare.end ? token - rare.count() : token;
    return column < logits.width ? logits[output][column] : -INFINITY;
  }

  // A draft is drawn as the token of the next position will be.
  STRAIT_DEVICE int position_of(const StepTables::Row& row) const {
    return row.position + (pass != kNoPass ? 1 : 0);
  }
  STRAIT_DEVICE float* scores(int output) const { return scratch[output]; }
  STRAIT_DEVICE Summary* summaries(int output) const {
    return reinterpret_cast<Summary*>(scratch[output] + groups * kGroup);
  }
};

// The grid is (blocks of groups, outputs), and a warp takes one group.
__global__ void __launch_bounds__(kGroupsABlock* kWarp)
    summarise_kernel(const __grid_constant__ Arguments a) {
  constexpr int kTokens = kGroupsABlock * kGroup;
  constexpr uint32_t kSeen = 0x80000000;
  __shared__ uint32_t counts[kTokens];  // times in the reply, and kSeen if in the prompt
  __shared__ float biases[kTokens];
  const int output = blockIdx.y;
  if (output >= a.step.header->outputs) return await_previous();
  const StepTables::Row row = a.step.rows[a.step.outputs[output].row];
  const Sequence sequence = a.step.sequences[row.sequence];
  const Sampling& sampling = sequence.sampling;
  const int32_t* pages = a.step.pages + sequence.first_page;
  const int block_token = blockIdx.x * kTokens;
  const int group = blockIdx.x * kGroupsABlock + warp_id();
  // The history has been complete since the step's first kernel, so all this overlaps with the
  // head.
  uint32_t allowed = ~0U;  // lane i has the mask's word for the warp's i-th load
  if (const int mask = sequence.mask_of(output); mask >= 0 && lane_id() < kEach) {
    const int words = mask_words(a.logits.width);
    allowed = a.step.header->masks[mask * words + min(group * kEach + lane_id(), words - 1)];
  }
  if (sequence.biases > 0) {
    for (int i = threadIdx.x; i < kTokens; i += blockDim.x) biases[i] = 0;
    __syncthreads();
    for (int i = threadIdx.x; i < sequence.biases; i += blockDim.x) {
      const TokenBias bias = a.step.biases[sequence.first_bias + i];
      if (const uint32_t at = bias.token - block_token; at < kTokens) biases[at] = bias.bias;
    }
    __syncthreads();
  }
  if (sampling.has_penalties()) {
    for (int i = threadIdx.x; i < kTokens; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    const SlotProgress& progress = a.progress[sequence.slot];
    const int noted = a.pass != kNoPass ? progress.length : INT_MAX;
    for (int position = threadIdx.x; position <= a.position_of(row); position += blockDim.x) {
      const int32_t token = position < noted
                                ? a.history[pages[position / kPageTokens]][position % kPageTokens]
                                : progress.token_at(position);
      const uint32_t at = token - block_token;
      if (at >= kTokens) continue;
      position < sampling.prompt_length ? atomicOr(&counts[at], kSeen) : atomicAdd(&counts[at], 1);
    }
    __syncthreads();
  }
  await_previous();
  if (group >= a.groups) return;

  const auto token_at = [&](int i) { return group * kGroup + i * kWarp + lane_id(); };
  float logits[kEach];
  Summary summary{-INFINITY, 0, 0};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    logits[i] = a.logit(output, token_at(i));
    summary.raw_top = max(summary.raw_top, logits[i]);
  }
  summary.raw_top = reduce_lanes(summary.raw_top, Max{});
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int token = token_at(i);
    float score = logits[i];
    summary.raw_sum += __expf(score - summary.raw_top);
    if (sequence.biases > 0) score += biases[token - block_token];
    if (sampling.has_penalties() && counts[token - block_token] != 0) {
      score = sampling.penalise(score, static_cast<int>(counts[token - block_token] & ~kSeen));
    }
    if (sampling.temperature > 0) score /= sampling.temperature;
    const bool forbidden = (__shfl_sync(~0U, allowed, i) >> lane_id() & 1) == 0;
    if (token >= sampling.token_limit || forbidden || isnan(score)) score = -INFINITY;
    a.scores(output)[token] = score;
    summary.best = max(summary.best, bid(score, token));
  }
  summary.raw_sum = reduce_lanes(summary.raw_sum, Sum{});
  summary.best = reduce_lanes(summary.best, Max{});
  if (lane_id() == 0) a.summaries(output)[group] = summary;
}

template <class T, class Combine>
STRAIT_DEVICE T over_block(T value, Combine combine) {
  return reduce_block<kDrawThreads>(value, combine);
}

// A key in [low, high] that keeps the `wanted` largest, with their ties. count(key) is how many lie
// at or above it. It returns `low` if that keeps too few already.
template <class Count>
STRAIT_DEVICE uint32_t find_threshold(uint32_t low, uint32_t high, int wanted, Count count) {
  if (count(low) <= wanted) return low;
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    const int kept = count(middle);
    if (kept == wanted) return middle;
    kept > wanted ? low = middle : high = middle - 1;
  }
  return low;
}

// The scores at or above `floor`, a sort key that only rises.
class Candidates {
 public:
  uint32_t floor;

  // They share one list, so only the latest is valid.
  STRAIT_DEVICE Candidates(const float* scores, int tokens, const uint32_t* group_keys, int groups,
                           uint32_t floor)
      : floor(floor), scores_(scores), tokens_(tokens) {
    __shared__ uint16_t active[kMaxGroups];
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for (int group = threadIdx.x; group < groups; group += kDrawThreads) {
      if (group_keys[group] >= floor) active[atomicAdd(&count, 1)] = group;
    }
    __syncthreads();
    groups_ = active;
    count_ = count;
  }

  // Combines measure(score, token) over the scores whose key is at least `key`. The groups come in
  // no fixed order, so the measures are integers.
  template <class Measure, class Combine>
  STRAIT_DEVICE auto reduce(uint32_t key, Measure measure, Combine combine) const {
    decltype(measure(0.0F, 0)) result = 0;
    for (int i = threadIdx.x / kWarp; i < count_; i += kDrawThreads / kWarp) {
      const int first = groups_[i] * kGroup + lane_id();
      float scores[kEach];
#pragma unroll
      for (int n = 0; n < kEach; ++n) scores[n] = scores_[min(first + n * kWarp, tokens_ - 1)];
#pragma unroll
      for (int n = 0; n < kEach; ++n) {
        if (sort_key(scores[n]) >= key && first + n * kWarp < tokens_)
          result = combine(result, measure(scores[n], first + n * kWarp));
      }
    }
    return over_block(result, combine);
  }

 private:
  const float* scores_;
  int tokens_;
  const uint16_t* groups_;
  int count_;
};

// A key from `floor` on that at least `count` scores reach, if so many reach the floor: the best
// groups hold one each.
STRAIT_DEVICE uint32_t floor_of_best_groups(const uint32_t* group_keys, int groups, int count,
                                            uint32_t floor, uint32_t highest) {
  return find_threshold(floor, highest, count, [&](uint32_t key) {
    int reaching = 0;
    for (int first = 0; first < groups; first += kDrawThreads) {
      reaching += __syncthreads_count(first + threadIdx.x < groups &&
                                      group_keys[first + threadIdx.x] >= key);
    }
    return reaching;
  });
}

STRAIT_DEVICE int draw(const Sampling& sampling, int position, const float* scores,
                       const uint32_t* group_keys, int groups, Bid best) {
  const float top = from_sort_key(key_of(best));
  if (!isfinite(top)) return token_of(best);
  // No noise can lift a score over this gap, and all that lies below it has next to no mass.
  constexpr float kHopeless = 30;
  uint32_t floor =
      sort_key(top + max(sampling.min_p > 0 ? logf(sampling.min_p) : -kHopeless, -kHopeless));
  if (sampling.top_k > 0) {
    floor = floor_of_best_groups(group_keys, groups, sampling.top_k, floor, key_of(best));
  }
  Candidates candidates(scores, groups * kGroup, group_keys, groups, floor);
  if (sampling.top_k > 0) {
    candidates.floor = find_threshold(floor, key_of(best), sampling.top_k, [&](uint32_t key) {
      return candidates.reduce(key, [](float, int) { return 1; }, Sum{});
    });
  }
  const auto mass_from = [&](uint32_t key) {
    return candidates.reduce(
        key, [&](float score, int) { return __float2ull_rn(__expf(score - top) * 0x1p40F); },
        Sum{});
  };
  const double allowed =
      sampling.top_p < 1 ? static_cast<double>(mass_from(candidates.floor)) * sampling.top_p : 0;
  // A winner outside the nucleus rules out itself and all below it, so the first one inside is the
  // winner of the nucleus.
  while (true) {
    const int token = token_of(candidates.reduce(
        candidates.floor,
        [&](float score, int token) {
          return bid(score + sampling.gumbel_noise(position, token), token);
        },
        Max{}));
    const uint32_t key = sort_key(scores[token]);
    if (sampling.top_p >= 1 || key == key_of(best) || mass_from(key + 1) < allowed) return token;
    candidates.floor = key + 1;
  }
}

// Writes the drawn token's rank and the likeliest tokens. It overwrites `group_keys`.
STRAIT_DEVICE void report_likeliest(const Arguments& a, int token, int count, float raw_top,
                                    float log_sum, uint32_t* group_keys) {
  const int output = blockIdx.x;
  const float* logits = a.logits[output];
  __syncthreads();
  for (int group = threadIdx.x; group < a.groups; group += kDrawThreads) {
    group_keys[group] = sort_key(a.summaries(output)[group].raw_top);
  }
  const uint32_t above = sort_key(logits[token]) + 1;
  const int likelier = Candidates(logits, a.logits.width, group_keys, a.groups, above)
                           .reduce(above, [](float, int) { return 1; }, Sum{});
  if (threadIdx.x == 0) a.step.header->ranks[output] = likelier + 1;

  const uint32_t floor = floor_of_best_groups(group_keys, a.groups, count, 0, sort_key(raw_top));
  const Candidates candidates(logits, a.logits.width, group_keys, a.groups, floor);
  Bid last = ~Bid{0};
  for (int i = 0; i < count; ++i) {
    const auto if_next = [last](float logit, int id) {
      return bid(logit, id) < last ? bid(logit, id) : 0;
    };
    last = candidates.reduce(floor, if_next, Max{});
    // Only NaN logits leave no token.
    const TokenLogprob entry{max(token_of(last), 0),
                             from_sort_key(key_of(last)) - raw_top - log_sum};
    if (threadIdx.x == 0) a.step.header->top[output * kMaxTopLogprobs + i] = entry;
  }
}

// Notes the draft, and moves its row on to the next pass. After the last, the page is never used.
STRAIT_DEVICE void take_draft(const Arguments& a, int row, int token) {
  Sequence& sequence = a.step.sequences[row];
  const int position = ++sequence.position;
  a.progress[sequence.slot].drafts[a.pass] = token;
  a.step.outputs[row].token = a.step.header->drafts[row * kMaxDrafts + a.pass] = token;
  a.step.rows[row] = {token, position, a.step.pages[sequence.first_page + position / kPageTokens],
                      row};
}

// One block an output.
__global__ void __launch_bounds__(kDrawThreads) draw_kernel(const __grid_constant__ Arguments a) {
  __shared__ uint32_t group_keys[kMaxGroups];
  const int output = blockIdx.x;
  const StepTables::Header header = *a.step.header;
  if (output >= header.outputs) return await_previous();
  const int target = a.step.outputs[output].target;
  const StepTables::Row row = a.step.rows[a.step.outputs[output].row];
  const Sampling sampling = a.step.sequences[row.sequence].sampling;
  const int top_logprobs = a.step.sequences[row.sequence].top_logprobs;
  await_previous();

  const Summary* summaries = a.summaries(output);
  float raw_top = -INFINITY;
  Bid best = 0;
  for (int group = threadIdx.x; group < a.groups; group += kDrawThreads) {
    const Summary summary = summaries[group];
    raw_top = max(raw_top, summary.raw_top);
    best = max(best, summary.best);
    group_keys[group] = key_of(summary.best);
  }
  raw_top = over_block(raw_top, Max{});
  best = over_block(best, Max{});
  int token = target != kNoTarget ? target : token_of(best);
  if (target == kNoTarget && sampling.temperature > 0) {
    token = draw(sampling, a.position_of(row), a.scores(output), group_keys, a.groups, best);
  }
  if (a.pass != kNoPass) {
    if (threadIdx.x == 0) take_draft(a, output, token);
    return;
  }

  float raw_sum = 0;
  for (int group = threadIdx.x; group < a.groups; group += kDrawThreads) {
    raw_sum += summaries[group].raw_sum * __expf(summaries[group].raw_top - raw_top);
  }
  raw_sum = over_block(raw_sum, Sum{});
  if (threadIdx.x == 0) {
    a.step.outputs[output].token = header.tokens[output] = token;
    header.logprobs[output] = a.logits[output][token] - raw_top - logf(raw_sum);
  }
  if (top_logprobs > 0)
    report_likeliest(a, token, top_logprobs, raw_top, logf(raw_sum), group_keys);
}

// One thread a sequence.
__global__ void commit_kernel(const __grid_constant__ Arguments a) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const StepTables::Header header = *a.step.header;
  if (index >= header.sequences) return await_previous();
  const StepTables::Member sequence = a.step.sequences[index];
  await_previous();
  const int committed = sequence.rows - sequence.drafts;
  const auto token = [&](int row) { return a.step.rows[sequence.first_row + row].token; };
  const auto sampled_from = [&](int row) { return a.step.outputs[sequence.output_of(row)].token; };
  const int rows = committed + sequence.accepted_drafts(token, sampled_from);
  header.accepted[index] = rows - committed;
  a.progress[sequence.slot] = {sequence.position + rows, sequence.folded_afterwards(),
                               sequence.outputs > 0 ? sampled_from(rows - 1) : 0};
  for (const Save& save : a.step.saves_of(sequence)) {
    const int saved = sequence.position + save.after;
    a.progress[save.slot] = {saved, saved, 0};
  }
}

// For a Sample or a Propose.
template <class Op>
Arguments arguments_of(const Call& call, const Op& op) {
  return {call.step,
          call.value<float>(op.logits),
          call.value<int32_t>(op.history),
          reinterpret_cast<SlotProgress*>(call.value<int32_t>(op.progress).data),
          call.value<float>(call.launch.scratch.front()),
          ceil_div(call.schedule.plan.vocabulary, kGroup),
          call.launch.pass};
}

void start_drawing(const Call& call, const Arguments& a) {
  const int outputs = call.shape.outputs;
  call.start(summarise_kernel, dim3(ceil_div(a.groups, kGroupsABlock), outputs),
             kGroupsABlock * kWarp, 0, a);
  call.start(draw_kernel, outputs, kDrawThreads, 0, a);
}

}  // namespace

void sample(const Call& call) {
  const Arguments a = arguments_of(call, call.op<op::Sample>());
  if (call.shape.outputs > 0) start_drawing(call, a);
  call.start(commit_kernel, ceil_div(call.shape.sequences(), kWarp), kWarp, 0, a);
}

void propose(const Call& call) {
  const auto& op = call.op<op::Propose>();
  Arguments a = arguments_of(call, op);
  a.rare = op.rare;
  if (call.shape.drafts_rare_tokens) a.rare_logits = call.value<float>(op.rare_logits);
  start_drawing(call, a);
}

}  // namespace strait::cuda
