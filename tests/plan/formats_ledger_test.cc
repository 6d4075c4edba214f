// The dtype rule holds whatever the weights' format.

#include <gmock/gmock.h>

#include <array>
#include <map>

#include "checkpoint/quantised/on_load.h"
#include "checkpoint/quantised/recipe.h"
#include "plan/ledger.h"
#include "plan/real_schedules.h"
#include "support/fake_checkpoint.h"

namespace strait {
namespace {

constexpr StepShape kOneRow{.short_sequences = 1, .short_rows = 1, .outputs = 1, .context = 1000};
constexpr StepShape kManyShort{.short_sequences = 40, .short_rows = 60, .outputs = 60};
constexpr StepShape kLongAndShort{
    .short_sequences = 2, .short_rows = 2, .long_sequences = 1, .long_rows = 512, .outputs = 3};
constexpr std::array kShapes = {kOneRow, kManyShort, kLongAndShort};

// What passes between ops or outlives the step, less the quantised copies that feed products.
std::map<std::string, DType> value_dtypes(const Schedule& schedule, const StepShape& shape) {
  std::map<std::string, DType> dtypes;
  for (const LedgerEntry& entry : make_ledger(schedule, shape).entries) {
    if (entry.kind == "weight" || entry.kind == "mapped" || entry.kind == "scratch" ||
        entry.kind == "narrow" || entry.reason == WideReason::kQuantisationScales) {
      continue;
    }
    dtypes[entry.name] = entry.dtype;
  }
  return dtypes;
}

class FormatsLedger : public RealSchedule {
 protected:
  ModelConfig model() const { return models::shallow(config()); }

  // Per-tensor FP8. Leaving one part in floats splits each merged projection.
  Schedule fp8_schedule(bool fp8_input, bool split) const {
    const auto recipe = std::make_shared<Recipe>();
    recipe->add(glob_pattern("*_attn.*_proj*"), {Format::kFp8, fp8_input});
    recipe->add(glob_pattern("*.in_proj_*"), {Format::kFp8, fp8_input});
    for (const char* part : {"in_proj_a", "in_proj_b"}) recipe->ignore(part_pattern(part));
    if (split) {
      for (const char* part : {"k_proj", "in_proj_z"}) recipe->ignore(part_pattern(part));
    }
    ModelConfig quantised = model();
    quantised.recipe = recipe;
    return schedule_of(quantised, device());
  }

