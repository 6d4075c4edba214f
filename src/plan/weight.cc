#include "plan/weight.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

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

}  // namespace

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
