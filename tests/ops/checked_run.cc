#include "ops/checked_run.h"

#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "backend/reference/sampler.h"
#include "ops/compare.h"

namespace strait {
namespace {

using reference::Table;

constexpr int kLinesOfATest = 8;
constexpr int kLinesOfAKind = 2;

// Three threads share no work out evenly, which is what finds mistakes.
constexpr int kThreads = 3;

// Scores, and probabilities at a filter's edge, that f32 arithmetic cannot tell apart.
constexpr double kNearTie = tolerance(DType::kF32, false);

bool all_finite(reference::Floats row) {
  return std::ranges::all_of(row, [](float element) { return std::isfinite(element); });
}

bool contains(const std::vector<ValueId>& ids, ValueId id) {
  return std::ranges::count(ids, id) > 0;
}

// Each op once, though a program has some for both short and long sequences.
std::vector<Op> ops_of(const Program& program) {
  std::vector<Op> ops;
  for (const Launch& launch : program.launches) {
    if (launch.rows != RowSet::kShort) ops.insert(ops.end(), launch.ops.begin(), launch.ops.end());
  }
  return ops;
}

// The GPU's products of many rows round quantised weights, and their scales, to the model dtype.
bool rounds_weights(const Plan& plan, const Launch& launch, const Op& op) {
  return launch.kernel.find("matmul") != std::string_view::npos &&
         std::ranges::any_of(operands_of(op).weights,
                             [&](WeightId id) { return plan.weights[id].quantised(); });
}

// Whatever stays on the chip is rounded unseen, and passes its error on.
double tolerance_of(const Plan& plan, const Launch& launch, ValueId id) {
  const auto makes_it = [&](const Op& op) { return contains(operands_of(op).writes, id); };
  const Op& maker = *std::ranges::find_if(launch.ops, makes_it);
  const bool inputs_seen = std::ranges::all_of(
      operands_of(maker).reads, [&](ValueId input) { return contains(launch.loads, input); });
  const DType dtype = plan.values[id].dtype;
  if (dtype != DType::kFP8 &&
      rounds_weights(plan, launch, inputs_seen ? maker : launch.ops.front()))
    return tolerance(plan.dtype, /*narrow_operands=*/true);
  return tolerance(inputs_seen || dtype == DType::kI32 || dtype == DType::kFP8 ? dtype : plan.dtype,
                   launch.find<op::Attend>() != nullptr || launch.find<op::DeltaRule>() != nullptr);
}

bool is_near_tie(int32_t token, reference::Floats logits, const Sampling& sampling,
                 const std::vector<int32_t>& history) {
  const double score = reference::token_scores(logits, sampling, history, kNearTie)[token];
  const double best =
      std::ranges::max(reference::token_scores(logits, sampling, history, -kNearTie));
  // A greedy choice has no rounding to blame without penalties, nor between equal scores.
  if (sampling.temperature == 0 && (!sampling.has_penalties() || score == best)) return false;
  return score >= best - kNearTie;
}

// What is wrong with a row's list of blocks, or nothing. Two scores that differ by less than
// `tolerance` of the highest may be taken in either order.
std::optional<std::string> find_fault(reference::Floats list, const std::vector<float>& scores,
                                      double tolerance) {
  std::vector<bool> chosen(scores.size());
  for (size_t i = 0; i < list.size(); ++i) {
    const float before = i == 0 ? -1 : list[i - 1];
    const bool valid = i < scores.size()
                           ? list[i] > before && list[i] < static_cast<float>(scores.size())
                           : list[i] == op::SelectBlocks::kNoBlock;
    if (!valid) {
      return fmt::format("entry {} is {} after {}, with {} blocks", i, list[i], before,
                         scores.size());
    }
    if (i < scores.size()) chosen[static_cast<size_t>(list[i])] = true;
  }
  if (scores.size() <= list.size()) return std::nullopt;
  const auto worst = static_cast<size_t>(
      std::ranges::min(list, {}, [&](float block) { return scores[static_cast<size_t>(block)]; }));
  const double bar = scores[worst] + tolerance * std::ranges::max(scores);
  for (size_t block = 0; block < scores.size(); ++block) {
    if (chosen[block] || !(scores[block] > bar)) continue;
    return fmt::format("block {} (score {}) is chosen over {} (score {}), with {} blocks", worst,
                       scores[worst], block, scores[block], scores.size());
  }
  return std::nullopt;
}

// What the CPU's integer products do to their input: each block becomes whole multiples of a
// 127th of its largest magnitude. With that modelled, they get no more tolerance than any other.
void round_to_int8(const Weight& matrix, Table& x) {
  const int64_t size = matrix.format == Format::kQ8_0 ? 16 : 32;
  if (!matrix.quantised() || is_fp8(matrix.format)) return;
  for (int64_t row = 0; row < x.rows; ++row) {
    for (int64_t first = 0; first < x.width; first += size) {
      const std::span<float> block = x[row].subspan(first, std::min(size, x.width - first));
      float top = 0;
      for (const float element : block) top = std::max(top, std::abs(element));
      if (top == 0) continue;
      for (float& element : block) element = std::nearbyint(element * (127 / top)) * (top / 127);
    }
  }
}

reference::Reference::InputRounding input_rounding(Device device, DType dtype) {
  return device == Device::kCpu && dtype == DType::kBF16 ? round_to_int8 : nullptr;
}

}  // namespace

CheckedRun::CheckedRun(Plan plan, Device device, const Limits& limits)
    : recorded_(std::move(plan)),
      schedule_(make_schedule(recorded_, {device, limits, kThreads, Keep::kEverything,
                                          probe_device(device).value_or(DeviceInfo{}).hopper})),
      backend_(make_backend(schedule_, nullptr)),
      reference_(plan_, nullptr, input_rounding(device, plan_.dtype)),
      script_(limits, plan_.vocabulary) {
  backend_->poison(/*cache_too=*/true);
}

CheckedRun::~CheckedRun() {
  if (!mismatches_.empty()) ADD_FAILURE() << fmt::format("mismatches: {}", mismatches_);
}

StepResult CheckedRun::step(const std::vector<Turn>& turns) {
  Record& record = records_.emplace_back(script_.write(turns));
  check_step(record.step, schedule_.options.limits, plan_.vocabulary, plan_.draft_passes);
  try {
    backend_->poison(/*cache_too=*/false);
    backend_->submit(record.step);
    record.result = backend_->collect();
  } catch (const std::exception&) {
    report("exception", name_step(records_.size() - 1) + " threw");
    throw;
  }
  reference_.forward(record.step, ops_of(schedule_.program_for(shape_of(record.step).rows())),
                     [this](ValueId id, Table& want) { check_value(id, want); });
  check_result();
  check_drafts();
  return record.result;
}

void CheckedRun::check_value(ValueId id, Table& want) {
  const StepShape shape = shape_of(records_.back().step);
  Table got;
  for (const Launch& launch : schedule_.program_for(shape.rows()).launches) {
    if (want.rows == 0 || !contains(launch.stores, id) || !is_asked_for(launch, shape)) continue;
    if (got.data.empty()) {
      got = want;
      got.data = read_value(*backend_, schedule_, shape, id);
    }
    const auto* select = launch.find<op::SelectBlocks>();
    if (select != nullptr && select->out == id) {
      check_blocks(launch, *select, got, want);
    } else {
      check_rows(launch, id, got, want);
    }
  }
}

void CheckedRun::check_blocks(const Launch& launch, const op::SelectBlocks& select,
                              const Table& got, Table& want) {
  const Program& program = schedule_.program_for(shape_of(records_.back().step).rows());
  // Queries and keys that stay on the chip are rounded unseen.
  bool inputs_seen = program.offsets[select.q] != kOnChip;
  for (const Op& op : plan_.ops) {
    const auto* store = std::get_if<op::StoreBlockKeys>(&op);
    if (store && store->cache == select.cache)
      inputs_seen &= program.offsets[store->keys] != kOnChip;
  }
  const double near_tie = inputs_seen ? kNearTie : tolerance(plan_.dtype, false);
  const std::string kind = fmt::format("{} {}", launch.kernel, plan_.values[select.out].name);
  for (int64_t row = 0; row < want.rows; ++row) {
    if (const auto fault = find_fault(got[row], reference_.block_scores(select, row), near_tie)) {
      report(kind, fmt::format("{} {}: row {} {}: {}", name_step(records_.size() - 1), kind, row,
                               name_row(reference_.row(row)), *fault));
    } else {
      std::ranges::copy(got[row], want[row].begin());
    }
  }
}

void CheckedRun::check_rows(const Launch& launch, ValueId id, const Table& got, Table& want) {
  const Value& value = plan_.values[id];
  const int short_rows = shape_for(launch, shape_of(records_.back().step)).short_rows;
  const int64_t first = launch.rows == RowSet::kLong ? short_rows : 0;
  const int64_t end = launch.rows == RowSet::kShort ? short_rows : want.rows;
  const auto name = [&](int64_t row) {
    return name_row(value.extent == Extent::kOutputs ? reference_.output(row)
                                                     : reference_.row(row));
  };
  Comparison comparison{got, want, {}, tolerance_of(plan_, launch, id), least_scale(id, want),
                        name};
  for (int64_t row = first; row < end; ++row) {
    // A NaN that was reported once is no fault of the launches that it reaches.
    if (mismatches_.empty() || all_finite(want[row])) comparison.rows.push_back(row);
  }
  if (const auto mismatch = describe_mismatch(comparison)) {
    const std::string kind = fmt::format("{} {}", launch.kernel, value.name);
    report(kind, fmt::format("{} {}: {}", name_step(records_.size() - 1), kind, *mismatch));
  }

  const auto* route = launch.find<op::Route>();
  const auto can_adopt = [&](float element) {
    return value.role != Role::kIndex ||
           (element >= 0 && element < static_cast<float>(plan_.values[route->logits].width));
  };
  for (int64_t row = first; row < end; ++row) {
    if (std::ranges::all_of(got[row], can_adopt)) std::ranges::copy(got[row], want[row].begin());
  }
}

// A row of a few numbers can be near zero by chance, so its errors count against the usual size.
double CheckedRun::least_scale(ValueId id, const Table& want) {
  constexpr int kFewColumns = 8;
  if (want.width > kFewColumns) return 0;
  auto& [squares, count] = squares_and_counts_[id];
  for (const double element : want.data) squares += std::isfinite(element) ? element * element : 0;
  count += std::ssize(want.data);
  return std::sqrt(squares / static_cast<double>(count));
}

void CheckedRun::check_result() {
  const auto& [step, result] = records_.back();
  if (result.tokens.size() != step.targets.size() ||
      result.logprobs.size() != step.targets.size()) {
    throw std::logic_error("the result does not have one token and one logprob for each output");
  }
  for (int output = 0; output < std::ssize(step.targets); ++output) check_output(output);

  std::vector<int32_t> tokens = result.tokens;
  for (int32_t& token : tokens) token = std::clamp(token, 0, plan_.vocabulary - 1);
  const std::vector<int32_t> accepted = reference_.commit(tokens);
  script_.accept(step, accepted);
  if (result.accepted != accepted) {
    report("accepted", fmt::format("{} accepted {}, want {}", name_step(records_.size() - 1),
                                   result.accepted, accepted));
  }
}

void CheckedRun::check_drafts() {
  const auto observer = [this](ValueId id, Table& want) { check_value(id, want); };
  for (int pass = 0; reference_.next_draft_pass(observer); ++pass) {
    const Step& step = reference_.step();
    std::vector<int32_t> drafts;
    for (const Sequence& sequence : step.sequences) {
      const int row = sequence.draft_row;
      const int32_t got = records_.back().result.drafts_of(row, kMaxDrafts)[pass];
      drafts.push_back(std::clamp(got, 0, plan_.vocabulary - 1));
      if (std::isnan(reference_.logits()[row][0])) continue;  // reported where it arose
      const std::vector<int32_t> history = reference_.history(reference_.row(row));
      const std::vector<float> steered =
          reference::steer(reference_.logits()[row], step, sequence, row);
      const int32_t want =
          reference::first_highest(reference::token_scores(steered, sequence.sampling, history));
      if (got != want &&
          !(got == drafts.back() && is_near_tie(got, steered, sequence.sampling, history))) {
        report("draft",
               fmt::format("{} draft {} {}: got {}, want {}", name_step(records_.size() - 1), pass,
                           name_row(reference_.row(row)), got, want));
      }
    }
    reference_.take_drafts(drafts);
  }
}

void CheckedRun::check_output(int output) {
  const auto& [step, result] = records_.back();
  const reference::Floats logits = reference_.logits()[output];
  if (!all_finite(logits)) return;  // reported where the NaN arose
  const reference::Row& row = reference_.output(output);
  const Sequence& sequence = step.sequences[row.sequence];
  const Sampling& sampling = sequence.sampling;
  const auto complain = [&](const std::string& kind, const std::string& what) {
    report(kind,
           fmt::format("{} {} of output {} {}: {}; T {} k {} p {} min_p {} penalties {}/{}/{} "
                       "limit {} target {}",
                       name_step(records_.size() - 1), kind, output, name_row(row), what,
                       sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p,
                       sampling.repetition_penalty, sampling.presence_penalty,
                       sampling.frequency_penalty, std::min(sampling.token_limit, plan_.vocabulary),
                       step.targets[output]));
  };

  const int32_t token = result.tokens[output];
  if (token < 0 || token >= plan_.vocabulary) {
    return complain("token", fmt::format("{} is not in the vocabulary", token));
  }
  if (step.targets[output] != kNoTarget) {
    if (token != step.targets[output]) complain("token", fmt::format("got {}", token));
  } else {
    const std::vector<int32_t> history = reference_.history(row);
    const std::vector<float> steered = reference::steer(logits, step, sequence, output);
    const std::vector<double> scores = reference::token_scores(steered, sampling, history);
    const int32_t want = reference::first_highest(scores);
    const auto describe = [&](int32_t id) {
      return fmt::format("{} (logit {:.6g}, rank {}, score {:.6g}, seen {} times)", id, logits[id],
                         std::ranges::count_if(logits, [&](float x) { return x > logits[id]; }),
                         scores[id], std::ranges::count(history, id));
    };
    if (token != want && !is_near_tie(token, steered, sampling, history)) {
      complain("token", fmt::format("got {}, want {}", describe(token), describe(want)));
    }
  }
  const auto check_logprob = [&](TokenLogprob got) {
    const double want = reference::log_probability(logits, got.token);
    if (!(std::abs(got.logprob - want) <= kNearTie * std::max(1.0, -want))) {
      complain("logprob", fmt::format("got {} for {}, want {}", got.logprob, got.token, want));
    }
  };
  check_logprob({token, result.logprobs[output]});
  if (sequence.top_logprobs == 0) return;

  const auto rank = 1 + std::ranges::count_if(logits, [&](float x) { return x > logits[token]; });
  if (result.ranks[output] != rank) {
    complain("rank", fmt::format("got {}, want {}", result.ranks[output], rank));
  }
  const auto top = result.top_of(output, sequence.top_logprobs);
  const std::vector<int32_t> want = reference::likeliest(logits, sequence.top_logprobs);
  if (!std::ranges::equal(top, want, {}, &TokenLogprob::token)) {
    return complain("likeliest", fmt::format("got {} first, want {}", top.front().token, want));
  }
  std::ranges::for_each(top, check_logprob);
}

void CheckedRun::expect_same_when_replayed(int laps) {
  if (!mismatches_.empty()) return;                             // it would only repeat them
  if (std::getenv("STRAIT_TEST_NO_REPLAY") != nullptr) return;  // racecheck would learn nothing new
  backend_.reset();
  ScheduleOptions options = schedule_.options;
  options.keep = Keep::kNothing;
  const Schedule schedule = make_schedule(recorded_, options);
  const std::unique_ptr<Backend> backend = make_backend(schedule, nullptr);

  for (size_t i = 0; i < records_.size(); ++i) {
    backend->poison(/*cache_too=*/i == 0);
    backend->submit(records_[i].step);
    expect_same(i, backend->collect(), "buffers reused");
  }
  const size_t steps = laps * records_.size();
  backend->submit(records_.front().step);
  for (size_t i = 0; i < steps; ++i) {
    if (i + 1 < steps) backend->submit(records_[(i + 1) % records_.size()].step);
    expect_same(i % records_.size(), backend->collect(), "two in flight");
  }
}

void CheckedRun::expect_same(size_t index, const StepResult& again, const std::string& how) {
  const StepResult& first = records_[index].result;
  const auto compare = [&](const char* what, const auto& got, const auto& want) {
    const auto [got_at, want_at] = std::ranges::mismatch(got, want);
    if (got == want) return;
    report(how, fmt::format("{} replayed with {}: {} differ from number {} of {} on: {:.60}, was "
                            "{:.60}",
                            name_step(index), how, what, got_at - got.begin(), want.size(),
                            fmt::to_string(fmt::join(got_at, got.end(), " ")),
                            fmt::to_string(fmt::join(want_at, want.end(), " "))));
  };
  compare("logprobs", again.logprobs, first.logprobs);
  compare("tokens", again.tokens, first.tokens);
  compare("accepted counts", again.accepted, first.accepted);
  const StepShape shape = shape_of(records_[index].step);
  for (int row = 0; row < shape.drafting; ++row) {
    const auto drafts_of = [&](const StepResult& result) {
      const std::span<const int32_t> drafts = result.drafts_of(row, shape.draft_passes);
      return std::vector(drafts.begin(), drafts.end());
    };
    compare("drafts", drafts_of(again), drafts_of(first));
  }
}

// "step 4 [2 short: 5 rows; long: 65@0 9@70; 3 outputs]"
std::string CheckedRun::name_step(size_t index) const {
  const Step& step = records_[index].step;
  const StepShape shape = shape_of(step);
  std::string parts;
  if (shape.short_sequences > 0) {
    parts = fmt::format("{} short: {} rows; ", shape.short_sequences, shape.short_rows);
  }
  if (shape.long_sequences > 0) {
    parts += "long:";
    for (const Sequence& sequence : std::span(step.sequences).subspan(shape.short_sequences)) {
      parts += fmt::format(" {}@{}", sequence.rows, sequence.position);
    }
    parts += "; ";
  }
  return fmt::format("step {} [{}{} outputs]", index, parts, shape.outputs);
}

std::string CheckedRun::name_row(const reference::Row& row) const {
  const Sequence& sequence = reference_.step().sequences[row.sequence];
  std::string name = fmt::format("(sequence {}, slot {}, {} rows, position {}", row.sequence,
                                 sequence.slot, sequence.rows, row.position);
  if (records_.back().step.sequences[row.sequence].position == kSlotLength)
    name += " by kSlotLength";
  if (sequence.drafts > 0) name += fmt::format(", {} drafts", sequence.drafts);
  for (const Save& save : records_.back().step.saves_of(sequence)) {
    name += fmt::format(", saves after {}", save.after);
  }
  return name + ")";
}

void CheckedRun::report(const std::string& kind, const std::string& line) {
  // A kind that is new is worth a line more than a repeat is.
  const int count = ++mismatches_[kind];
  if (count > kLinesOfAKind || printed_ >= (count == 1 ? kLinesOfATest : kLinesOfATest / 2)) return;
  ++printed_;
  fmt::print("BAD {}\n", line);
  std::fflush(stdout);  // the back end may be about to crash
}

}  // namespace strait
