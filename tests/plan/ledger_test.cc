#include "plan/ledger.h"

#include <gmock/gmock.h>

#include <array>
#include <map>

#include "plan/real_schedules.h"
#include "support/fake_checkpoint.h"

namespace strait::ledger_test {
namespace {

constexpr StepShape kDecode{.short_sequences = 1, .short_rows = 1, .outputs = 1, .context = 1000};
constexpr StepShape kBatch{.short_sequences = 32, .short_rows = 38, .outputs = 38, .context = 100};
constexpr StepShape kPrefill{.long_sequences = 1, .long_rows = 512, .outputs = 1};
constexpr StepShape kMixed{.short_sequences = 3,
                           .short_rows = 6,
                           .long_sequences = 2,
                           .long_rows = 300,
                           .outputs = 7,
                           .context = 200};
constexpr std::array kSteps = {kDecode, kBatch, kPrefill, kMixed};

using WideValues = std::map<std::string, WideReason>;

// Every f32 value of a bf16 model. One more must earn its place here.
WideValues allowed_f32(Device device) {
  WideValues allowed = {
      // It sums thousands of small updates, and drifts in 16 bits.
      {"gdn.state", WideReason::kRecurrentState},
      // Decays close to one are multiplied over the whole sequence.
      {"gdn.gates", WideReason::kDecayGates},
      {"gdn.pending_deltas", WideReason::kRecurrentState},
      {"gdn.pending_decays", WideReason::kDecayGates},
      // A few numbers a row, which scale whole experts.
      {"moe.weights", WideReason::kRouterWeights},
      // In bf16 the best tokens would tie.
      {"logits", WideReason::kLogits},
      // A position of 100,000 multiplies their error.
      {"rotary_frequencies", WideReason::kRotaryFrequencies},
  };
  if (device == Device::kCuda) {
    allowed.insert({
        // The running sums of the gates within a chunk.
        {"gdn.core_chunk_decays", WideReason::kDecayGates},
        // Accumulators that pass between the blocks which share a context.
        {"attn.core_partials", WideReason::kSplitSums},
        // The sampler's working copy.
        {"logits_penalised", WideReason::kLogits},
        // In bf16 the blocks at the cut would tie.
        {"indexer.blocks_scores", WideReason::kIndexerScores},
        // Accumulators that pass between the blocks which share the streams.
        {"mixer.down_partials", WideReason::kSplitSums},
        {"ffn.down_partials", WideReason::kSplitSums},
        {"head.down_partials", WideReason::kSplitSums},
    });
  } else {
    allowed.insert({
        // The state as drafts would leave it, which must not reach the slot.
        {"gdn.core.draft_state", WideReason::kRecurrentState},
        // Accumulators that pass between the threads which share a context.
        {"attn.core.parts", WideReason::kSplitSums},
        // The sampler's working copy.
        {"logits.scores", WideReason::kLogits},
        // In bf16 the blocks at the cut would tie.
        {"indexer.blocks.scores", WideReason::kIndexerScores},
        // What any kernel has widened and summed so far, in a tile that stays in a core's cache.
        {"*.operands", WideReason::kThreadTile},
        {"*.sums", WideReason::kThreadTile},
    });
  }
  return allowed;
}

std::string without_layer(const std::string& name) {
  return name.starts_with("layers.") ? name.substr(name.find('.', 7) + 1) : name;
}

// One for each layer that has it.
std::vector<LedgerEntry> entries_named(const Ledger& ledger, const std::string& name) {
  std::vector<LedgerEntry> entries = ledger.entries;
  std::erase_if(entries,
                [&](const LedgerEntry& entry) { return without_layer(entry.name) != name; });
  return entries;
}

size_t count_layers(const ModelConfig& config, Mixer mixer) {
  return std::ranges::count(config.layers, mixer, &LayerConfig::mixer);
}

// The rows of a value that the step's launches load, or store.
int64_t rows_moved(const Schedule& schedule, const StepShape& shape, const std::string& name,
                   std::vector<ValueId> Launch::* moved) {
  int64_t rows = 0;
  for (const Launch& launch : schedule.program_for(shape.rows()).launches) {
    for (const ValueId id : launch.*moved) {
      if (schedule.plan.values[id].name != name) continue;
      rows += launch.rows == RowSet::kLong ? 0 : shape.short_rows;
      rows += launch.rows == RowSet::kShort ? 0 : shape.long_rows;
    }
  }
  return rows;
}

// In every kind of step, `layers` values have this name, and move only what their dtype needs.
void expect_values(const Schedule& schedule, const std::string& name, size_t layers, DType dtype,
                   int64_t width) {
  const int64_t row_bytes = width * (dtype == DType::kBF16 ? 2 : 4);
  for (const StepShape& shape : kSteps) {
    const std::vector<LedgerEntry> entries = entries_named(make_ledger(schedule, shape), name);
    EXPECT_EQ(entries.size(), layers) << name;
    for (const LedgerEntry& entry : entries) {
      SCOPED_TRACE(entry.name + " in a step of " + std::to_string(shape.rows()));
      ASSERT_EQ(entry.dtype, dtype);
      ASSERT_THAT(entry.shape, testing::ElementsAre(shape.rows(), width));
      ASSERT_EQ(entry.bytes_written,
                row_bytes * rows_moved(schedule, shape, entry.name, &Launch::stores));
      ASSERT_EQ(entry.bytes_read,
                row_bytes * rows_moved(schedule, shape, entry.name, &Launch::loads));
      ASSERT_LE(entry.bytes_written, row_bytes * shape.rows());
      ASSERT_LE(entry.bytes_read, row_bytes * shape.rows());
    }
  }
}

class HybridLedger : public RealSchedule {};

TEST_P(HybridLedger, MovesTheGdnOutputAndGateAsBf16) {
  const Schedule schedule = schedule_of(config(), device());
  const int64_t width = int64_t{config().gdn.value_heads} * config().gdn.value_size;
  for (const char* name : {"gdn.core", "gdn.z"}) {
    expect_values(schedule, name, count_layers(config(), Mixer::kGdn), DType::kBF16, width);
  }
  const Ledger decode = make_ledger(schedule, kDecode);
  EXPECT_EQ(entries_named(decode, "gdn.z").at(0).bytes_written, 2 * width);
  // A GPU fuses the gated norm in, which keeps the output on the chip.
  EXPECT_EQ(entries_named(decode, "gdn.core").at(0).bytes_written,
            device() == Device::kCuda ? 0 : 2 * width);
}

TEST_P(HybridLedger, DecodesWithOneFusedKernelBehindOneProjection) {
  const Schedule schedule = schedule_of(config(), device());
  const Plan& plan = schedule.plan;
  for (const StepShape& shape : {kDecode, kBatch, kMixed}) {
    const std::vector<Launch>& launches = schedule.program_for(shape.rows()).launches;
    size_t fused = 0;
    for (size_t i = 1; i < launches.size(); ++i) {
      const Launch& launch = launches[i];
      if (launch.find<op::DeltaRule>() == nullptr || launch.rows == RowSet::kLong) continue;
      ++fused;
      ASSERT_EQ(launch.kernel, "gdn_step");
      ASSERT_TRUE(launch.find<op::Convolve>() && launch.find<op::DecayGates>());
      const auto* project = launches[i - 1].find<op::Project>();
      ASSERT_NE(project, nullptr);
      EXPECT_EQ(project->segments.size(), 1);
      std::vector<std::string> parts;
      parts.reserve(project->outs.size());
      for (const ValueId id : project->outs) parts.push_back(without_layer(plan.values[id].name));
      EXPECT_THAT(parts, testing::ElementsAre("gdn.qkv", "gdn.z", "gdn.b", "gdn.a"));
      EXPECT_THAT(launch.loads, testing::Contains(project->outs.front()));
    }
    EXPECT_EQ(fused, count_layers(config(), Mixer::kGdn));
    EXPECT_THAT(entries_named(make_ledger(schedule, shape), "gdn.core").at(0).kernel,
                testing::StartsWith("gdn_step"));
  }
}

TEST_P(HybridLedger, KeepsTheStoredDtypeOfTheGatedNormsWeight) {
  ModelConfig separate = config();
  separate.gdn.packed = false;
  // A fake checkpoint has neither streams nor an indexer.
  separate.streams = {};
  separate.indexer = {};
  for (LayerConfig& layer : separate.layers) layer.ple = false;
  for (const DType stored : {DType::kBF16, DType::kF32}) {
    FakeCheckpoint checkpoint(separate);
    checkpoint.set_dtype("linear_attn.norm", stored);
    const Schedule schedule =
        schedule_of(separate, device(), Keep::kNothing, DType::kBF16, &checkpoint);
    for (const StepShape& shape : {kDecode, kBatch, kPrefill}) {
      const Ledger ledger = make_ledger(schedule, shape);
      const std::vector<LedgerEntry> weights = entries_named(ledger, "linear_attn.norm.weight");
      EXPECT_EQ(weights.size(), count_layers(config(), Mixer::kGdn));
      for (const LedgerEntry& weight : weights) {
        ASSERT_EQ(weight.dtype, stored);
        ASSERT_EQ(weight.bytes_read, config().gdn.value_size * size_of(stored));
      }
    }
    // An f32 weight widens nothing around it, and costs no fusion.
    for (const char* name : {"gdn.core", "gdn.z", "gdn.normed"}) {
      expect_values(schedule, name, count_layers(config(), Mixer::kGdn), DType::kBF16,
                    int64_t{config().gdn.value_heads} * config().gdn.value_size);
    }
    EXPECT_EQ(entries_named(make_ledger(schedule, kDecode), "gdn.core").at(0).kernel, "gdn_step");
  }
}

class EveryLedger : public RealSchedule {};

TEST_P(EveryLedger, GivesTheQueryAndItsGateTheModelDtype) {
  const AttentionConfig& attention = config().attention;
  const size_t layers = count_layers(config(), Mixer::kAttention);
  const int64_t width = int64_t{attention.heads} * attention.head_size;
  for (const DType dtype : {DType::kBF16, DType::kF32}) {
    if (dtype == DType::kF32 && device() == Device::kCuda) continue;
    const Schedule schedule = schedule_of(config(), device(), Keep::kNothing, dtype);
    expect_values(schedule, "attn.q", layers, dtype, width);
    expect_values(schedule, "attn.gate", attention.output_gate ? layers : 0, dtype, width);
  }
}

TEST_P(EveryLedger, HasNoF32ValueBeyondTheList) {
  WideValues expected = allowed_f32(device());
  std::erase_if(expected, [&](const auto& value) {
    return (value.first.starts_with("gdn.") && count_layers(config(), Mixer::kGdn) == 0) ||
           (value.first.starts_with("moe.") && config().moe.experts == 0) ||
           (value.first.starts_with("indexer.") && config().indexer.heads == 0) ||
           (value.first.ends_with(".down_partials") && config().streams.count == 1);
  });
  const Schedule schedule = schedule_of(config(), device());
  WideValues found;
  for (const StepShape& shape : kSteps) {
    for (const LedgerEntry& entry : make_ledger(schedule, shape).entries) {
      if (entry.dtype != DType::kF32) continue;
      std::string name = without_layer(entry.name);
      if (entry.reason == WideReason::kThreadTile) {
        name = "*" + name.substr(name.rfind('.'));
        // So no activation can pass for one.
        ASSERT_EQ(entry.shape.front(), 1) << entry.name << " grows with the rows";
        ASSERT_LE(entry.bytes_allocated / schedule.options.threads, 1 << 20) << entry.name;
      }
      found[name] = entry.reason;
      ASSERT_FALSE(explain(entry.reason).empty()) << entry.name;
    }
  }
  EXPECT_THAT(found, testing::ContainerEq(expected));
}

TEST_P(EveryLedger, AddsUpToTheSchedulesMemory) {
  const Schedule schedule = schedule_of(config(), device());
  for (const StepShape& shape : kSteps) {
    const Ledger ledger = make_ledger(schedule, shape);
    Memory listed;
    int64_t traffic = 0;
    for (const LedgerEntry& entry : ledger.entries) {
      traffic += entry.bytes_read + entry.bytes_written;
      if (entry.kind == "weight") {
        listed.weights += entry.bytes_allocated;
      } else if (entry.kind == "mapped") {
        ASSERT_EQ(entry.bytes_allocated, 0) << entry.name;
      } else if (entry.kind == "kv" || entry.kind == "state") {
        listed.cache += round_up(entry.bytes_allocated, kBufferAlignment);
      } else {
        ASSERT_LE(entry.bytes_allocated, schedule.memory.arena) << entry.name;
      }
    }
    EXPECT_EQ(listed.weights, schedule.memory.weights);
    EXPECT_EQ(listed.cache, schedule.memory.cache);
    for (const LaunchCost& launch : ledger.launches) traffic -= launch.bytes;
    EXPECT_EQ(traffic, 0) << "the launches' bytes are the entries' bytes";
  }
}

// Values share the arena, so their sum is its size only where they are all kept.
TEST_P(EveryLedger, AccountsForTheArena) {
  const Schedule schedule = schedule_of(config(), device(), Keep::kEverything);
  int64_t kept = 0;
  int64_t padding = 0;
  std::map<std::string, int64_t> scratch;  // which layers share even so
  for (const LedgerEntry& entry : make_ledger(schedule, kMixed).entries) {
    if (entry.kind == "scratch") scratch[without_layer(entry.name)] = entry.bytes_allocated;
    if (entry.kind != "activation" && entry.kind != "wide" && entry.kind != "index") continue;
    kept += entry.bytes_allocated;
    padding += kBufferAlignment + int64_t{2} * op::kColumnAlignment * kServingLimits.rows;
  }
  int64_t most = kept + padding;
  for (const auto& [name, bytes] : scratch) most += bytes;
  EXPECT_GE(schedule.memory.arena, kept);
  EXPECT_LE(schedule.memory.arena, most);
}

// The figures follow from the shapes: 48 states of 48 x 128 x 128 floats, and so on.
TEST(Ledger, CountsThe27BsDecodeStep) {
  const Ledger ledger = make_ledger(schedule_of(models::qwen3_6_27b(), Device::kCuda), kDecode);
  const auto total = [&](const std::string& name, int64_t LedgerEntry::* bytes) {
    int64_t sum = 0;
    for (const LedgerEntry& entry : entries_named(ledger, name)) sum += entry.*bytes;
    return sum;
  };
  EXPECT_EQ(total("gdn.state", &LedgerEntry::bytes_read), 48 * 3'145'728);
  // Every ninth step writes them.
  EXPECT_EQ(total("gdn.state", &LedgerEntry::bytes_written), 48 * (3'145'728 / 9));
  EXPECT_EQ(total("attn.cache", &LedgerEntry::bytes_written), 65'536);
  EXPECT_EQ(total("attn.cache", &LedgerEntry::bytes_read), 1001 * 65'536);
  EXPECT_EQ(total("embed_tokens.weight", &LedgerEntry::bytes_read), 5120 * 2);
  EXPECT_EQ(total("lm_head.weight", &LedgerEntry::bytes_read), int64_t{248'320} * 5120 * 2);
}

TEST(Ledger, ReadsOnlyTheChosenExperts) {
  const Ledger ledger = make_ledger(schedule_of(models::qwen3_6_35b_a3b(), Device::kCpu), kDecode);
  EXPECT_EQ(entries_named(ledger, "mlp.experts.down_proj").at(0).bytes_read, 8 * 2048 * 512 * 2);
}

std::vector<models::Named> hybrids() {
  std::vector<models::Named> all = models::all();
  std::erase_if(all, [](const models::Named& model) { return model.config.gdn.key_heads == 0; });
  return all;
}

INSTANTIATE_TEST_SUITE_P(, HybridLedger, RealSchedule::of(hybrids()), RealSchedule::name);
INSTANTIATE_TEST_SUITE_P(, EveryLedger, RealSchedule::of(models::all()), RealSchedule::name);

}  // namespace
}  // namespace strait::ledger_test
