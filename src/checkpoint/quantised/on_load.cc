#include "checkpoint/quantised/on_load.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/quantised/band_cache.h"
#include "checkpoint/quantised/module.h"
#include "checkpoint/tensor_name.h"

namespace strait {
namespace {

constexpr int kFp8Block = layout_of(Format::kFp8Block).block;
constexpr int kQ8Block = layout_of(Format::kQ8_0).block;

Format named_format(std::string_view name) {
  if (name == "fp8") return Format::kFp8Block;
  if (name == "fp8_channel") return Format::kFp8;
  std::string known = "fp8, fp8_channel";
  for (auto i = static_cast<size_t>(Format::kFp8Block); i < kFormats.size(); ++i) {
    if (kFormats[i].name == name) return static_cast<Format>(i);
    known += fmt::format(", {}", kFormats[i].name);
  }
  fail("--quantization {} is unknown; leave it out for a quantised checkpoint, or use one of {}",
       quote(name), known);
}

// Compares bits, so that a NaN comes out on top.
float largest_magnitude(const float* values, int count) {
  int32_t largest = 0;
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) {
    const int32_t bits = std::bit_cast<int32_t>(values[i]) & INT32_MAX;
    largest = bits > largest ? bits : largest;
  }
  return std::bit_cast<float>(largest);
}

// Quantises the rows of one float tensor.
class Quantiser {
 public:
  Quantiser(const TensorSource& floats, std::string name)
      : floats_(floats), name_(std::move(name)), info_(*floats.find(name_)) {}

  // llama.cpp's rounding: codes come from the scale before it is narrowed to f16.
  void to_q8_0(const CodedRows& rows) const {
    for_each_row(rows.first, rows.count, [&](int i, const float* values) {
      const CodedRow row = rows[i];
      uint8_t* codes = row.codes;
      for (int block = 0; block < row.blocks; ++block, values += kQ8Block, codes += kQ8Block) {
        const float scale = largest_magnitude(values, kQ8Block) / 127;
        row.block_scales[block] = finite(round_to(DType::kF16, scale));
        const float inverse = std::isnormal(scale) ? 1 / scale : 0;
#pragma omp simd
        for (int j = 0; j < kQ8Block; ++j) {
          // Just under a half, which rounds as std::round() does and vectorises.
          const float scaled = values[j] * inverse;
          codes[j] = static_cast<int>(scaled + std::copysign(0x1.FFFFFEp-2F, scaled)) + 128;
        }
      }
    });
  }

  void to_fp8_blocks(const CodedRows& rows) {
    // Blocks start afresh in each expert's matrix, as they do where experts are stored apart.
    const int64_t side = info_.shape[info_.shape.size() - 2];
    const int64_t height = name_.ends_with("gate_up_proj") ? ceil_div<int64_t>(side, 2) : side;
    for (int done = 0, count = 0; done < rows.count; done += count) {
      const int64_t first = rows.first + done;
      const int64_t top = first - first % height % kFp8Block;
      const int64_t size = std::min<int64_t>(kFp8Block, height - top % height);
      count = static_cast<int>(std::min<int64_t>(rows.count - done, top + size - first));
      const auto scales = bands_.get(top, size, count, [&] { return block_scales(top, size); });
      for_each_row(first, count, [&](int i, const float* values) {
        const CodedRow row = rows[done + i];
        std::ranges::copy(*scales, row.block_scales);
        uint8_t* const codes = row.codes;
        for (int block = 0; block < row.blocks; ++block) {
          const float scale = row.block_scales[block];
          const int end = std::min((block + 1) * kFp8Block, rows.columns);
#pragma omp simd
          for (int j = block * kFp8Block; j < end; ++j) codes[j] = float_to_fp8(values[j] / scale);
        }
      });
    }
  }

 private:
  template <class Take>
  void for_each_row(int64_t first, int64_t count, const Take& take) const {
    std::vector<float> values(info_.shape.back());
    const int64_t width = std::ssize(values) * size_of(info_.dtype);
    std::vector<std::byte> stored(count * width);
    floats_.read(name_, first * width, stored);
    for (int i = 0; i < count; ++i) {
      to_floats(info_.dtype, &stored[i * width], values);
      take(i, values.data());
    }
  }

  std::vector<float> block_scales(int64_t top, int64_t size) const {
    const auto columns = static_cast<int>(info_.shape.back());
    std::vector<float> scales(ceil_div(columns, kFp8Block));
    for_each_row(top, size, [&](int, const float* values) {
      for (int first = 0; first < columns; first += kFp8Block) {
        const float largest =
            largest_magnitude(values + first, std::min(kFp8Block, columns - first));
        float& scale = scales[first / kFp8Block];
        scale = std::max(scale, finite(largest));
      }
    });
    for (float& scale : scales) scale = std::isnormal(scale / kFp8Max) ? scale / kFp8Max : 1;
    return scales;
  }

