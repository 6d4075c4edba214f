#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "checkpoint/config.h"
#include "model/ngram_table.h"
#include "model/tensor_catalog.h"
#include "plan/recorder.h"

namespace strait {

// Some rows of a tensor whose rows repeat a pattern, as those of several heads do.
struct Slice {
  std::string_view label;  // sets the weight's name apart from the tensor's other slices
  int period;              // rows in the pattern

  struct Span {
    int first;
    int count;
  };
  // The first span of every period, then the second of every period, and so on.
  std::vector<Span> spans;
};

// A stored linear map: MODULE.weight, and MODULE.bias if it has one.
struct LinearShape {
  std::string_view module;
  int rows;
  int columns;
  bool bias = false;
};

// The tensors of one module of the model, as Weights.
class Weights {
 public:
  Weights(TensorCatalog& catalog, const ModelConfig& config, std::string path = "")
      : catalog_(catalog), config_(config), path_(std::move(path)) {}

  Weights in(std::string_view module) const;

  // Each names its result `value`. An output adds to the residual, so its dummy is smaller.
  Linear linear(std::string value, const LinearShape& shape) const;
  Linear linear(std::string value, const LinearShape& shape, const Slice& slice) const;
  Linear output(std::string value, const LinearShape& shape) const;

  NormSpec norm(std::string_view module, int width) const;
  NormSpec norm(std::string_view module, int width, float offset) const;
  NormSpec streams_norm(std::string_view module) const;  // of each residual stream apart

  // A whole tensor as one row.
  Weight small(std::string_view tensor, const std::vector<int64_t>& shape, DummyRange dummy) const;

  // Of an attention module: those that the checkpoint stores, else 1.
  op::KvScales kv_scales() const;

  // Routed experts, whether they share a tensor or have one each.
  Weight experts_gate_up() const;
  Weight experts_down() const;

  NgramTable ngram_table(int ordinal) const {
    return find_ngram_table(catalog_, config_, path_, ordinal);
  }

  // For a tied model these are the same Weight.
  struct Tables {
    Weight embedding;
    Weight head;
  };
  Tables tables() const;

 private:
  Weight whole(std::string_view tensor, const std::vector<int64_t>& shape, int rows,
               DummyRange dummy) const;
  Weight experts(std::string_view fused, std::initializer_list<std::string_view> parts,
                 int part_rows, int columns, DummyRange dummy) const;
  DummyRange output_range(int columns) const;

  TensorCatalog& catalog_;
  const ModelConfig& config_;
  std::string path_;  // "layers.3.mlp.", for instance
};

// A uniform range that keeps the variance through a sum of `terms` products.
DummyRange variance_keeping_range(double terms);

}  // namespace strait
