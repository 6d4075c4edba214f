#include "plan/weight.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <utility>

namespace strait {
namespace {

void generate(const Weight& weight, int64_t first, int64_t count, std::byte* target) {
  const DummyGenerator element = dummy_generator(weight);
  std::array<float, 1024> values{};
  for (int64_t done = 0; done < count; done += std::ssize(values)) {
    const auto size = static_cast<size_t>(std::min(std::ssize(values), count - done));
    for (size_t i = 0; i < size; ++i) values[i] = element(first + done + static_cast<int64_t>(i));
    from_floats(weight.dtype, {values.data(), size}, target + done * size_of(weight.dtype));
  }
}

constexpr Format kNarrow = Format::kQ4_0;
constexpr Layout kNarrowLayout = layout_of(kNarrow);

// Each block's largest magnitude gets the lowest code, which has no counterpart above zero.
void round_to_narrow(const float* values, const CodedRow& row) {
  constexpr int kBlock = kNarrowLayout.block;
  constexpr auto kZero = static_cast<float>(kNarrowLayout.zero);
  uint8_t* codes = row.codes;
  for (int block = 0; block < row.blocks; ++block, values += kBlock, codes += kBlock) {
    float high = 0;
    float low = 0;
#pragma omp simd reduction(max : high) reduction(min : low)
    for (int i = 0; i < kBlock; ++i) {
      high = values[i] > high ? values[i] : high;
      low = values[i] < low ? values[i] : low;
    }
    const float scale = round_to(kNarrowLayout.block_dtype, (high > -low ? high : low) / -kZero);
    const float inverse = std::isnormal(scale) ? 1 / scale : 0;
    row.block_scales[block] = scale;
#pragma omp simd
    for (int i = 0; i < kBlock; ++i) {
      const float shifted = values[i] * inverse + (kZero + 0.5F);
      const float positive = shifted > 0 ? shifted : 0;
      codes[i] = static_cast<int>(positive < 2 * kZero - 1 ? positive : 2 * kZero - 1);
    }
  }
}

void read_narrowed(Weight stored, const TensorSource* source, int64_t first, int64_t count,
                   std::byte* target) {
  constexpr int64_t kBatch = 32;  // rows, which stay in the core's cache
  stored.format = *std::exchange(stored.narrowed_from, std::nullopt);
  const int64_t row_bytes = stored.loaded_row_bytes();
  std::vector<std::byte> rows(std::min(kBatch, count) * row_bytes);
  std::vector<float> values(stored.columns);
  for (int64_t row = 0; row < count; ++row) {
    if (row % kBatch == 0) {
      read_rows(stored, source, first + row, std::min(kBatch, count - row), rows.data());
    }
    row_to_floats(stored, &rows[row % kBatch * row_bytes], values);
    round_to_narrow(values.data(), CodedRow(kNarrowLayout, stored.columns, target));
    target += CodedRow::bytes(kNarrowLayout, stored.columns);
  }
}

}  // namespace

Weight narrowed(Weight matrix) {
  const bool saves_little = 5 * packed_row_bytes(kNarrow, matrix.columns) > 4 * matrix.row_bytes();
  if (saves_little || matrix.columns % kNarrowLayout.column_multiple() != 0) return matrix;
  matrix.name += "[narrowed]";
  matrix.narrowed_from = std::exchange(matrix.format, kNarrow);
  matrix.fp8_input = false;
  return matrix;
}

DummyGenerator dummy_generator(const Weight& weight) {
  uint64_t seed = 0;
  for (const char letter : weight.name) seed = random_bits(seed, static_cast<uint8_t>(letter));
  // A range of one point still needs a scale to divide by.
  const float scale = std::max(weight.dummy.high - weight.dummy.low, 0x1p-40F);
  return {seed, weight.dummy.low / scale, scale};
}

DummyCodes dummy_codes(const Weight& weight) {
  // The deviation that a unit of 1 gives, measured on a sample row.
  constexpr int kSample = 1024;
  DummyCodes codes{layout_of(weight.format), kSample, 0, 1};
  std::array<float, kSample> row{};
  std::array<float, kSample> values{};
  auto* memory = reinterpret_cast<std::byte*>(row.data());
  codes.fill(0, CodedRow(codes.layout, kSample, memory), 0, 1);
  dequantise(weight.format, memory, values);
  float squares = 0;
  for (const float value : values) squares += value * value;
  const float wanted = (weight.dummy.high - weight.dummy.low) / std::sqrt(12.0F);
  const float exponent = std::round(std::log2(wanted / std::sqrt(squares / kSample)));
  const bool halves = codes.layout.block > 0 && codes.layout.block_dtype == DType::kF16;
  // As in released checkpoints, where the rows make whole squares.
  if (weight.format == Format::kFp8Block && weight.rows % codes.layout.block == 0)
    codes.block_rows = codes.layout.block;
  codes.unit = std::exp2(std::max(exponent, halves ? -24.0F : -60.0F));
  codes.columns = weight.columns;
  codes.seed = dummy_generator(weight).seed;
  return codes;
}

void row_to_floats(const Weight& weight, const std::byte* row, std::span<float> values) {
  if (weight.quantised()) return dequantise(weight.format, row, values);
  to_floats(weight.dtype, row, values);
}

void read_rows(const Weight& weight, const TensorSource* source, int64_t first, int64_t count,
               std::byte* target) {
  if (!weight.computed.empty()) {
    const auto values = std::span(weight.computed);
    from_floats(weight.dtype, values.subspan(first * weight.columns, count * weight.columns),
                target);
    return;
  }
  if (source == nullptr && weight.quantised()) {
    const DummyCodes codes = dummy_codes(weight);
    for (int64_t row = first; row < first + count; ++row, target += weight.loaded_row_bytes()) {
      codes.fill(row, CodedRow(codes.layout, weight.columns, target), 0, 1);
    }
    return;
  }
  if (source == nullptr) {
    generate(weight, first * weight.columns, count * weight.columns, target);
    return;
  }
  if (weight.narrowed_from) return read_narrowed(weight, source, first, count, target);
  for (const RowRun& run : weight.runs) {
    if (count == 0) break;
    if (first >= run.count) {
      first -= run.count;
      continue;
    }
    const int64_t rows = std::min(count, run.count - first);
    const auto bytes = static_cast<size_t>(rows * weight.loaded_row_bytes());
    source->read(run.tensor, (run.first + first) * weight.loaded_row_bytes(), {target, bytes});
    target += bytes;
    count -= rows;
    first = 0;
  }
}

}  // namespace strait
