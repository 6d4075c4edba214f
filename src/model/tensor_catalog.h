#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "base/tensor_source.h"
#include "checkpoint/config.h"

namespace strait {

// Holds a checkpoint's tensors against what the model asks for. Names go without the prefix under
// which the checkpoint keeps its text model.
class TensorCatalog {
 public:
  static constexpr const char* kEmbedding = "embed_tokens.weight";
  static constexpr const char* kHead = "lm_head.weight";

  // With no source, every tensor that is asked for exists and is stored as the config says.
  TensorCatalog(const ModelConfig& config, const TensorSource* source);

  bool has_source() const { return source_ != nullptr; }
  bool holds_draft_head() const { return draft_head_prefix_.has_value(); }
  bool stores(const std::string& name) const;
  std::string stored_name(const std::string& name) const;

  // Notes the tensor as read and describes it. Throws unless it is there with this shape.
  TensorInfo claim(const std::string& name, const std::vector<int64_t>& shape);

  // These two need a source. A matrix of however many rows it has, and a list within a range.
  TensorInfo claim_rows(const std::string& name, int64_t columns, int64_t most_rows);
  std::vector<int64_t> claim_integers(const std::string& name, int count, int64_t low,
                                      int64_t high);

  // The value of a stored tensor that is one positive number. Empty if it is not stored.
  std::optional<float> claim_scale(const std::string& name);

  // Whether both are stored, and with different numbers.
  bool differ(const std::string& first, const std::string& second) const;

  // Throws if the checkpoint has a tensor that was not claimed and is not known to be spare.
  void check_all_claimed() const;

 private:
  bool is_zero_bias(const std::string& stored) const;
  bool is_spare(const std::string& stored) const;

  const TensorSource* source_;
  const ModelConfig& config_;
  std::string prefix_ = "model.";
  std::string head_ = kHead;
  std::optional<std::string> draft_head_prefix_;  // what stands before "mtp."
  std::unordered_set<std::string> claimed_;
};

}  // namespace strait
