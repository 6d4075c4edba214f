#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.h"

namespace strait {

class Recorder;

// A value as model code sees it. Only the recorder makes one, and no kind converts to another, so
// model code cannot choose a dtype or pass an f32 value where an activation belongs.
template <Role kRole>
class Handle {
  friend class Recorder;
  explicit Handle(ValueId id) : id_(id) {}
  ValueId id_;
};
using Act = Handle<Role::kActivation>;
using Wide = Handle<Role::kWide>;
using Indices = Handle<Role::kIndex>;

// rms(x) * (offset + weight)
struct NormSpec {
  Weight weight;
  float offset;
  float epsilon;
  int streams = 1;  // parts of the row that are normalised apart
};

struct RotarySpec {
  std::vector<float> frequencies;
  float magnitude = 1;
};

// One part of a projection, and the name of its result.
struct Linear {
  std::string name;
  Weight matrix;
  std::optional<Weight> bias;
};

struct Routing {
  Indices experts;
  Wide weights;
};

// The blocks of `block` tokens that each row attends to.
struct BlockChoice {
  Indices blocks;
  int block;
};

struct SharedExpert {
  Act output;
  Act gate;
};

// Turns calls into a Plan; plan/ops.h has the maths. `name` is the result's, within the scope.
// Weights with the same name are stored once.
class Recorder {
 public:
  // The KV cache has the model's dtype unless `kv_dtype` is given.
  Recorder(DType model_dtype, int max_drafts, std::optional<DType> kv_dtype = std::nullopt);

  // Prefixes the names of later values, as in "layers.3.". Scopes with the same `layer` share the
  // values that outlive a step.
  void set_scope(const std::string& scope) { set_scope(scope, scope); }
  void set_scope(std::string scope, std::string layer) {
    scope_ = std::move(scope);
    layer_ = std::move(layer);
  }

  Act embed(std::string_view name, Weight table);
  Act embed_ngrams(std::string_view name, Weight table, NgramHash hash);
  Act norm(std::string_view name, Act x, NormSpec norm);
  Act project(Act x, Linear linear);
  std::vector<Act> project_merged(Act x, std::vector<Linear> parts);
  Act swiglu(std::string_view name, Act gate, Act up);
  Act add(std::string_view name, Act residual, Act update);

  Act silu(std::string_view name, Act x, float factor);
  Act open_streams(std::string_view name, Act x, int count);
  Act inject(std::string_view name, Act streams, Act gates, Act update);
  Act mix_streams(std::string_view name, Act streams, Act gates, int count);
  Act gate_streams(std::string_view name, Act key, Act query, Act value);

  Act rotate(std::string_view name, Act x, int head_size, std::optional<NormSpec> norm,
             const RotarySpec& rotary, int lag = 0);
  Act pool_keys(std::string_view name, Act x, int block);
  // These two only fill the caches of the two below.
  void store_block_keys(Act keys, int block);
  void store_kv(Act k, Act v, op::KvScales scales);
  BlockChoice select_blocks(std::string_view name, Act q, Act keys, int block, int count);
  Act attend(std::string_view name, Act q, Act k, Act v, int head_size, op::KvScales scales = {},
             std::optional<BlockChoice> choice = std::nullopt);
  Act sigmoid_gate(std::string_view name, Act x, Act gate);

  // `weight` is one row: every tap of the first channel, then of the second, and so on.
  Act convolve(std::string_view name, Act x, Weight weight, int dilation = 1);
  Wide decay_gates(std::string_view name, Act a, Act b, Weight a_log, Weight dt_bias);
  Act delta_rule(std::string_view name, Act qkv, Wide gates, const op::DeltaShape& shape);
  Act gated_norm(std::string_view name, Act x, Act gate, NormSpec norm, bool sigmoid = false);

  Routing route(Act logits, int chosen, bool renormalise);
  Act experts_up(std::string_view name, Act x, Indices experts, Weight gate_up);
  Act experts_down(std::string_view name, Act x, Indices experts, Weight down);
  Act combine(std::string_view name, Act routed, Wide weights, std::optional<SharedExpert> shared);

  Act select_outputs(std::string_view name, Act x);
  Wide logits(Act x, Weight head, std::string name = "logits");

  void sample(Wide logits);

  // For a draft head, after sample().
  Act embed_next(std::string_view name, Weight table);
  Act concatenate(std::string_view name, const std::vector<Act>& parts);
  std::vector<Act> split(std::string_view name, Act x, int parts);
  Act select_drafting(std::string_view name, Act x);
  void propose(Wide logits, op::RareTokens rare, std::optional<Wide> rare_logits);

  // Of those so far that a back end holds.
  int64_t weight_bytes() const;

  Plan finish() && { return std::move(plan_); }

 private:
  Value describe(std::string_view name, Role role, Extent extent, int64_t width) const;
  ValueId activation(std::string_view name, ValueId like, int64_t width);
  ValueId activation(std::string_view name, ValueId like);
  ValueId wide(std::string_view name, Role role, Extent extent, int64_t width, WideReason reason);
  ValueId indices(std::string_view name, int width);
  void project_alike(ValueId x, std::span<const Linear> parts, std::vector<Act>& results);
  ValueId input_of(std::string_view name, const Weight& matrix, ValueId x,
                   ValueId experts = kNoValue);
  ValueId history_of(std::string_view name, std::string_view kind, ValueId x, int ring);
  ValueId lasting(Value value);
  int width(ValueId value) const;
  WeightId store(Weight weight);
  WeightId store_matrix(Weight weight);
  op::NormWeight store(NormSpec norm);

  Plan plan_;
  DType kv_dtype_;
  std::string scope_;
  std::string layer_;
  ValueId history_ = kNoValue;
  ValueId progress_ = kNoValue;
};

}  // namespace strait
