#include "model/weights.h"

#include <cmath>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "base/quote.h"

namespace strait {
namespace {

constexpr float kDummySpread = 0.1F;  // of norms around 1 and biases around 0

Weight stored_as(const TensorInfo& info, Weight weight) {
  weight.dtype = info.dtype;
  weight.format = info.format;
  weight.fp8_input = info.fp8_input;
  weight.column_order = info.column_order;
  return weight;
}

// `weight` is a whole tensor, of `rows` rows.
void cut(Weight& weight, int rows, const Slice& slice) {
  const std::string tensor = weight.runs.front().tensor;
  weight.name += fmt::format("[{}]", slice.label);
  weight.columns = static_cast<int>(int64_t{weight.rows} * weight.columns / rows);
  weight.rows = 0;
  weight.runs.clear();
  for (const auto [first, count] : slice.spans) {
    for (int start = 0; start < rows; start += slice.period) {
      weight.runs.push_back({tensor, start + first, count});
      weight.rows += count;
    }
  }
}

}  // namespace

DummyRange variance_keeping_range(double terms) {
  const auto bound = static_cast<float>(std::sqrt(3 / terms));
  return {-bound, bound};
}

DummyRange Weights::output_range(int columns) const {
  // All the layers' updates together then weigh no more than the embedding.
  return variance_keeping_range(2.0 * static_cast<double>(config_.layers.size()) * columns);
}

Weights Weights::in(std::string_view module) const {
  return {catalog_, config_, fmt::format("{}{}.", path_, module)};
}

Weight Weights::whole(std::string_view tensor, const std::vector<int64_t>& shape, int rows,
                      DummyRange dummy) const {
  const std::string name = path_ + std::string(tensor);
  const int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  return stored_as(catalog_.claim(name, shape), {.name = name,
                                                 .rows = rows,
                                                 .columns = static_cast<int>(size / rows),
                                                 .runs = {{catalog_.stored_name(name), 0, rows}},
                                                 .dummy = dummy});
}

Weight Weights::small(std::string_view tensor, const std::vector<int64_t>& shape,
                      DummyRange dummy) const {
  Weight weight = whole(tensor, shape, 1, dummy);
  if (weight.quantised()) {
    fail(
        "tensor {} is {}, but only matrices can be quantised; use a release that keeps it in "
        "floats",
        quote(weight.runs.front().tensor), weight.type_name());
  }
  return weight;
}

op::KvScales Weights::kv_scales() const {
  // ModelOpt keeps a scale with its projection, and compressed-tensors with the attention module.
  const auto scale = [&](char part) {
    const auto inner = catalog_.claim_scale(fmt::format("{0}{1}_proj.{1}_scale", path_, part));
    return inner ? *inner
                 : catalog_.claim_scale(fmt::format("{}{}_scale", path_, part)).value_or(1);
  };
  return {scale('k'), scale('v')};
}

Linear Weights::linear(std::string value, const LinearShape& shape) const {
  const Weights module = in(shape.module);
  Linear linear{std::move(value), module.whole("weight", {shape.rows, shape.columns}, shape.rows,
                                               variance_keeping_range(shape.columns))};
  if (shape.bias) linear.bias = module.small("bias", {shape.rows}, {-kDummySpread, kDummySpread});
  return linear;
}

Linear Weights::linear(std::string value, const LinearShape& shape, const Slice& slice) const {
  Linear part = linear(std::move(value), shape);
  cut(part.matrix, shape.rows, slice);
  if (part.bias) cut(*part.bias, shape.rows, slice);
  return part;
}

Linear Weights::output(std::string value, const LinearShape& shape) const {
  Linear output = linear(std::move(value), shape);
  output.matrix.dummy = output_range(shape.columns);
  return output;
}

NormSpec Weights::norm(std::string_view module, int width) const {
  return norm(module, width, config_.norm_offset);
}

NormSpec Weights::norm(std::string_view module, int width, float offset) const {
  const DummyRange dummy{1 - offset - kDummySpread, 1 - offset + kDummySpread};
  return {in(module).small("weight", {width}, dummy), offset, config_.norm_epsilon};
}

NormSpec Weights::streams_norm(std::string_view module) const {
  NormSpec spec = norm(module, config_.streams.count * config_.hidden_size);
  spec.streams = config_.streams.count;
  return spec;
}

Weight Weights::experts(std::string_view fused, std::initializer_list<std::string_view> parts,
                        int part_rows, int columns, DummyRange dummy) const {
  const int count = config_.moe.experts;
  Weight weight{.name = fmt::format("{}experts.{}", path_, fused),
                .groups = count,
                .rows = part_rows * static_cast<int>(parts.size()),
                .columns = columns,
                .dummy = dummy};
  const auto part_name = [&](int expert, std::string_view part) {
    return fmt::format("{}experts.{}.{}.weight", path_, expert, part);
  };
  if (!catalog_.stores(part_name(0, *parts.begin()))) {
    weight.runs = {{catalog_.stored_name(weight.name), 0, int64_t{count} * weight.rows}};
    return stored_as(catalog_.claim(weight.name, {count, weight.rows, columns}), weight);
  }

  for (int expert = 0; expert < count; ++expert) {
    std::optional<uint64_t> order;
    for (const std::string_view part : parts) {
      const std::string name = part_name(expert, part);
      const TensorInfo info = catalog_.claim(name, {part_rows, columns});
      if (weight.runs.empty()) weight = stored_as(info, std::move(weight));
      const std::string_view type = stored_as(info, {}).type_name();
      if (type != weight.type_name()) {
        fail(
            "tensor {} is {} but the experts before it are {}; save them all in one dtype or "
            "format",
            catalog_.stored_name(name), type, weight.type_name());
      }
      if (order.value_or(info.column_order) != info.column_order) {
        fail(
            "tensor {} has another activation order (g_idx) than its expert's gate; use another "
            "release",
            quote(catalog_.stored_name(name)));
      }
      order = info.column_order;
      weight.column_order |= info.column_order;
      weight.fp8_input &= info.fp8_input;
      weight.runs.push_back({catalog_.stored_name(name), 0, part_rows});
    }
  }
  return weight;
}

Weight Weights::experts_gate_up() const {
  return experts("gate_up_proj", {"gate_proj", "up_proj"}, config_.moe.width, config_.hidden_size,
                 variance_keeping_range(config_.hidden_size));
}

Weight Weights::experts_down() const {
  return experts("down_proj", {"down_proj"}, config_.hidden_size, config_.moe.width,
                 output_range(config_.moe.width));
}

Weights::Tables Weights::tables() const {
  const char* const embedding = TensorCatalog::kEmbedding;
  const char* const head = TensorCatalog::kHead;
  const auto table = [&](const char* tensor, int terms) {
    return whole(tensor, {config_.vocabulary, config_.hidden_size}, config_.vocabulary,
                 variance_keeping_range(terms));
  };
  // As in transformers, a head that was trained apart overrules the config, and either tensor of a
  // tied pair can stand for both.
  if (!config_.tied_head || catalog_.differ(embedding, head)) {
    return {table(embedding, 1), table(head, config_.hidden_size)};
  }
  const bool only_head = catalog_.stores(head) && !catalog_.stores(embedding);
  const Weight shared = table(only_head ? head : embedding, config_.hidden_size);
  return {shared, shared};
}

}  // namespace strait
