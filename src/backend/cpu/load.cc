#include "backend/cpu/load.h"

#include <cstring>
#include <exception>

#include "backend/cpu/coded_strip.h"

namespace strait::cpu {
namespace {

template <size_t kUnit>
void transpose_units(const std::byte* source, int64_t rows, int64_t columns, std::byte* target) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t row = 0; row < rows; ++row, target += kUnit) {
      std::memcpy(target, source + (row * columns + column) * kUnit, kUnit);
    }
  }
}

// Transposes a table whose units have 2 or 4 bytes.
void transpose(int unit, const std::byte* source, int64_t rows, int64_t columns,
               std::byte* target) {
  (unit == 2 ? transpose_units<2> : transpose_units<4>)(source, rows, columns, target);
}

void load_strip(const Weight& weight, const TensorSource* source, const PackedMatrix& matrix,
                int group, int strip, std::vector<std::byte>& buffer) {
  const int64_t stride = weight.quantised() ? weight.loaded_row_bytes()
                                            : int64_t{matrix.depth} * size_of(weight.dtype);
  const int64_t first = int64_t{group} * weight.rows + strip * kStripWidth;
  const int rows = std::min(kStripWidth, weight.rows - strip * kStripWidth);
  buffer.resize(kStripWidth * stride);
  if (rows == kStripWidth && stride == weight.loaded_row_bytes()) {
    read_rows(weight, source, first, rows, buffer.data());
  } else {
    std::ranges::fill(buffer, std::byte{0});
    for (int row = 0; row < rows; ++row) {
      read_rows(weight, source, first + row, 1, &buffer[row * stride]);
    }
  }
  if (weight.quantised()) {
    return pack_strip(weight.format, weight.columns, buffer.data(), matrix.strip(group, strip));
  }
  const int together = terms_together(weight.dtype);
  transpose(together * size_of(weight.dtype), buffer.data(), kStripWidth, matrix.depth / together,
            matrix.strip(group, strip));
}

void load_matrix(const Weight& weight, const TensorSource* source, Pool& pool,
                 const PackedMatrix& matrix) {
  std::vector<std::vector<std::byte>> buffers(pool.threads());
  std::vector<std::exception_ptr> errors(pool.threads());
  pool.run(weight.groups * matrix.strips, [&](int task, int thread) {
    if (errors[thread]) return;
    try {
      load_strip(weight, source, matrix, task / matrix.strips, task % matrix.strips,
                 buffers[thread]);
    } catch (...) {
      errors[thread] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace

void load_weights(const Schedule& schedule, const TensorSource* source, Pool& pool,
                  std::byte* block) {
  const std::vector<Weight>& weights = schedule.plan.weights;
  std::vector<int> taps(weights.size());
  for (const Op& op : schedule.plan.ops) {
    if (const auto* conv = std::get_if<op::Convolve>(&op)) taps[conv->weight] = conv->taps;
  }
  for (size_t id = 0; id < weights.size(); ++id) {
    const Weight& weight = weights[id];
    if (weight.on_host) continue;
    std::byte* target = block + schedule.weight_offsets[id];
    if (weight.is_matrix || weight.quantised()) {
      load_matrix(weight, source, pool, PackedMatrix(weight, target));
      continue;
    }
    read_rows(weight, source, 0, int64_t{weight.groups} * weight.rows, target);
    if (taps[id] > 0) {
      const std::vector<std::byte> by_channel(target, target + weight.bytes());
      transpose(size_of(weight.dtype), by_channel.data(), weight.columns / taps[id], taps[id],
                target);
    }
  }
}

}  // namespace strait::cpu
