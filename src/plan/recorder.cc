#include "plan/recorder.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/error.h"
#include "plan/step.h"

namespace strait {
namespace {

bool can_share_matrix(const Linear& a, const Linear& b) {
  return a.matrix.type_name() == b.matrix.type_name() && a.matrix.fp8_input == b.matrix.fp8_input &&
         a.bias.has_value() == b.bias.has_value() &&
         (!a.bias || !b.bias || a.bias->dtype == b.bias->dtype);
}

// Puts `part` beneath `merged`.
void append_rows(Weight& merged, const Weight& part) {
  // "layers.0.mlp.gate_proj+up_proj": the shared folder of the names is spelled once.
  const auto common = std::ranges::mismatch(merged.name, part.name).in2 - part.name.begin();
  merged.name += "+" + part.name.substr(part.name.substr(0, common).rfind('.') + 1);
  merged.rows += part.rows;
  merged.runs.insert(merged.runs.end(), part.runs.begin(), part.runs.end());
}

// Biases merge as matrices of one column.
Weight as_column(Weight row) {
  for (RowRun& run : row.runs) {
    run.first *= row.columns;
    run.count *= row.columns;
  }
  row.rows *= std::exchange(row.columns, 1);
  return row;
}

Weight column_order_of(const Weight& matrix) {
  Weight order{.name = matrix.name + kColumnOrderSuffix,
               .dtype = DType::kI32,
               .groups = matrix.groups,
               .columns = matrix.columns};
  for (size_t group = 0; group < static_cast<size_t>(matrix.groups); ++group) {
    const RowRun& first = matrix.runs[group * matrix.runs.size() / matrix.groups];
    order.runs.push_back({first.tensor + kColumnOrderSuffix, 0, 1});
  }
  return order;
}

}  // namespace

Recorder::Recorder(DType model_dtype, int max_drafts, std::optional<DType> kv_dtype)
    : kv_dtype_(kv_dtype.value_or(model_dtype)) {
  if (max_drafts < 0 || max_drafts >= kMaxShortRows) {
    fail("{} drafts a step is out of range; use 0 to {}", max_drafts, kMaxShortRows - 1);
  }
  plan_.dtype = model_dtype;
  plan_.max_drafts = max_drafts;
}

Act Recorder::embed(std::string_view name, Weight table) {
  if (table.column_order != 0) {
    fail("the embedding table {} is in activation order (desc_act); use another release",
         table.name);
  }
  plan_.vocabulary = table.rows;
  Value history = describe("token_history", Role::kKvCache, Extent::kPages, kPageTokens);
  Value progress = describe("slot_progress", Role::kState, Extent::kSlots,
                            sizeof(SlotProgress) / sizeof(int32_t));
  history.dtype = progress.dtype = DType::kI32;
  history_ = plan_.add(history);
  progress_ = plan_.add(progress);
  const ValueId out = plan_.add(describe(name, Role::kActivation, Extent::kRows, table.columns));
  plan_.ops.emplace_back(op::Embed{store(std::move(table)), history_, out, progress_});
  return Act(out);
}

Act Recorder::embed_ngrams(std::string_view name, Weight table, NgramHash hash) {
  const int64_t size = int64_t{hash.heads()} * table.columns;
  const ValueId out = plan_.add(describe(name, Role::kActivation, Extent::kRows, size));
  table.on_host = true;
  plan_.ops.emplace_back(op::EmbedNgrams{store(std::move(table)), std::move(hash), history_, out});
  return Act(out);
}

Act Recorder::norm(std::string_view name, Act x, NormSpec norm) {
  const ValueId out = activation(name, x.id_);
  const int streams = norm.streams;
  plan_.ops.emplace_back(op::Norm{x.id_, store(std::move(norm)), out, streams});
  return Act(out);
}

Act Recorder::project(Act x, Linear linear) { return project_merged(x, {std::move(linear)})[0]; }

std::vector<Act> Recorder::project_merged(Act x, std::vector<Linear> parts) {
  std::vector<Act> results;
  for (auto first = parts.begin(); first != parts.end();) {
    const auto end = std::find_if(first, parts.end(), [&](const Linear& part) {
      return part.matrix.column_order != first->matrix.column_order;
    });
    project_alike(input_of(first->name, first->matrix, x.id_), {first, end}, results);
    first = end;
  }
  return results;
}

// One op, for parts that have their columns in one order.
void Recorder::project_alike(ValueId x, std::span<const Linear> parts, std::vector<Act>& results) {
  op::Project op{x, {}, {}};
  int column = 0;
  for (size_t first = 0, next = 0; first < parts.size(); first = next) {
    const int segment_column = column;
    Weight matrix = parts[first].matrix;
    std::optional<Weight> bias;
    for (; next < parts.size() && can_share_matrix(parts[first], parts[next]); ++next) {
      const Linear& part = parts[next];
      if (next > first) append_rows(matrix, part.matrix);
      if (part.bias && bias) append_rows(*bias, as_column(*part.bias));
      if (part.bias && !bias) bias = as_column(*part.bias);
      op.outs.push_back(activation(part.name, x, part.matrix.rows));
      results.push_back(Act(op.outs.back()));
      plan_.values.back().column = column;
      column += part.matrix.rows;
    }
    op.segments.push_back(
        {store_matrix(std::move(matrix)), bias ? store(*bias) : kNoWeight, segment_column});
    column = round_up(column, op::kColumnAlignment);
  }
  for (const ValueId out : op.outs) {
    plan_.values[out].buffer = op.outs.front();
    plan_.values[out].stride = column;
  }
  plan_.ops.emplace_back(std::move(op));
}

// x in the order of the matrix's columns, for the product whose result is `name`.
ValueId Recorder::input_of(std::string_view name, const Weight& matrix, ValueId x,
                           ValueId experts) {
  if (matrix.column_order == 0) return x;
  const int64_t parts = experts == kNoValue ? 1 : width(experts);
  const ValueId out = activation(fmt::format("{}.gathered", name), x, parts * matrix.columns);
  plan_.ops.emplace_back(op::Gather{x, store(column_order_of(matrix)), out, experts});
  return out;
}

Act Recorder::swiglu(std::string_view name, Act gate, Act up) {
  const ValueId out = activation(name, gate.id_);
  plan_.ops.emplace_back(op::SwiGlu{gate.id_, up.id_, out});
  return Act(out);
}

Act Recorder::add(std::string_view name, Act residual, Act update) {
  const ValueId out = activation(name, residual.id_);
  plan_.ops.emplace_back(op::Add{residual.id_, update.id_, out});
  return Act(out);
}

Act Recorder::silu(std::string_view name, Act x, float factor) {
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(op::Silu{x.id_, factor, out});
  return Act(out);
}

Act Recorder::open_streams(std::string_view name, Act x, int count) {
  const ValueId out = activation(name, x.id_, int64_t{count} * width(x.id_));
  plan_.ops.emplace_back(op::Inject{kNoValue, kNoValue, x.id_, out});
  return Act(out);
}

Act Recorder::inject(std::string_view name, Act streams, Act gates, Act update) {
  const ValueId out = activation(name, streams.id_);
  plan_.ops.emplace_back(op::Inject{streams.id_, gates.id_, update.id_, out});
  return Act(out);
}

Act Recorder::mix_streams(std::string_view name, Act streams, Act gates, int count) {
  const ValueId out = activation(name, streams.id_, width(streams.id_) / count);
  plan_.ops.emplace_back(op::MixStreams{streams.id_, gates.id_, out});
  return Act(out);
}

Act Recorder::gate_streams(std::string_view name, Act key, Act query, Act value) {
  const ValueId out = activation(name, query.id_);
  plan_.ops.emplace_back(op::GateStreams{key.id_, query.id_, value.id_, out});
  return Act(out);
}

Act Recorder::rotate(std::string_view name, Act x, int head_size, std::optional<NormSpec> norm,
                     const RotarySpec& rotary, int lag) {
  const WeightId frequencies = store(Weight{.name = "rotary_frequencies",
                                            .dtype = DType::kF32,
                                            .columns = static_cast<int>(rotary.frequencies.size()),
                                            .computed = rotary.frequencies});
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(op::Rotate{x.id_, head_size, norm ? store(*norm) : op::NormWeight{},
                                    frequencies, rotary.magnitude, out, lag});
  return Act(out);
}

Act Recorder::pool_keys(std::string_view name, Act x, int block) {
  const int ring = block - 1 + kMaxShortRows;
  const ValueId history = history_of(name, "open_block", x.id_, ring);
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(op::PoolKeys{x.id_, block, history, ring, out});
  return Act(out);
}

void Recorder::store_block_keys(Act keys, int block) {
  if (kPageTokens % block != 0) {
    fail("the indexer's blocks of {} tokens do not divide a page of {}; use another model", block,
         kPageTokens);
  }
  const ValueId cache = lasting(describe("indexer.cache", Role::kKvCache, Extent::kPages,
                                         int64_t{kPageTokens} / block * width(keys.id_)));
  plan_.ops.emplace_back(op::StoreBlockKeys{keys.id_, block, cache});
}

void Recorder::store_kv(Act k, Act v, op::KvScales scales) {
  Value cache = describe("attn.cache", Role::kKvCache, Extent::kPages,
                         int64_t{2} * kPageTokens * width(k.id_));
  cache.dtype = kv_dtype_;
  if (kv_dtype_ != DType::kFP8) scales = {};
  plan_.ops.emplace_back(op::StoreKv{k.id_, v.id_, lasting(cache), scales});
}

BlockChoice Recorder::select_blocks(std::string_view name, Act q, Act keys, int block, int count) {
  store_block_keys(keys, block);
  const ValueId cache = std::get<op::StoreBlockKeys>(plan_.ops.back()).cache;
  const ValueId out = indices(name, count);
  plan_.ops.emplace_back(
      op::SelectBlocks{q.id_, cache, width(q.id_) / width(keys.id_), block, out});
  return {Indices(out), block};
}

Act Recorder::attend(std::string_view name, Act q, Act k, Act v, int head_size, op::KvScales scales,
                     std::optional<BlockChoice> choice) {
  store_kv(k, v, scales);
  const auto store = std::get<op::StoreKv>(plan_.ops.back());
  const ValueId out = activation(name, q.id_);
  plan_.ops.emplace_back(op::Attend{
      q.id_, store.cache, width(q.id_) / head_size, width(k.id_) / head_size, head_size, out,
      store.scales, choice ? choice->blocks.id_ : kNoValue, choice ? choice->block : 0});
  return Act(out);
}

Act Recorder::sigmoid_gate(std::string_view name, Act x, Act gate) {
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(op::SigmoidGate{x.id_, gate.id_, out});
  return Act(out);
}

Act Recorder::convolve(std::string_view name, Act x, Weight weight, int dilation) {
  const int taps = weight.columns / width(x.id_);
  const int ring = (taps - 1) * dilation + kMaxShortRows;
  const ValueId history = history_of(name, "conv_history", x.id_, ring);
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(
      op::Convolve{x.id_, store(std::move(weight)), taps, history, ring, out, dilation});
  return Act(out);
}

Wide Recorder::decay_gates(std::string_view name, Act a, Act b, Weight a_log, Weight dt_bias) {
  const ValueId out =
      wide(name, Role::kWide, Extent::kRows, int64_t{2} * width(a.id_), WideReason::kDecayGates);
  plan_.ops.emplace_back(
      op::DecayGates{a.id_, b.id_, store(std::move(a_log)), store(std::move(dt_bias)), out});
  return Wide(out);
}

Act Recorder::delta_rule(std::string_view name, Act qkv, Wide gates, const op::DeltaShape& shape) {
  op::DeltaRule op{.qkv = qkv.id_, .gates = gates.id_, .shape = shape};
  op.state = wide("gdn.state", Role::kState, Extent::kSlots,
                  int64_t{shape.key_size} * shape.values(), WideReason::kRecurrentState);
  const int64_t pending = int64_t{shape.value_heads} * kPendingRows;
  op.pending_keys = plan_.add(
      describe("gdn.pending_keys", Role::kState, Extent::kSlots, pending * shape.key_size));
  op.pending_deltas = wide("gdn.pending_deltas", Role::kState, Extent::kSlots,
                           pending * shape.value_size, WideReason::kRecurrentState);
  op.pending_decays =
      wide("gdn.pending_decays", Role::kState, Extent::kSlots, pending, WideReason::kDecayGates);
  op.out = activation(name, qkv.id_, shape.values());
  plan_.ops.emplace_back(op);
  return Act(op.out);
}

Act Recorder::gated_norm(std::string_view name, Act x, Act gate, NormSpec norm, bool sigmoid) {
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(op::GatedNorm{x.id_, gate.id_, store(std::move(norm)), out, sigmoid});
  return Act(out);
}

Routing Recorder::route(Act logits, int chosen, bool renormalise) {
  const ValueId experts = indices("moe.experts", chosen);
  const ValueId weights =
      wide("moe.weights", Role::kWide, Extent::kRows, chosen, WideReason::kRouterWeights);
  plan_.ops.emplace_back(op::Route{logits.id_, chosen, renormalise, experts, weights});
  return {Indices(experts), Wide(weights)};
}

Act Recorder::experts_up(std::string_view name, Act x, Indices experts, Weight gate_up) {
  const ValueId input = input_of(name, gate_up, x.id_, experts.id_);
  const ValueId out = activation(name, x.id_, int64_t{width(experts.id_)} * (gate_up.rows / 2));
  plan_.ops.emplace_back(op::ExpertsUp{input, experts.id_, store_matrix(std::move(gate_up)), out});
  return Act(out);
}

Act Recorder::experts_down(std::string_view name, Act x, Indices experts, Weight down) {
  const ValueId input = input_of(name, down, x.id_, experts.id_);
  const ValueId out = activation(name, x.id_, int64_t{width(experts.id_)} * down.rows);
  plan_.ops.emplace_back(op::ExpertsDown{input, experts.id_, store_matrix(std::move(down)), out});
  return Act(out);
}

Act Recorder::combine(std::string_view name, Act routed, Wide weights,
                      std::optional<SharedExpert> shared) {
  const ValueId out = activation(name, routed.id_, width(routed.id_) / width(weights.id_));
  plan_.ops.emplace_back(op::Combine{routed.id_, weights.id_,
                                     shared ? shared->output.id_ : kNoValue,
                                     shared ? shared->gate.id_ : kNoValue, out});
  return Act(out);
}

Act Recorder::select_outputs(std::string_view name, Act x) {
  const ValueId out = plan_.add(describe(name, Role::kActivation, Extent::kOutputs, width(x.id_)));
  plan_.ops.emplace_back(op::SelectOutputs{x.id_, out});
  return Act(out);
}

Wide Recorder::logits(Act x, Weight head, std::string name) {
  const ValueId out = project(x, {std::move(name), std::move(head), {}}).id_;
  Value& value = plan_.values[out];
  value.dtype = DType::kF32;
  value.role = Role::kWide;
  value.reason = WideReason::kLogits;
  return Wide(out);
}

void Recorder::sample(Wide logits) {
  plan_.ops.emplace_back(op::Sample{logits.id_, history_, progress_});
}

Act Recorder::embed_next(std::string_view name, Weight table) {
  const ValueId out = plan_.add(describe(name, Role::kActivation, Extent::kRows, table.columns));
  plan_.ops.emplace_back(op::EmbedNext{store(std::move(table)), out});
  return Act(out);
}

Act Recorder::concatenate(std::string_view name, const std::vector<Act>& parts) {
  const ValueId first = parts.front().id_;
  op::Concatenate op{{}, activation(name, first, std::ssize(parts) * width(first))};
  for (const Act part : parts) op.parts.push_back(part.id_);
  plan_.ops.emplace_back(op);
  return Act(op.out);
}

std::vector<Act> Recorder::split(std::string_view name, Act x, int parts) {
  op::Split op{x.id_, {}};
  std::vector<Act> results;
  for (int part = 0; part < parts; ++part) {
    op.parts.push_back(activation(fmt::format("{}{}", name, part), x.id_, width(x.id_) / parts));
    results.push_back(Act(op.parts.back()));
  }
  plan_.ops.emplace_back(std::move(op));
  return results;
}

Act Recorder::select_drafting(std::string_view name, Act x) {
  const ValueId out = activation(name, x.id_);
  plan_.ops.emplace_back(op::SelectDrafting{x.id_, progress_, out});
  return Act(out);
}

void Recorder::propose(Wide logits, op::RareTokens rare, std::optional<Wide> rare_logits) {
  plan_.ops.emplace_back(op::Propose{logits.id_, history_, progress_, rare,
                                     rare_logits ? rare_logits->id_ : kNoValue});
  plan_.rare_tokens = rare;
  ++plan_.draft_passes;
}

Value Recorder::describe(std::string_view name, Role role, Extent extent, int64_t width) const {
  Value value{"", plan_.dtype, role, extent, width};
  value.name = (value.persistent() ? layer_ : scope_) + std::string(name);
  return value;
}

ValueId Recorder::lasting(Value value) {
  const auto known = std::ranges::find(plan_.values, value.name, &Value::name);
  return known != plan_.values.end() && layer_ != scope_ ? known->buffer
                                                         : plan_.add(std::move(value));
}

ValueId Recorder::activation(std::string_view name, ValueId like, int64_t width) {
  return plan_.add(describe(name, Role::kActivation, plan_.values[like].extent, width));
}

ValueId Recorder::activation(std::string_view name, ValueId like) {
  return activation(name, like, width(like));
}

ValueId Recorder::wide(std::string_view name, Role role, Extent extent, int64_t width,
                       WideReason reason) {
  Value value = describe(name, role, extent, width);
  value.dtype = DType::kF32;
  value.reason = reason;
  return plan_.add(value);
}

ValueId Recorder::indices(std::string_view name, int width) {
  Value value = describe(name, Role::kIndex, Extent::kRows, width);
  value.dtype = DType::kI32;
  return plan_.add(value);
}

// Named for the block of the result `name`: "gdn.mixed" has a "gdn.conv_history".
ValueId Recorder::history_of(std::string_view name, std::string_view kind, ValueId x, int ring) {
  return lasting(describe(fmt::format("{}{}", name.substr(0, name.rfind('.') + 1), kind),
                          Role::kState, Extent::kSlots, int64_t{ring} * width(x)));
}

int Recorder::width(ValueId value) const { return static_cast<int>(plan_.values[value].width); }

int64_t Recorder::weight_bytes() const {
  int64_t bytes = 0;
  for (const Weight& weight : plan_.weights) bytes += weight.on_host ? 0 : weight.bytes();
  return bytes;
}

WeightId Recorder::store(Weight weight) {
  const auto id = static_cast<WeightId>(
      std::ranges::find(plan_.weights, weight.name, &Weight::name) - plan_.weights.begin());
  if (id == std::ssize(plan_.weights)) plan_.weights.push_back(std::move(weight));
  return id;
}

WeightId Recorder::store_matrix(Weight weight) {
  const WeightId id = store(std::move(weight));
  plan_.weights[id].is_matrix = true;
  return id;
}

op::NormWeight Recorder::store(NormSpec norm) {
  return {store(std::move(norm.weight)), norm.offset, norm.epsilon};
}

}  // namespace strait
