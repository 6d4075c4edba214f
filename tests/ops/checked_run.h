#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/reference/reference.h"
#include "support/script.h"

namespace strait {

// Runs steps on a back end and holds each launch against the reference. Whenever the reference has
// made a value that the back end stored, it compares the two and goes on with the back end's. So
// errors do not pile up, routes and chosen blocks agree, and a fused kernel answers for exactly its
// own ops. A mismatch prints a line and fails the test, which goes on.
class CheckedRun {
 public:
  CheckedRun(Plan plan, Device device, const Limits& limits);
  ~CheckedRun();

  StepResult step(const std::vector<Turn>& turns);

  // Runs the steps so far again, with buffers reused, and expects the same bits: first one at a
  // time on poisoned memory, then `laps` times with two in flight on what that left behind.
  void expect_same_when_replayed(int laps = 1);

  Script& script() { return script_; }
  const reference::Table& logits() const { return reference_.logits(); }

 private:
  struct Record {
    Step step;
    StepResult result;
  };

  void check_value(ValueId id, reference::Table& want);
  void check_rows(const Launch& launch, ValueId id, const reference::Table& got,
                  reference::Table& want);
  void check_blocks(const Launch& launch, const op::SelectBlocks& select,
                    const reference::Table& got, reference::Table& want);
  double least_scale(ValueId id, const reference::Table& want);
  void check_output(int output);
  void check_result();
  void check_drafts();
  void expect_same(size_t index, const StepResult& again, const std::string& how);

  std::string name_step(size_t index) const;
  std::string name_row(const reference::Row& row) const;

  // Only the first few lines of each `kind` are printed.
  void report(const std::string& kind, const std::string& line);

  Plan recorded_;
  Schedule schedule_;
  const Plan& plan_ = schedule_.plan;
  std::unique_ptr<Backend> backend_;
  reference::Reference reference_;
  Script script_;
  std::vector<Record> records_;
  std::map<ValueId, std::pair<double, int64_t>> squares_and_counts_;
  std::map<std::string, int> mismatches_;
  int printed_ = 0;
};

}  // namespace strait
