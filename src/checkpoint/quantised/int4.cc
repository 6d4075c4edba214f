#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "checkpoint/quantised/band_cache.h"
#include "checkpoint/quantised/module.h"

namespace strait {
namespace {

constexpr int kLeastGroup = layout_of(Format::kInt4G32).block;
constexpr int kWordBytes = 4;
constexpr int kPerWord = 8;
constexpr int kMiddle = 8;  // the zero point of symmetric weights

// Columns that share a scale: as the config says, else as the count of scales implies.
int group_size(const StoredModule& module, const RawTensor& scales, int64_t columns,
               int64_t groups) {
  const Rule* rule = module.rule(Codes::kInteger);
  const int64_t group = !rule ? columns / groups : rule->group > 0 ? rule->group : columns;
  if (columns % kLeastGroup != 0 || group == 0 || group % kLeastGroup != 0 ||
      (!rule && columns % groups != 0)) {
    reject(scales,
           fmt::format(
               "has a shape that does not divide {} columns into groups that are multiples of {}",
               columns, kLeastGroup));
  }
  return static_cast<int>(group);
}

QuantisedMatrix int4_matrix(int64_t rows, int64_t columns, int group, const RawTensor& scales,
                            QuantisedMatrix::Decoder decode) {
  const DType dtype = scales.stored->info.dtype;
  // Blocks must divide both the groups and the row.
  const Format format = int4_format(std::gcd(group, static_cast<int>(columns)), dtype);
  return {{.shape = {rows, columns}, .format = format}, std::move(decode)};
}

int nibble(const uint8_t* word, int index) { return word[index / 2] >> (index % 2 * 4) & 15; }

// compressed-tensors: codes are packed along a row, and zero points down a column.
struct RowMajor {
  RawTensor codes;
  RawTensor scales;
  std::optional<RawTensor> zeros;
  int group;

  void operator()(const CodedRows& rows) const {
    const int64_t groups = scales.shape()[1];
    const std::vector<float> steps = read_scales(scales, rows.first * groups, rows.count * groups);
    const int64_t top = rows.first / kPerWord;
    const int64_t words = (ceil_div<int64_t>(rows.first + rows.count, kPerWord) - top) * groups;
    std::vector<uint8_t> points;
    if (zeros) points = read_bytes(*zeros, top * groups * kWordBytes, words * kWordBytes);

    for (int i = 0; i < rows.count; ++i) {
      const CodedRow row = rows[i];
      const auto within = static_cast<int>(rows.first + i - top * kPerWord);
      for (int block = 0; block < row.blocks; ++block) {
        const int own = block * rows.layout.block / group;
        const int64_t word = within / kPerWord * groups + own;
        row.block_scales[block] = steps[i * groups + own];
        row.block_offsets[block] = static_cast<float>(
            zeros ? nibble(&points[word * kWordBytes], within % kPerWord) : kMiddle);
      }
    }
    read_nibble_rows(codes, rows);
  }
};

// GPTQ and AWQ store the transpose. To read a few rows of the matrix from it would take a system
// call for every few bytes, so a wide panel is read once and shared.
class ColumnMajor {
 public:
  struct Tensors {
    RawTensor codes;
    RawTensor scales;
    RawTensor zeros;
    int group;
    int zero_shift;
    bool symmetric;
    bool awq;
  };
  explicit ColumnMajor(const Tensors& stored) : stored_(stored) {}

  void decode(CodedRows rows) {
    const int64_t height = std::max<int64_t>(kPanelWeights / rows.columns / 128, 1) * 128;
    const int64_t end = rows.first + rows.count;
    while (rows.first < end) {
      const int64_t top = rows.first / height * height;
      const int64_t size = std::min(height, stored_.scales.shape()[1] - top);
      rows.count = static_cast<int>(std::min(end, top + size) - rows.first);
      const auto panel = panels_.get(top, size, rows.count, [&] { return read_panel(top, size); });
      const auto first = static_cast<int>(rows.first - top);
      fill_scales(*panel, first, rows);
      (stored_.awq ? fill_awq_codes : fill_gptq_codes)(*panel, first, rows);
      rows.first += rows.count;
      rows.memory += rows.count * CodedRow::bytes(rows.layout, rows.columns);
    }
  }

 private:
  static constexpr int64_t kPanelWeights = 16 << 20;
  // The nibble of an AWQ word that holds each of its eight rows.
  static constexpr std::array<int, kPerWord> kAwqNibble = {0, 4, 1, 5, 2, 6, 3, 7};

