#pragma once

#include <variant>
#include <vector>

#include "plan/ngram_hash.h"
#include "plan/value.h"
#include "plan/weight.h"

// The contracts of the ops. Each computes in f32 and rounds a result once, to that value's dtype,
// even where fusion keeps the value on the chip. A row is one token of the step unless stated.
// The layout within a page or a slot is the back end's own; only its size is fixed here.
namespace strait::op {

// Opens the step: out = table[token]. Notes each token in `history` (kPageTokens a page).
struct Embed {
  WeightId table;
  ValueId history;
  ValueId out;
  ValueId progress;  // a SlotProgress for each slot
};

// The rows of `table` that each row's latest tokens hash to, side by side. Those tokens are in
// `history`. They depend on nothing else, so a back end can fetch the rows beside earlier layers.
struct EmbedNgrams {
  WeightId table;
  NgramHash hash;
  ValueId history;
  ValueId out;
};

// rms(x) * (offset + weight), with rms(x) = x / sqrt(mean(x^2) + epsilon).
struct NormWeight {
  WeightId weight = kNoWeight;
  float offset = 0;
  float epsilon = 0;
};

// On each of `streams` equal parts of a row, with its own part of the weight.
struct Norm {
  ValueId x;
  NormWeight norm;
  ValueId out;
  int streams = 1;
};

// An FP8 copy of x, for products on FP8 tensor cores: in each block of kBlock columns,
// codes = x * (1 / scale). No model records it; see plan/quantise_inputs.h.
struct Quantise {
  static constexpr int kBlock = 128;

  STRAIT_PORTABLE static constexpr float scale_for(float largest) {
    return (largest > 0x1p-100F ? largest : 0x1p-100F) * (1 / kFp8Max);
  }

  ValueId x;
  ValueId codes;
  ValueId scales;
};

// out[j] = x[order[j]], for a matrix whose columns are not in the order of its input. With
// `experts`, `order` has a group for each expert, and `out` a part for each chosen one. So may x.
struct Gather {
  ValueId x;
  WeightId order;
  ValueId out;
  ValueId experts = kNoValue;
};

// One matrix of a projection. Row r gives column `column + r` of the results' shared buffer.
// `column` and the buffer's stride are multiples of kColumnAlignment; the gaps may be overwritten.
struct Segment {
  WeightId matrix;
  WeightId bias;  // or kNoWeight
  int column;
};
inline constexpr int kColumnAlignment = 32;

// outs[i] = W_i x + bias_i. Neighbouring parts of one format share a matrix, so there is usually
// a single segment. The results have the model dtype, except for logits. In this and the experts'
// products, a kernel for many rows may round a quantised weight to the model dtype.
struct Project {
  ValueId x;
  std::vector<Segment> segments;
  std::vector<ValueId> outs;
  ValueId x_scales = kNoValue;  // if x is the codes of a Quantise
};

// silu(gate) * up
struct SwiGlu {
  ValueId gate;
  ValueId up;
  ValueId out;
};

struct Add {
  ValueId residual;
  ValueId update;
  ValueId out;
};

// silu(x * factor)
struct Silu {
  ValueId x;
  float factor;
  ValueId out;
};

// For each of the n streams that lie side by side in a row:
//   out[s] = streams[s] + 2 sigmoid(gates[s] / n) update
// Without `streams` and `gates`, every stream starts as the update.
struct Inject {
  ValueId streams;
  ValueId gates;
  ValueId update;
  ValueId out;
};

// The mean over the streams of streams[s] * sigmoid(gates[s]), element by element.
struct MixStreams {
  ValueId streams;
  ValueId gates;
  ValueId out;
};

// For each stream, as wide as `value`, with g = key[s] . query[s] / sqrt(that width):
//   out[s] = sigmoid(sign(g) sqrt(max(|g|, 1e-6))) value
struct GateStreams {
  ValueId key;
  ValueId query;
  ValueId value;
  ValueId out;
};

// On each head: the norm, if it has a weight; then pair (j, j + P), for each of the P frequencies,
// turns by the f32 product of position and frequency j, and is multiplied by `magnitude`.
struct Rotate {
  ValueId x;
  int head_size;
  NormWeight norm;
  WeightId frequencies;
  float magnitude;
  ValueId out;
  int lag = 0;  // is taken off the position
};

// In a row that ends a block of `block` positions, the mean of that block's x; elsewhere 0.
// `history` is a ring as Convolve's is, for the block - 1 rows before a sequence's first.
struct PoolKeys {
  ValueId x;
  int block;  // divides kPageTokens
  ValueId history;
  int ring;
  ValueId out;
};

// Writes the key of each row that ends a block to its page, which has one for each block.
struct StoreBlockKeys {
  ValueId keys;
  int block;
  ValueId cache;
};

// A row at position p sees (p + 1) / block whole blocks. The score of one is the sum, over the
// heads of q, of max(q . key, 0). `out` lists the blocks with the highest scores, as many as it is
// wide, in rising order and padded with kNoBlock. Among equal scores the lower block wins.
struct SelectBlocks {
  static constexpr int32_t kNoBlock = -1;

