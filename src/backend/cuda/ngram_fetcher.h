#pragma once

#include <span>
#include <vector>

#include "plan/host_table.h"
#include "plan/schedule.h"

namespace strait::cuda {

// The host's part of every EmbedNgrams: the tables never reach the device, only a step's rows do.
// It keeps its own copy of the token history.
class NgramFetcher {
 public:
  NgramFetcher(const Schedule& schedule, const TensorSource* source);

  // For one row of a step. 0 if the model has no table.
  static int64_t row_bytes(const Plan& plan);

  // Whether fetch() needs to know what the steps before have left in the slots.
  bool needs_progress(const Step& step) const;

  // Writes each op's result for all rows, one op after another. It must see every step, in order.
  void fetch(const Step& step, const SlotProgress* progress, std::byte* target);

 private:
  struct Table {
    const op::EmbedNgrams* op;
    HostTable rows;
    int64_t row_bytes;
  };

  // A row of the step.
  struct Token {
    const int32_t* pages;
    int position;
  };

  int32_t& token_at(const int32_t* pages, int position) {
    return history_[int64_t{pages[position / kPageTokens]} * kPageTokens + position % kPageTokens];
  }
  void fetch_rows(int first, int end, std::byte* target);

  DType dtype_;
  std::vector<Table> tables_;
  std::vector<int32_t> history_;
  std::vector<Token> tokens_;
  std::vector<int64_t> found_;  // for each row of the step, room for any table's heads
  int most_heads_ = 0;
};

}  // namespace strait::cuda