  // As stored, but for `rows` rows of the matrix only.
  struct Panel {
    int64_t rows;
    std::vector<uint8_t> codes;
    std::vector<uint8_t> zeros;
    std::vector<float> scales;
    int zero_shift = 0;
  };

  Panel read_panel(int64_t top, int64_t size) const {
    const int64_t all = stored_.scales.shape()[1];
    const auto cut = [&](const RawTensor& tensor) {
      const int64_t lines = tensor.shape()[0];
      const int64_t stride = tensor.shape()[1] * kWordBytes;
      if (size == all) return read_bytes(tensor, 0, lines * stride);
      const int64_t width = stride * size / all;
      std::vector<uint8_t> bytes(lines * width);
      for (int64_t line = 0; line < lines; ++line) {
        tensor.read(line * stride + stride * top / all,
                    std::as_writable_bytes(std::span(&bytes[line * width], width)));
      }
      return bytes;
    };
    Panel panel{size, cut(stored_.codes), cut(stored_.zeros), {}};
    for (int64_t line = 0; line < stored_.scales.shape()[0]; ++line) {
      const std::vector<float> scales = read_scales(stored_.scales, line * all + top, size);
      panel.scales.insert(panel.scales.end(), scales.begin(), scales.end());
    }
    panel.zero_shift = zero_shift(panel.zeros);
    return panel;
  }

  // Configs misstate GPTQ's version: Qwen3.5's releases are of the second and do not say so. The
  // zero points of symmetric weights show which it is.
  int zero_shift(const std::vector<uint8_t>& zeros) const {
    for (const int shift : {0, 1}) {
      const int pair = (kMiddle - shift) * 0x11;
      if (stored_.symmetric && std::ranges::count(zeros, pair) == std::ssize(zeros)) return shift;
    }
    return stored_.zero_shift;
  }

  void fill_scales(const Panel& panel, int first, const CodedRows& rows) const {
    for (int i = 0; i < rows.count; ++i) {
      const CodedRow row = rows[i];
      const int within = (first + i) % kPerWord;
      for (int block = 0; block < row.blocks; ++block) {
        const int64_t at = block * rows.layout.block / stored_.group * panel.rows + first + i;
        const int zero = nibble(&panel.zeros[at / kPerWord * kWordBytes],
                                stored_.awq ? kAwqNibble[within] : within);
        row.block_scales[block] = panel.scales[at];
        row.block_offsets[block] = static_cast<float>(zero + panel.zero_shift);
      }
    }
  }

  // A word has eight columns of one row.
  static void fill_gptq_codes(const Panel& panel, int first, const CodedRows& rows) {
    const int64_t stride = CodedRow::bytes(rows.layout, rows.columns);
    const int64_t line = panel.rows * kWordBytes;
    const int count = rows.count;
    for (int column = 0; column < rows.columns; column += kLeastGroup) {
      const uint8_t* words = &panel.codes[column / kPerWord * line + int64_t{first} * kWordBytes];
      uint8_t* codes = rows[0].codes + column;
      for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < kLeastGroup / kPerWord; ++j) {
          spread_nibbles(words + j * line + i * kWordBytes, codes + i * stride + j * kPerWord);
        }
      }
    }
  }

  // Byte j of result i is byte i of the word on line j.
  static std::array<uint64_t, kWordBytes> transpose_bytes(const uint8_t* words, int64_t line) {
    const auto pair = [&](int j) {
      uint32_t low = 0;
      uint32_t high = 0;
      std::memcpy(&low, words + j * line, kWordBytes);
      std::memcpy(&high, words + (j + 4) * line, kWordBytes);
      return low | uint64_t{high} << 32;
    };
    const auto exchange = [](uint64_t& a, uint64_t& b, int shift, uint64_t mask) {
      const uint64_t difference = (a >> shift ^ b) & mask;
      a ^= difference << shift;
      b ^= difference;
    };
    std::array<uint64_t, kWordBytes> bytes = {pair(0), pair(1), pair(2), pair(3)};
    exchange(bytes[0], bytes[1], 8, 0x00FF00FF00FF00FF);
    exchange(bytes[2], bytes[3], 8, 0x00FF00FF00FF00FF);
    exchange(bytes[0], bytes[2], 16, 0x0000FFFF0000FFFF);
    exchange(bytes[1], bytes[3], 16, 0x0000FFFF0000FFFF);
    return bytes;
  }