  ValueId q;
  ValueId cache;
  int heads;
  int block;
  ValueId out;
};

// An FP8 cache holds each key and value divided by these. Any other ignores them.
struct KvScales {
  float key = 1;
  float value = 1;
};

// Writes each row's key and value to its page, which has kPageTokens of both.
struct StoreKv {
  ValueId k;
  ValueId v;
  ValueId cache;
  KvScales scales;
};

// Causal softmax(q k / sqrt(head_size)) v over the cache. Query head n uses key head
// n / (heads / kv_heads). A kernel may round the softmax weights to the model dtype.
// With `blocks`, a row reads only the tokens of those, and any past its last whole block.
struct Attend {
  ValueId q;
  ValueId cache;
  int heads;
  int kv_heads;
  int head_size;
  ValueId out;
  KvScales scales;
  ValueId blocks = kNoValue;  // from a SelectBlocks
  int block = 0;
};

// x * sigmoid(gate)
struct SigmoidGate {
  ValueId x;
  ValueId gate;
  ValueId out;
};

// out[p] = silu(sum_i weight[channel][i] * x[p - (taps - 1 - i) * dilation]), with x = 0 before
// position 0. `history` is a ring of `ring` rows of x, indexed by position modulo `ring`. It is
// long enough that a short sequence's rows never land on the rows that they look back at, so
// rejecting drafts undoes nothing.
struct Convolve {
  ValueId x;
  WeightId weight;
  int taps;
  ValueId history;
  int ring;
  ValueId out;
  int dilation = 1;
};

// out = (g, beta) for all heads: g = -exp(a_log) * softplus(a + dt_bias), then beta = sigmoid(b).
struct DecayGates {
  ValueId a;
  ValueId b;
  WeightId a_log;
  WeightId dt_bias;
  ValueId out;
};

struct DeltaShape {
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  bool interleaved = false;  // value heads take the key heads in turn, as GGUF orders them

  STRAIT_PORTABLE int key_head_of(int value_head) const {
    return interleaved ? value_head % key_heads : value_head / (value_heads / key_heads);
  }

  // Whether this is the first value head that uses its key head.
  STRAIT_PORTABLE bool leads(int value_head) const {
    return interleaved ? value_head < key_heads : value_head % (value_heads / key_heads) == 0;
  }