  float finite(float scale) const {
    if (std::isfinite(scale)) return scale;
    fail(
        "tensor {} holds a weight that is not finite or is too large to quantise; download the "
        "model again",
        quote(name_));
  }

  const TensorSource& floats_;
  std::string name_;
  const TensorInfo& info_;
  BandCache<std::vector<float>> bands_;
};

class QuantisedOnLoad final : public TensorSource {
 public:
  explicit QuantisedOnLoad(std::unique_ptr<TensorSource> floats) : floats_(std::move(floats)) {}

  void add(const std::string& name, const TensorInfo& info) {
    const auto quantiser = std::make_shared<Quantiser>(*floats_, name);
    matrices_[name] = {info, [quantiser, format = info.format](const CodedRows& rows) {
                         if (format == Format::kQ8_0) return quantiser->to_q8_0(rows);
                         quantiser->to_fp8_blocks(rows);
                       }};
  }

  std::vector<std::string> names() const override { return floats_->names(); }

  const TensorInfo* find(const std::string& name) const override {
    const auto found = matrices_.find(name);
    return found == matrices_.end() ? floats_->find(name) : &found->second.info;
  }

  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const override {
    const auto found = matrices_.find(name);
    if (found == matrices_.end()) return floats_->read(name, offset, target);
    found->second.read(offset, target);
  }

  std::unique_ptr<const MappedRows> map(const std::string& name) const override {
    return floats_->map(name);
  }

  std::vector<int64_t> integers(const std::string& name) const override {
    return floats_->integers(name);
  }

 private:
  std::unique_ptr<TensorSource> floats_;
  std::unordered_map<std::string, QuantisedMatrix> matrices_;
};

}  // namespace

std::shared_ptr<const Recipe> named_recipe(std::string_view name) {
  const Format format = named_format(name);
  const Rule rule{format, /*fp8_input=*/is_fp8(format)};
  auto recipe = std::make_shared<Recipe>();
  for (const char* glob : {"*_proj", "*.in_proj_qkv*", "*.in_proj_z"}) {
    recipe->add(glob_pattern(glob), rule);
  }
  recipe->ignore(part_pattern("indexer"));  // like a router, it makes choices
  recipe->fp8_ngram_table = format == Format::kNvfp4;
  // A GGUF file quantises every matrix but the routers.
  if (!is_fp8(format) && layout_of(format).offsets != Offsets::kZeroPoint) {
    for (const char* glob : {"*.in_proj_*", "*.embed_tokens", "lm_head"}) {
      recipe->add(glob_pattern(glob), rule);
    }
  }
  return recipe;
}

bool is_computable(std::string_view name) {
  const Format format = named_format(name);
  return format == Format::kFp8Block || format == Format::kQ8_0;
}

void check_computable(std::string_view name) {
  if (is_computable(name)) return;
  fail(
      "--quantization {} is only for --load-format dummy and inspect; use fp8 or q8_0, or a "
      "release in that format",
      name);
}

std::unique_ptr<TensorSource> quantise_on_load(std::unique_ptr<TensorSource> floats,
                                               std::string_view name) {
  check_computable(name);
  const Format format = named_format(name);
  const std::shared_ptr<const Recipe> recipe = named_recipe(name);
  std::vector<std::pair<std::string, TensorInfo>> chosen;
  bool has_format = false;
  for (const std::string& tensor : floats->names()) {
    if (!tensor.ends_with(".weight") && !tensor.ends_with("_proj")) continue;
    if (!ngram_table_of(tensor).empty()) continue;  // it stays in its file
    const TensorInfo& stored = *floats->find(tensor);
    if (stored.format == Format::kFloat) {
      TensorInfo info = recipe->apply(tensor, stored);
      if (info.format != Format::kFloat) chosen.emplace_back(tensor, std::move(info));
    } else if (stored.format == format || (is_fp8(stored.format) && is_fp8(format))) {
      has_format = true;
    } else {
      fail(
          "tensor {} is {} already, and --quantization {} needs float weights; leave the option "
          "out",
          quote(tensor), name_of(stored.format), name);
    }
  }
  if (has_format) return floats;
  auto source = std::make_unique<QuantisedOnLoad>(std::move(floats));
  for (const auto& [tensor, info] : chosen) source->add(tensor, info);
  return source;
}

}  // namespace strait
