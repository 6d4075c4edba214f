#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <thread>

#include "base/coded_row.h"
#include "checkpoint/quantised/checkpoint.h"
#include "checkpoint/quantised/on_load.h"
#include "checkpoint/quantised/recipe.h"
#include "scratch_folder.h"

namespace strait {
namespace {

using Bytes = std::vector<std::byte>;

class Quantised : public ScratchFolder {
 protected:
  // Random bytes, with only the bits of `mask` set.
  void store(const std::string& name, const std::string& dtype, const std::vector<int64_t>& shape,
             int element_bytes, uint64_t mask = UINT64_MAX) {
    size_t size = element_bytes;
    for (const int64_t side : shape) size *= side;
    std::string& bytes = stored_[name];
    bytes.resize(round_up<size_t>(size, sizeof(mask)));
    for (size_t at = 0; at < size; at += sizeof(mask)) {
      const uint64_t bits = random_bits_() & mask;
      std::memcpy(&bytes[at], &bits, sizeof(bits));
    }
    bytes.resize(size);
    header_ += fmt::format(R"({}"{}":{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})",
                           header_.empty() ? "{" : ",", name, dtype, shape, data_.size(),
                           data_.size() + size);
    data_ += bytes;
  }
  void store_bf16(const std::string& name, const std::vector<int64_t>& shape) {
    store(name, "BF16", shape, 2, 0xBFFFBFFFBFFFBFFF);
  }

  std::unique_ptr<TensorSource> open(const Rule& rule, std::optional<int> zero_point_shift = {}) {
    const auto recipe = std::make_shared<Recipe>();
    recipe->add("m", rule);
    recipe->zero_point_shift = zero_point_shift;
    const uint64_t length = header_.size() + 1;
    const std::string prefix(reinterpret_cast<const char*>(&length), sizeof(length));
    write("model.safetensors", prefix + header_ + "}" + data_);
    return open_checkpoint(folder, {.recipe = recipe});
  }

  int nibble(const std::string& name, int64_t index) {
    return static_cast<uint8_t>(stored_[name][index / 2]) >> (index % 2 * 4) & 15;
  }
  float bf16(const std::string& name, int64_t index) {
    float value = 0;
    to_floats(DType::kBF16, reinterpret_cast<std::byte*>(&stored_[name][2 * index]), {&value, 1});
    return value;
  }

 private:
  std::mt19937_64 random_bits_{1};
  std::map<std::string, std::string> stored_;
  std::string header_;
  std::string data_;
};

// Reads a tensor whole, and expects the same of three threads that take ragged pieces in turn.
Bytes read_both_ways(const TensorSource& source, const std::string& name, int64_t rows) {
  const TensorInfo& info = *source.find(name);
  const int64_t width =
      CodedRow::bytes(layout_of(info.format), static_cast<int>(info.shape.back()));
  Bytes whole(rows * width);
  source.read(name, 0, whole);

  Bytes pieces(whole.size());
  {
    constexpr int64_t kPiece = 13;
    std::vector<std::jthread> threads(3);
    for (int64_t thread = 0; thread < std::ssize(threads); ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (int64_t first = thread * kPiece; first < rows; first += 3 * kPiece) {
          const int64_t count = std::min(kPiece, rows - first);
          source.read(name, first * width, std::span(pieces).subspan(first * width, count * width));
        }
      });
    }
  }
  EXPECT_EQ(std::memcmp(whole.data(), pieces.data(), whole.size()), 0);
  EXPECT_THROW(source.read(name, width, whole), std::out_of_range);
  EXPECT_THROW(source.read(name, 0, std::span(whole).first(width - 4)), std::out_of_range);
  return whole;
}

// Compares a sample of the weights of m with `expected`.
void expect_weights(const TensorSource& source, Format format, int64_t rows, int64_t columns,
                    const std::function<float(int64_t, int64_t)>& expected) {
  ASSERT_THAT(source.names(), testing::ElementsAre("m.weight"));
  ASSERT_EQ(source.find("m.weight")->format, format);
  ASSERT_THAT(source.find("m.weight")->shape, testing::ElementsAre(rows, columns));
  const Bytes coded = read_both_ways(source, "m.weight", rows);
  std::vector<float> values(columns);
  for (int64_t row = 0; row < rows; ++row) {
    dequantise(format, &coded[coded.size() / rows * row], values);
    for (int64_t column = row % 7; column < columns; column += columns / 64 * 2 + 1) {
      ASSERT_EQ(values[column], expected(row, column)) << row << ", " << column;
    }
  }
}

// So long that a transposed matrix is read in two panels.
constexpr int64_t kLongRow = 1 << 16;
constexpr int64_t kRows = 280;