  STRAIT_PORTABLE int keys() const { return key_heads * key_size; }
  STRAIT_PORTABLE int values() const { return value_heads * value_size; }
  STRAIT_PORTABLE int channels() const { return 2 * keys() + values(); }
};

// The gated delta rule. `qkv` is all q heads, all k heads, all v heads. For value head n, with
// q and k of its key head, each divided by sqrt(sum of squares + 1e-6):
//   S = exp(g) S;  S += k (beta (v - S'k))';  out = S'q / sqrt(key_size)
// `state` holds S as of SlotProgress::folded. The rows from there on are pending, at most
// kPendingRows of them: drafts, and any others that a back end has put off. Each is kept as the k,
// the beta (v - S'k) and the exp(g) of its update, by value head and then by row. A back end
// may move the length of k from the one to the other.
// On long sequences a kernel may feed matrix units with operands in the model dtype.
struct DeltaRule {
  ValueId qkv;
  ValueId gates;
  DeltaShape shape;
  ValueId state;
  ValueId pending_keys;
  ValueId pending_deltas;
  ValueId pending_decays;
  ValueId out;
};

// On each head, as wide as the weight: norm(x) * silu(gate), or norm(x) * sigmoid(gate).
struct GatedNorm {
  ValueId x;
  ValueId gate;
  NormWeight norm;
  ValueId out;
  bool sigmoid = false;
};

// The `chosen` highest logits, best first and the lower index first among equals. Their weights are
// a softmax over the chosen if `renormalise`, else over all.
struct Route {
  ValueId logits;
  int chosen;
  bool renormalise;
  ValueId experts;
  ValueId weights;
};

// For each chosen expert, side by side: silu(gate x) * (up x). A group of `matrix` is an expert's
// gate rows, then its up rows. After a Gather, x has a part for each chosen expert.
struct ExpertsUp {
  ValueId x;
  ValueId experts;
  WeightId matrix;
  ValueId out;
  ValueId x_scales = kNoValue;  // if x is the codes of a Quantise
};

// For each chosen expert, side by side: its matrix times its part of x.
struct ExpertsDown {
  ValueId x;
  ValueId experts;
  WeightId matrix;
  ValueId out;
  ValueId x_scales = kNoValue;  // if x is the codes of a Quantise
};

// sum_j weights[j] * routed[j], plus sigmoid(shared_gate) * shared unless those are kNoValue.
struct Combine {
  ValueId routed;
  ValueId weights;
  ValueId shared;
  ValueId shared_gate;
  ValueId out;
};

// Keeps the rows that are outputs.
struct SelectOutputs {
  ValueId x;
  ValueId out;
};

// Draws or scores a token for each output (see Sampling; penalties count `history` up to and
// including the output's row), counts accepted drafts and updates each SlotProgress. It leaves the
// logits unchanged. Only a draft head's ops come after it.
struct Sample {
  ValueId logits;
  ValueId history;
  ValueId progress;
};

// out = table[the token after each row]; see Sequence::token_after(). In a draft pass that is what
// the pass before proposed.
struct EmbedNext {
  WeightId table;
  ValueId out;
};

// The parts, which are equally wide, side by side.
struct Concatenate {
  std::vector<ValueId> parts;
  ValueId out;
};

// The reverse.
struct Split {
  ValueId x;
  std::vector<ValueId> parts;
};

// Opens the first draft pass with the last accepted row of each sequence that takes part. From here
// on, rows and outputs are those of Sequence::in_draft_pass().
struct SelectDrafting {
  ValueId x;
  ValueId progress;
  ValueId out;
};

// The tokens from `first` up to `end`, which few texts have.
struct RareTokens {
  int first = 0;
  int end = 0;

  STRAIT_PORTABLE int count() const { return end - first; }
  STRAIT_PORTABLE bool holds(int token) const { return token >= first && token < end; }
};

// Closes a draft pass, and moves its rows on by one position. It draws each row's draft as Sample
// would draw from the next position, so with the same noise, and notes it in the SlotProgress.
// `logits` leaves out the rare tokens. Theirs are made and drawn from only if the step asks.
struct Propose {
  ValueId logits;
  ValueId history;
  ValueId progress;
  RareTokens rare;
  ValueId rare_logits = kNoValue;
};

}  // namespace strait::op

namespace strait {

using Op = std::variant<op::Embed, op::Norm, op::Project, op::SwiGlu, op::Add, op::Rotate,
                        op::StoreKv, op::Attend, op::SigmoidGate, op::Convolve, op::DecayGates,
                        op::DeltaRule, op::GatedNorm, op::Route, op::ExpertsUp, op::ExpertsDown,
                        op::Combine, op::SelectOutputs, op::Sample, op::Quantise, op::EmbedNgrams,
                        op::Silu, op::Inject, op::MixStreams, op::GateStreams, op::PoolKeys,
                        op::StoreBlockKeys, op::SelectBlocks, op::Gather, op::EmbedNext,
                        op::Concatenate, op::Split, op::SelectDrafting, op::Propose>;

// What an op touches, leaving out what is absent.
struct Operands {
  std::vector<ValueId> reads;
  std::vector<ValueId> writes;
  std::vector<WeightId> weights;
};
Operands operands_of(const Op& op);

}  // namespace strait
