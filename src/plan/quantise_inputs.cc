#include "plan/quantise_inputs.h"

#include <algorithm>
#include <map>
#include <type_traits>

namespace strait {
namespace {

class Rewriter {
 public:
  explicit Rewriter(Plan& plan) : plan_(plan) {}

  std::vector<Op> run() && {
    for (const Op& op : plan_.ops) std::visit([this](const auto& typed) { add(typed); }, op);
    return std::move(ops_);
  }

 private:
  template <class T>
  void add(T op) {
    if constexpr (std::is_same_v<T, op::ExpertsUp> || std::is_same_v<T, op::ExpertsDown>) {
      if (wants_fp8(op.matrix)) read_copy(op);
    }
    ops_.emplace_back(std::move(op));
  }

  // Segments that take the copy and segments that do not become two projections into one buffer.
  void add(const op::Project& project) {
    op::Project narrow{project.x};
    op::Project plain{project.x};
    auto out = project.outs.begin();
    for (const op::Segment& segment : project.segments) {
      const bool logits = plan_.values[*out].role == Role::kWide;
      op::Project& part = wants_fp8(segment.matrix) && !logits ? narrow : plain;
      part.segments.push_back(segment);
      const int end = segment.column + plan_.weights[segment.matrix].rows;
      while (out != project.outs.end() && plan_.values[*out].column < end)
        part.outs.push_back(*out++);
    }
    if (!narrow.segments.empty()) {
      read_copy(narrow);
      ops_.emplace_back(std::move(narrow));
    }
    if (!plain.segments.empty()) ops_.emplace_back(std::move(plain));
  }

  bool wants_fp8(WeightId matrix) const {
    const Weight& weight = plan_.weights[matrix];
    return weight.fp8_input && is_fp8(weight.format) && weight.columns % op::Quantise::kBlock == 0;
  }

  template <class Product>
  void read_copy(Product& product) {
    auto [copy, is_new] = copies_.try_emplace(product.x);
    if (is_new) {
      const Value x = plan_.values[product.x];
      copy->second = {product.x,
                      plan_.add({x.name + ".fp8", DType::kFP8, Role::kNarrow, x.extent, x.width}),
                      plan_.add({x.name + ".fp8_scales", DType::kF32, Role::kWide, x.extent,
                                 x.width / op::Quantise::kBlock, WideReason::kQuantisationScales})};
      // Straight after the op that makes x, so that one kernel can do both.
      auto after = ops_.end();
      while (std::ranges::count(operands_of(after[-1]).writes, product.x) == 0) --after;
      // But a draft head's token and state are normalised in one kernel, which nothing may split.
      if (after - ops_.begin() > 1 && std::holds_alternative<op::EmbedNext>(after[-2]))
        after = ops_.end();
      ops_.emplace(after, copy->second);
    }
    product.x = copy->second.codes;
    product.x_scales = copy->second.scales;
  }

  Plan& plan_;
  std::vector<Op> ops_;
  std::map<ValueId, op::Quantise> copies_;
};

}  // namespace

std::vector<Op> with_quantised_inputs(Plan& plan) { return Rewriter(plan).run(); }

}  // namespace strait
