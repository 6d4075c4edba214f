#pragma once

#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "backend/reference/table.h"
#include "plan/launch.h"
#include "plan/plan.h"
#include "plan/step.h"

namespace strait::reference {

// A row of the step, with its stand-ins resolved.
struct Row {
  int sequence;
  int position;
  int32_t token;
};

// Computes a plan one op at a time, as plan/ops.h words it, for tests to hold the back ends
// against. A step is forward(), then a token for each output (see sampler.h), then commit(). With
// a draft head, next_draft_pass() and take_drafts() follow in turn.
class Reference {
 public:
  // Sees each value as soon as it is made, and may change it for the ops that follow.
  using Observer = std::function<void(ValueId, Table&)>;

  // Rounds the rows that a matrix is about to multiply, as a kernel that quantises its input does.
  using InputRounding = std::function<void(const Weight& matrix, Table& x)>;

  // Makes dummy weights if `source` is null. The plan and the source must outlive it.
  Reference(const Plan& plan, const TensorSource* source, InputRounding round_input = {});

  // `ops` are the plan's, or those that a program makes of them.
  void forward(const Step& step, const std::vector<Op>& ops, const Observer& observer);

  // Takes the outputs' tokens, and gives each sequence's count of accepted drafts.
  std::vector<int32_t> commit(std::span<const int32_t> tokens);

  // Runs the head's ops up to its next logits. False if the step has no pass left.
  bool next_draft_pass(const Observer& observer);
  void take_drafts(std::span<const int32_t> drafts);

  // Of the latest forward() or draft pass.
  const Step& step() const { return step_; }
  const Table& logits() const { return logits_; }
  const Row& row(int64_t index) const { return rows_[index]; }
  const Row& output(int64_t index) const { return rows_[output_rows_[index]]; }
  // Up to the row, and in a draft pass one token further.
  std::vector<int32_t> history(const Row& row) const;
  // For each whole block that a row sees.
  std::vector<float> block_scores(const op::SelectBlocks& op, int64_t row) const;

 private:
  using State = std::vector<float>;
  struct KeyValue {
    std::vector<float> key;
    std::vector<float> value;
  };

  void run(const op::Embed& op);
  void run(const op::EmbedNgrams& op);
  void run(const op::Norm& op);
  void run(const op::Silu& op);
  void run(const op::Inject& op);
  void run(const op::MixStreams& op);
  void run(const op::GateStreams& op);
  void run(const op::PoolKeys& op);
  void run(const op::StoreBlockKeys& op);
  void run(const op::SelectBlocks& op);
  void run(const op::Quantise& op);
  void run(const op::Gather& op);
  void run(const op::Project& op);
  void run(const op::SwiGlu& op);
  void run(const op::Add& op);
  void run(const op::Rotate& op);
  void run(const op::StoreKv& op);
  void run(const op::Attend& op);
  void run(const op::SigmoidGate& op);
  void run(const op::Convolve& op);
  void run(const op::DecayGates& op);
  void run(const op::DeltaRule& op);
  void run(const op::GatedNorm& op);
  void run(const op::Route& op);
  void run(const op::ExpertsUp& op);
  void run(const op::ExpertsDown& op);
  void run(const op::Combine& op);
  void run(const op::SelectOutputs& op);
  void run(const op::Sample& op);
  void run(const op::EmbedNext& op);
  void run(const op::Concatenate& op);
  void run(const op::Split& op);
  void run(const op::SelectDrafting& op);
  void run(const op::Propose& op);

  // Runs ops until one draws tokens, or would open a draft pass that the step does not ask for.
  bool run_to_logits(const Observer& observer);

  void copy_page(CacheCopy copy);
  void copy_slot(CacheCopy copy);

  // Zeros, with as many rows as the value has in this step.
  Table& make(ValueId value);
  // The input of a product, which may be codes and their scales.
  Table input(ValueId x, ValueId scales) const;
  void pair_up(ValueId a, ValueId b, ValueId out, float (*combine)(float, float));
  Table read(WeightId id, int64_t first, int64_t count) const;
  const Table& weight(WeightId id, int group = 0);
  Table product(WeightId matrix, int group, Table x);
  void normalise(std::span<float> x, const op::NormWeight& norm, int part = 0);
  std::vector<int> attended_positions(const op::Attend& op, int64_t row) const;

  // For each choice of each row, the chosen expert's matrix times its input.
  Table multiply_experts(WeightId matrix, const Table& experts, const Table& inputs);

  // Where a sequence's position lies among the tokens of all pages.
  int64_t place(int sequence, int position) const;

  // Takes each sequence's state through its rows, keeping it wherever a step may go on from.
  void scan(ValueId state, int64_t size, const std::function<void(int, State&)>& advance);

  const Plan& plan_;
  const TensorSource* source_;
  InputRounding round_input_;
  std::map<std::pair<WeightId, int>, Table> weights_;  // by group, read on first use

  Step step_;
  std::vector<Op> ops_;
  size_t next_op_ = 0;
  int pass_ = kNoPass;
  std::vector<int32_t> next_tokens_;  // by row
  std::vector<Row> rows_;
  std::vector<int> output_rows_;
  std::vector<Table> values_;
  Table logits_;

  std::map<int64_t, int32_t> tokens_;                               // by place
  std::map<ValueId, std::vector<KeyValue>> caches_;                 // by place
  std::map<std::pair<ValueId, int>, std::map<int, State>> states_;  // by slot, then by length
  std::map<int, SlotProgress> progress_;
};

}  // namespace strait::reference