  void expect_the_dtypes_of_bf16(const Schedule& schedule) const {
    const Schedule plain = schedule_of(model(), device());
    for (const StepShape& shape : kShapes) {
      EXPECT_THAT(value_dtypes(schedule, shape), testing::ContainerEq(value_dtypes(plain, shape)));
    }
  }
};

TEST_P(FormatsLedger, APerTensorFp8ProjectionReturnsTheModelDtype) {
  for (const bool fp8_input : {false, true}) {
    for (const bool split : {false, true}) {
      const Schedule schedule = fp8_schedule(fp8_input, split);
      for (const StepShape& shape : kShapes) {
        SCOPED_TRACE(testing::Message() << fp8_input << split << " in " << shape.rows() << " rows");
        const Ledger ledger = make_ledger(schedule, shape);
        for (const char* ending : {"v_proj.weight", split ? "in_proj_qkv.weight" : "z.weight"}) {
          const LedgerEntry weight = ending_in(ledger, ending).at(0);
          EXPECT_EQ(weight.format, Format::kFp8) << weight.name;
          EXPECT_EQ(weight.name.find('+') == std::string::npos, split) << weight.name;
        }
        for (const char* name : {"attn.q", "attn.gate", "attn.k", "attn.v", "gdn.qkv", "gdn.z"}) {
          const LedgerEntry result = ending_in(ledger, name).at(0);
          EXPECT_EQ(result.dtype, DType::kBF16) << name;
          EXPECT_EQ(result.bytes_written, 2 * result.shape.at(0) * result.shape.at(1)) << name;
        }
      }
    }
  }
}

TEST_P(FormatsLedger, Fp8ProjectionsKeepTheFusedGdnKernel) {
  for (const bool split : {false, true}) {
    const Schedule schedule = fp8_schedule(/*fp8_input=*/true, split);
    for (const StepShape& shape : kShapes) {
      EXPECT_THAT(ending_in(make_ledger(schedule, shape), "gdn.core").at(0).kernel,
                  testing::StartsWith("gdn_step"));
    }
  }
}

TEST_P(FormatsLedger, TheGatedNormWritesFp8ForAW8A8Projection) {
  const Schedule schedule = fp8_schedule(/*fp8_input=*/true, /*split=*/false);
  for (const StepShape& shape : kShapes) {
    const Ledger ledger = make_ledger(schedule, shape);
    const std::vector<LedgerEntry> copies = ending_in(ledger, "gdn.normed.fp8");
    const LedgerEntry normed = ending_in(ledger, "gdn.normed").at(0);
    EXPECT_EQ(normed.dtype, DType::kBF16);
    if (device() == Device::kCpu || shape.rows() == 1) {
      EXPECT_THAT(copies, testing::IsEmpty());
      continue;
    }
    const LedgerEntry& copy = copies.at(0);
    EXPECT_EQ(copy.dtype, DType::kFP8);
    EXPECT_EQ(copy.kernel, shape.long_rows > 0 ? "gdn_step+gated_norm" : "gdn_step");
    EXPECT_EQ(copy.bytes_written, shape.rows() * copy.shape.at(1));
    EXPECT_EQ(copy.bytes_read, copy.bytes_written);
    EXPECT_EQ(normed.bytes_written, 0);
    EXPECT_EQ(ending_in(ledger, "gdn.out").at(0).kernel, "matmul_fp8");
  }
}

class EveryFormat : public FormatsLedger {
 protected:
  Schedule schedule_in(const FormatInfo& format) const {
    ModelConfig quantised = model();
    quantised.recipe = named_recipe(format.name == "fp8" ? "fp8_channel" : format.name);
    return schedule_of(quantised, device());
  }
};

TEST_P(EveryFormat, HasTheActivationDtypesOfBf16) {
  for (const FormatInfo& format : std::span(kFormats).subspan(1)) {
    SCOPED_TRACE(format.name);
    const Schedule schedule = schedule_in(format);
    const char* matrix = config().moe.experts > 0 ? "experts.gate_up_proj" : "down_proj.weight";
    EXPECT_EQ(name_of(ending_in(make_ledger(schedule, kOneRow), matrix).at(0).format), format.name);
    expect_the_dtypes_of_bf16(schedule);
  }
}

TEST_P(EveryFormat, MovesTheQueryAndItsGateAsBf16) {
  const int64_t row_bytes = int64_t{config().attention.heads} * 256 * 2;
  for (const FormatInfo& format : std::span(kFormats).subspan(1)) {
    const Schedule schedule = schedule_in(format);
    for (const StepShape& shape : kShapes) {
      SCOPED_TRACE(testing::Message() << format.name << " in " << shape.rows() << " rows");
      const Ledger ledger = make_ledger(schedule, shape);
      EXPECT_EQ(name_of(ending_in(ledger, "v_proj.weight").at(0).format), format.name);
      for (const char* name : {"attn.q", "attn.gate"}) {
        const std::vector<LedgerEntry> entries = ending_in(ledger, name);
        ASSERT_EQ(entries.size(), 1) << name;
        EXPECT_EQ(entries[0].dtype, DType::kBF16) << name;
        EXPECT_LE(entries[0].bytes_written, shape.rows() * row_bytes) << name;
        EXPECT_LE(entries[0].bytes_read, shape.rows() * row_bytes) << name;
      }
    }
  }
}

// As a GGUF file has them.
TEST_P(FormatsLedger, F32NormWeightsWidenNoActivation) {
  auto floats = std::make_unique<FakeCheckpoint>(model());
  for (const char* part : {"norm", "conv1d", "A_log", "dt_bias"})
    floats->set_dtype(part, DType::kF32);
  const auto source = quantise_on_load(std::move(floats), "q8_0");
  const Schedule schedule =
      schedule_of(model(), device(), Keep::kNothing, DType::kBF16, source.get());
  const Ledger decode = make_ledger(schedule, kOneRow);
  EXPECT_THAT(ending_in(decode, "norm.weight"),
              testing::AllOf(testing::SizeIs(8),
                             testing::Each(testing::Field(&LedgerEntry::dtype, DType::kF32))));
  EXPECT_EQ(ending_in(decode, "gdn.core").at(0).kernel, "gdn_step");
  expect_the_dtypes_of_bf16(schedule);
}

TEST_P(FormatsLedger, AnFp8CacheHalvesThePagesAndChangesNothingElse) {
  const Schedule plain = schedule_of(model(), device());
  const Schedule narrow = make_schedule(
      record_model(model(), nullptr, DType::kBF16, kServingLimits.drafts, DType::kFP8),
      plain.options);
  const auto cache = [](const Schedule& schedule) {
    return ending_in(make_ledger(schedule, kOneRow), "attn.cache").at(0);
  };
  EXPECT_EQ(2 * cache(narrow).bytes_read, cache(plain).bytes_read);
  std::map<std::string, DType> expected = value_dtypes(plain, kOneRow);
  expected.at(cache(plain).name) = DType::kFP8;
  EXPECT_THAT(value_dtypes(narrow, kOneRow), testing::ContainerEq(expected));
}

INSTANTIATE_TEST_SUITE_P(, FormatsLedger,
                         RealSchedule::of({{"Qwen3.6-27B", models::qwen3_6_27b()},
                                           {"Qwen3.6-35B-A3B", models::qwen3_6_35b_a3b()}}),
                         RealSchedule::name);
INSTANTIATE_TEST_SUITE_P(, EveryFormat,
                         RealSchedule::of({{"Qwen3.6-27B", models::qwen3_6_27b()},
                                           {"Qwen3.6-35B-A3B", models::qwen3_6_35b_a3b()},
                                           {"Qwen3.8-Flash-Next", models::qwen3_8_flash_next()}}),
                         RealSchedule::name);

}  // namespace
}  // namespace strait
