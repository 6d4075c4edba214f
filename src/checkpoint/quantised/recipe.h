#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/tensor_source.h"

namespace strait {

// How a config says that a module is quantised.
struct Rule {
  Format format = Format::kFloat;
  bool fp8_input = false;
  int group = 0;              // columns that share a scale; 0 if a whole row does
  int group_rows = 1;         // rows that share it
  bool zero_points = false;   // they vary, and must be stored
  bool column_order = false;  // each column's group must be stored
};

// Tests a module's full name, such as "model.layers.3.mlp.up_proj".
using Pattern = std::function<bool(const std::string& module)>;

Pattern glob_pattern(std::string glob);
// Matches if these whole components occur anywhere in the name.
Pattern part_pattern(std::string_view part);
// Anchored at the start, as Python's re.match() is.
Pattern regex_pattern(const std::string& regex);
// What transformers builds as a torch.nn.Linear, the head included. A router is not one.
bool is_linear(const std::string& module);

// What a config says about quantisation. Stored tensors overrule it: it supplies what they cannot
// show, and stands in for them where there are none.
class Recipe {
 public:
  // A name covers the modules beneath it too, and beats any pattern. Earlier patterns beat later.
  void add(const std::string& module, const Rule& rule);
  void add(Pattern pattern, const Rule& rule) { patterns_.emplace_back(std::move(pattern), rule); }
  void ignore(Pattern pattern) { ignored_.push_back(std::move(pattern)); }

  // For a module that is stored with such codes, whatever the ignore list says. Null if none.
  const Rule* rule_for(const std::string& module, std::optional<Codes> codes) const;

  // What becomes of a float tensor under this recipe.
  TensorInfo apply(const std::string& tensor, TensorInfo info) const;

  // Only for GPTQ, whose first version stores each zero point less 1.
  std::optional<int> zero_point_shift;

  // No rule applies to an n-gram table, which is FP8 with one scale or else floats.
  bool fp8_ngram_table = false;

 private:
  std::unordered_multimap<std::string, Rule> named_;
  std::vector<std::pair<Pattern, Rule>> patterns_;
  std::vector<Pattern> ignored_;
};

// The layout for 4-bit integers whose groups, of `group` columns, have scales of this dtype.
constexpr Format int4_format(int group, DType scales) {
  if (group % layout_of(Format::kInt4G128).block == 0) return Format::kInt4G128;
  if (scales == DType::kF32) return Format::kInt4G32F32;
  return scales == DType::kF16 ? Format::kInt4G32F16 : Format::kInt4G32;
}

}  // namespace strait