TEST_F(Quantised, GptqIsTransposed) {
  constexpr int kGroup = 256;
  store("m.qweight", "I32", {kLongRow / 8, kRows}, 4);
  store("m.qzeros", "I32", {kLongRow / kGroup, kRows / 8}, 4);
  store_bf16("m.scales", {kLongRow / kGroup, kRows});
  expect_weights(
      *open({.format = Format::kInt4G128, .group = kGroup}, 1), Format::kInt4G128, kRows, kLongRow,
      [&](int64_t row, int64_t column) {
        const int64_t group = column / kGroup * kRows + row;
        const int code = nibble("m.qweight", (column / 8 * kRows + row) * 8 + column % 8);
        return static_cast<float>(code - nibble("m.qzeros", group) - 1) * bf16("m.scales", group);
      });
}

TEST_F(Quantised, AwqIsTransposedAndUnshuffled) {
  constexpr int kGroup = 64;
  store("m.qweight", "I32", {kLongRow, kRows / 8}, 4);
  store("m.qzeros", "I32", {kLongRow / kGroup, kRows / 8}, 4);
  store_bf16("m.scales", {kLongRow / kGroup, kRows});
  expect_weights(*open({.format = Format::kInt4G32, .group = kGroup}), Format::kInt4G32, kRows,
                 kLongRow, [&](int64_t row, int64_t column) {
                   const int64_t place = row / 8 * 8 + row % 8 / 2 + row % 2 * 4;
                   const int64_t line = column / kGroup * kRows;
                   const int code = nibble("m.qweight", column * kRows + place);
                   return static_cast<float>(code - nibble("m.qzeros", line + place)) *
                          bf16("m.scales", line + row);
                 });
}

TEST_F(Quantised, ZeroPointsArePackedDownAColumn) {
  store("m.weight_packed", "I32", {45, 24}, 4);
  store("m.weight_zero_point", "I32", {6, 2}, 4);
  store_bf16("m.weight_scale", {45, 2});
  expect_weights(*open({.format = Format::kInt4G32, .group = 96}), Format::kInt4G32, 45, 192,
                 [&](int64_t row, int64_t column) {
                   const int zero =
                       nibble("m.weight_zero_point", (row / 8 * 2 + column / 96) * 8 + row % 8);
                   return static_cast<float>(nibble("m.weight_packed", row * 192 + column) - zero) *
                          bf16("m.weight_scale", row * 2 + column / 96);
                 });
}

TEST_F(Quantised, Fp8BlocksMayBeWiderAndLowerThanTheLayouts) {
  store("m.weight", "F8_E4M3", {150, 300}, 1, 0xFEFEFEFEFEFEFEFE);
  store_bf16("m.weight_scale_inv", {3, 2});
  expect_weights(*open({.format = Format::kFp8Block, .group = 256, .group_rows = 64}),
                 Format::kFp8Block, 150, 300, [&](int64_t row, int64_t column) {
                   const int64_t at = 2 * (row * 300 + column);
                   return fp8_to_float(nibble("m.weight", at) | nibble("m.weight", at + 1) << 4) *
                          bf16("m.weight_scale_inv", row / 64 * 2 + column / 256);
                 });
}

TEST_F(Quantised, QuantisingOnLoadDoesNotDependOnThePieces) {
  const std::string name = "model.layers.0.mlp.experts.gate_up_proj";
  store_bf16(name, {2, 300, 160});
  for (const char* format : {"fp8", "q8_0"}) {
    read_both_ways(*quantise_on_load(open({}), format), name, 600);
  }
}

TEST_F(Quantised, AMalformedModuleFailsOnlyWhenItIsAskedFor) {
  store("mtp.fc.weight", "F8_E4M3", {4, 4}, 1);
  const auto source = open({});
  EXPECT_THAT(error_of([&] { source->find("mtp.fc.weight"); }),
              testing::HasSubstr(R"("mtp.fc.weight_scale" is missing)"));
}

TEST(Recipe, IgnoresWholeComponentsUnderAnyPrefix) {
  Recipe recipe;
  recipe.add(is_linear, {Format::kFp8});
  recipe.ignore(part_pattern("model.language_model.layers.1"));
  recipe.ignore(part_pattern("mlp.up"));
  const auto format = [&](const std::string& module) {
    return recipe.apply(module + ".weight", {.shape = {8, 8}}).format;
  };
  EXPECT_EQ(format("layers.1.mlp.up_proj"), Format::kFloat);
  EXPECT_EQ(format("model.layers.10.mlp.up_proj"), Format::kFp8);
  EXPECT_EQ(format("layers.10.mlp.gate"), Format::kFloat);
}

TEST(Recipe, RefusesAPatternThatBacktracksWithoutEnd) {
  EXPECT_THAT(error_of([] { regex_pattern("(.*.*)*[0-9]$")("model.layers.0.mlp.gate_proj"); }),
              testing::HasSubstr("too long"));
}

}  // namespace
}  // namespace strait