  // A word has eight rows of one column.
  static void fill_awq_codes(const Panel& panel, int first, const CodedRows& rows) {
    const int64_t stride = CodedRow::bytes(rows.layout, rows.columns);
    const int64_t line = panel.rows / 2;
    const int end = first + rows.count;
    for (int column = 0; column < rows.columns; column += kPerWord) {
      const uint8_t* words = &panel.codes[column * line];
      uint8_t* codes = rows[0].codes + column;
      for (int top = first / kPerWord * kPerWord; top < end; top += kPerWord) {
        const std::array<uint64_t, kWordBytes> bytes = transpose_bytes(words + top / 2, line);
#pragma GCC unroll 8
        for (int i = 0; i < kPerWord; ++i) {
          if (top + i < first || top + i >= end) continue;
          const uint64_t run =
              bytes[kAwqNibble[i] / 2] >> (kAwqNibble[i] % 2 * 4) & 0x0F0F0F0F0F0F0F0F;
          std::memcpy(codes + (top + i - first) * stride, &run, sizeof(run));
        }
      }
    }
  }

  Tensors stored_;
  BandCache<Panel> panels_;
};

}  // namespace

QuantisedMatrix open_int4_rows(StoredModule& module) {
  const RawTensor codes = module.take_matrix("weight_packed", {"I32"});
  const int64_t rows = codes.shape()[0];
  const int64_t columns = codes.shape()[1] * kPerWord;
  if (module.has("weight_shape")) {
    const RawTensor stated = module.take("weight_shape", {"I64", "I32"});
    require_shape(stated, {2});
    const int size = stated.dtype() == "I64" ? 8 : 4;
    std::array<int64_t, 2> sides{};
    for (int64_t i = 0; i < 2; ++i) {
      stated.read(i * size, std::as_writable_bytes(std::span(&sides[i], 1)).first(size));
    }
    if (sides != std::array{rows, columns}) {
      reject(stated, fmt::format("gives the shape [{}, {}], but the 4-bit codes make [{}, {}]",
                                 sides[0], sides[1], rows, columns));
    }
  }

  const RawTensor scales = module.take_matrix("weight_scale", {"F32", "BF16", "F16"});
  RowMajor stored{codes, scales, {}, group_size(module, scales, columns, scales.shape()[1])};
  const auto groups = ceil_div<int64_t>(columns, stored.group);
  require_shape(scales, {rows, groups});
  const Rule* rule = module.rule(Codes::kInteger);
  if (module.has("weight_zero_point") || (rule && rule->zero_points)) {
    stored.zeros = module.take("weight_zero_point", {"I32"});
    require_shape(*stored.zeros, {ceil_div<int64_t>(rows, kPerWord), groups});
  }
  module.take_input_scale();
  QuantisedMatrix matrix = int4_matrix(rows, columns, stored.group, scales, stored);
  if (!module.has("weight_g_idx") && !(rule && rule->column_order)) return matrix;
  return sorted_by_group(std::move(matrix), module.take("weight_g_idx", {"I32"}), stored.group);
}

QuantisedMatrix open_int4_columns(StoredModule& module) {
  const RawTensor codes = module.take_matrix("qweight", {"I32"});
  const RawTensor scales = module.take_matrix("scales", {"F32", "BF16", "F16"});
  const RawTensor zeros = module.take("qzeros", {"I32"});
  const Rule* rule = module.rule(Codes::kInteger);
  if (!rule) reject(codes, "is GPTQ or AWQ, but no quantization_config says which");
  const std::optional<int> shift = module.recipe().zero_point_shift;
  const bool awq = !shift;

  const int64_t rows = codes.shape()[1] * (awq ? kPerWord : 1);
  const int64_t columns = codes.shape()[0] * (awq ? 1 : kPerWord);
  if (rows % kPerWord != 0) reject(codes, "has a shape that is not whole words of zero points");
  const int group = group_size(module, scales, columns, scales.shape()[0]);
  const auto groups = ceil_div<int64_t>(columns, group);
  require_shape(scales, {groups, rows});
  require_shape(zeros, {groups, rows / kPerWord});
  const auto stored = std::make_shared<ColumnMajor>(ColumnMajor::Tensors{
      codes, scales, zeros, group, shift.value_or(0), !awq && !rule->zero_points, awq});
  QuantisedMatrix matrix = int4_matrix(
      rows, columns, group, scales, [stored](const CodedRows& target) { stored->decode(target); });
  if (!module.has("g_idx") && !rule->column_order) return matrix;
  return sorted_by_group(std::move(matrix), module.take("g_idx", {"I32"}), group);
}

}  // namespace strait
