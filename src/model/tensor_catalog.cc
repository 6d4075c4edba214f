#include "model/tensor_catalog.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/coded_row.h"
#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/quantised/recipe.h"
#include "checkpoint/tensor_name.h"

namespace strait {
namespace {

constexpr std::string_view kRemedy = "use the config.json that was published with these weights";

[[noreturn]] void fail_missing(const std::string& stored) {
  fail("the weights lack tensor {}, which the config calls for; {}", quote(stored), kRemedy);
}

}  // namespace

TensorCatalog::TensorCatalog(const ModelConfig& config, const TensorSource* source)
    : source_(source), config_(config) {
  if (!source) return;
  for (const std::string& stored : source->names()) {
    const std::string_view name = without_wrappers(stored);
    if (name == kHead) head_ = stored;
    if (name.starts_with("mtp."))
      draft_head_prefix_ = stored.substr(0, stored.size() - name.size());
    if (name == "layers.0.input_layernorm.weight" ||
        name == "layers.0.attn_hyper_connection.hc_norm.weight") {
      prefix_ = stored.substr(0, stored.size() - name.size());
    }
  }
}

bool TensorCatalog::stores(const std::string& name) const {
  return source_ && source_->find(stored_name(name));
}

std::string TensorCatalog::stored_name(const std::string& name) const {
  if (name.starts_with("mtp.")) return draft_head_prefix_.value_or("") + name;
  return name == kHead ? head_ : prefix_ + name;
}

TensorInfo TensorCatalog::claim(const std::string& name, const std::vector<int64_t>& shape) {
  if (!source_) {
    const TensorInfo plain{config_.dtype, shape};
    return config_.recipe ? config_.recipe->apply(name, plain) : plain;
  }
  std::string stored = stored_name(name);
  const TensorInfo* info = source_->find(stored);
  if (!info) fail_missing(stored);
  if (info->shape != shape) {
    fail("tensor {} has shape {:.80} where the config implies {}; {}", quote(stored),
         fmt::format("{}", info->shape), shape, kRemedy);
  }
  claimed_.insert(std::move(stored));
  return *info;
}

TensorInfo TensorCatalog::claim_rows(const std::string& name, int64_t columns, int64_t most_rows) {
  const TensorInfo* info = source_->find(stored_name(name));
  const int64_t rows = info && !info->shape.empty() ? info->shape[0] : 1;
  return claim(name, {std::min(rows, most_rows), columns});
}

std::vector<int64_t> TensorCatalog::claim_integers(const std::string& name, int count, int64_t low,
                                                   int64_t high) {
  std::string stored = stored_name(name);
  std::vector<int64_t> numbers = source_->integers(stored);
  if (numbers.empty()) fail_missing(stored);
  if (std::ssize(numbers) != count) {
    fail("tensor {} has {} numbers where the config implies {}; {}", quote(stored), numbers.size(),
         count, kRemedy);
  }
  for (const int64_t number : numbers) {
    if (number >= low && number <= high) continue;
    fail("tensor {} holds {}, which is not from {} to {}; download the model again", quote(stored),
         number, low, high);
  }
  claimed_.insert(std::move(stored));
  return numbers;
}

std::optional<float> TensorCatalog::claim_scale(const std::string& name) {
  if (!stores(name)) return std::nullopt;
  const std::string stored = stored_name(name);
  const TensorInfo& info = *source_->find(stored);
  if (info.format != Format::kFloat || info.shape.size() > 1 ||
      (!info.shape.empty() && info.shape[0] != 1)) {
    fail(
        "tensor {} has shape {:.80} where one number belongs; use a release with per-tensor KV "
        "scales",
        quote(stored), fmt::format("{}", info.shape));
  }
  std::array<std::byte, sizeof(float)> bytes{};
  source_->read(stored, 0, std::span(bytes).first(size_of(info.dtype)));
  float scale = 0;
  to_floats(info.dtype, bytes.data(), {&scale, 1});
  if (!std::isnormal(scale) || scale < 0) {
    fail("tensor {} holds the scale {}, which is not positive and finite; download the model again",
         quote(stored), scale);
  }
  claimed_.insert(stored);
  return scale;
}

bool TensorCatalog::differ(const std::string& first, const std::string& second) const {
  if (!stores(first) || !stores(second)) return false;
  const TensorInfo& a = *source_->find(stored_name(first));
  const TensorInfo& b = *source_->find(stored_name(second));
  if (a.shape != b.shape || a.dtype != b.dtype || a.format != b.format ||
      a.column_order != b.column_order)
    return true;
  // Claiming such a pair reports its shape.
  if (a.shape.size() != 2 || a.shape[1] < 1 || a.shape[1] > INT32_MAX / 2) return true;

  const int64_t row_bytes =
      a.format == Format::kFloat
          ? a.shape[1] * size_of(a.dtype)
          : CodedRow::bytes(layout_of(a.format), static_cast<int>(a.shape[1]));
  const int64_t block_bytes = round_up<int64_t>(1 << 18, row_bytes);
  const int64_t bytes = a.shape[0] * row_bytes;
  std::string block_a, block_b;
  for (int64_t offset = 0; offset < bytes && block_a == block_b; offset += block_bytes) {
    const auto read = [&](const std::string& name, std::string& block) {
      block.resize(std::min(block_bytes, bytes - offset));
      source_->read(stored_name(name), offset, std::as_writable_bytes(std::span(block)));
    };
    read(first, block_a);
    read(second, block_b);
  }
  return block_a != block_b;
}

// AutoGPTQ gives one to every module that it quantises.
bool TensorCatalog::is_zero_bias(const std::string& stored) const {
  if (!config_.recipe || !stored.ends_with(".bias")) return false;
  const TensorInfo& info = *source_->find(stored);
  if (info.shape.size() != 1) return false;
  std::vector<std::byte> bytes(info.shape[0] * size_of(info.dtype));
  source_->read(stored, 0, bytes);
  return std::ranges::count(bytes, std::byte{0}) == std::ssize(bytes);
}

bool TensorCatalog::is_spare(const std::string& stored) const {
  const std::string_view name = without_wrappers(stored);
  // The head is unclaimed only where it repeats the embedding.
  return name.starts_with("visual.") || name.starts_with("mtp.") ||
         name.ends_with("rotary_emb.inv_freq") || stored == head_ || is_zero_bias(stored);
}

void TensorCatalog::check_all_claimed() const {
  if (!source_) return;
  for (const std::string& stored : source_->names()) {
    if (claimed_.contains(stored) || is_spare(stored)) continue;
    fail("the weights hold tensor {}, which the config has no place for; {}", quote(stored),
         kRemedy);
  }
}

}  // namespace strait
