#include "plan/recorder.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <type_traits>

#include "base/error.h"
#include "plan/step.h"

namespace strait {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

// Model code can neither pass an f32 value as an activation nor make a value of its own.
static_assert(!std::is_constructible_v<Act, Wide>);
static_assert(!std::is_convertible_v<Wide, Act>);
static_assert(!std::is_assignable_v<Act&, Wide>);
static_assert(!std::is_constructible_v<Wide, Act>);
static_assert(!std::is_constructible_v<Act, Indices>);
static_assert(!std::is_constructible_v<Act, ValueId>);
static_assert(!std::is_default_constructible_v<Act>);

constexpr int kHidden = 16;

Weight stored(const std::string& name, int rows, int columns, DType dtype = DType::kBF16) {
  return {
      .name = name, .dtype = dtype, .rows = rows, .columns = columns, .runs = {{name, 0, rows}}};
}

Linear linear(const std::string& name, int rows, DType dtype = DType::kBF16) {
  return {name, stored(name, rows, kHidden, dtype)};
}

// The plan of an embedding, whatever `body` records, and a tied head.
template <class Body>
Plan record(DType dtype, int max_drafts, Body body) {
  Recorder recorder(dtype, max_drafts);
  const Weight table = stored("table", 100, kHidden);
  const Act x = recorder.embed("x", table);
  body(recorder, x);
  recorder.set_scope("");
  const Wide logits = recorder.logits(recorder.select_outputs("outputs", x), table);
  recorder.sample(logits);
  return std::move(recorder).finish();
}

Plan record_projection(const std::vector<Linear>& parts, DType dtype = DType::kBF16) {
  return record(dtype, 0, [&](Recorder& recorder, Act x) { recorder.project_merged(x, parts); });
}

Value value(const Plan& plan, const std::string& name) {
  return plan.values.at(std::ranges::find(plan.values, name, &Value::name) - plan.values.begin());
}

TEST(Recorder, OpensWithTheEmbeddingAndClosesWithSampling) {
  const Plan plan = record(DType::kBF16, 0, [](Recorder&, Act) {});
  EXPECT_EQ(plan.vocabulary, 100);
  EXPECT_TRUE(std::holds_alternative<op::Embed>(plan.ops.front()));
  EXPECT_TRUE(std::holds_alternative<op::Sample>(plan.ops.back()));
  EXPECT_EQ(plan.weights.size(), 1) << "a tied head is stored once";
  const Value logits = value(plan, "logits");
  EXPECT_EQ(logits.dtype, DType::kF32);
  EXPECT_EQ(logits.reason, WideReason::kLogits);
  EXPECT_EQ(logits.extent, Extent::kOutputs);
}

TEST(Recorder, PrefixesNamesWithTheScope) {
  const Plan plan = record(DType::kBF16, 0, [](Recorder& recorder, Act x) {
    recorder.set_scope("layers.3.");
    recorder.add("sum", x, x);
  });
  EXPECT_EQ(plan.values[std::get<op::Add>(plan.ops[1]).out].name, "layers.3.sum");
}

TEST(Recorder, GivesActivationsTheModelDtypeWhateverTheWeights) {
  for (const DType model : {DType::kBF16, DType::kF32}) {
    for (const DType weight : {DType::kBF16, DType::kF16, DType::kF32}) {
      const Plan plan = record_projection({linear("a", 8, weight)}, model);
      EXPECT_EQ(value(plan, "a").dtype, model);
      EXPECT_EQ(plan.weights.back().dtype, weight);
    }
  }
}

TEST(Recorder, MergesPartsOfOneFormatIntoOneMatrix) {
  const Plan plan = record_projection({linear("a", 40), linear("b", 3)});
  const auto& project = std::get<op::Project>(plan.ops[1]);
  ASSERT_EQ(project.segments.size(), 1);
  const Weight& matrix = plan.weights[project.segments[0].matrix];
  EXPECT_TRUE(matrix.is_matrix);
  EXPECT_EQ(matrix.rows, 43);
  EXPECT_THAT(matrix.runs, ElementsAre(FieldsAre("a", 0, 40), FieldsAre("b", 0, 3)));
  EXPECT_EQ(value(plan, "b").buffer, project.outs[0]);
  EXPECT_EQ(value(plan, "b").column, 40);
  EXPECT_EQ(value(plan, "b").stride, 64);
}

TEST(Recorder, StartsAnAlignedSegmentWhereTheFormatChanges) {
  const Plan plan = record_projection(
      {linear("a", 40), linear("b", 3, DType::kF32), linear("c", 3, DType::kF32)});
  const auto& project = std::get<op::Project>(plan.ops[1]);
  ASSERT_EQ(project.segments.size(), 2);
  EXPECT_EQ(project.segments[1].column, 64);
  EXPECT_EQ(value(plan, "c").column, 67);
  EXPECT_EQ(value(plan, "a").stride, 96);
}

TEST(Recorder, MergesBiasesWithTheirMatrices) {
  std::vector<Linear> parts = {linear("a", 5), linear("b", 3), linear("c", 2)};
  parts[0].bias = stored("a.bias", 1, 5);
  parts[1].bias = stored("b.bias", 1, 3);
  const Plan plan = record_projection(parts);
  const auto& project = std::get<op::Project>(plan.ops[1]);
  ASSERT_EQ(project.segments.size(), 2);
  EXPECT_THAT(plan.weights[project.segments[0].bias].runs,
              ElementsAre(FieldsAre("a.bias", 0, 5), FieldsAre("b.bias", 0, 3)));
  EXPECT_EQ(project.segments[1].bias, kNoWeight);
}

TEST(Recorder, KeepsRoomForDrafts) {
  for (const int drafts : {0, 3}) {
    const Plan plan = record(DType::kBF16, drafts, [](Recorder& recorder, Act x) {
      const std::vector<Act> in = recorder.project_merged(x, {linear("a", 2), linear("b", 2)});
      const Act mixed = recorder.convolve("mixed", x, stored("conv", 1, 4 * kHidden));
      const Wide gates =
          recorder.decay_gates("gates", in[0], in[1], stored("a_log", 1, 2), stored("dt", 1, 2));
      recorder.delta_rule("core", mixed, gates, {1, 2, 4, 4});
    });
    const auto& convolve = std::get<op::Convolve>(plan.ops[2]);
    EXPECT_EQ(convolve.taps, 4);
    EXPECT_GE(convolve.ring, convolve.taps - 1 + drafts);
  }
  EXPECT_THROW(Recorder(DType::kBF16, kMaxShortRows), Error);
  EXPECT_THROW(Recorder(DType::kBF16, -1), Error);
}

}  // namespace
}  // namespace strait
