#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/tensor_source.h"
#include "checkpoint/input_file.h"

namespace strait {

// Gives the numbers of a stored row, which need not be aligned. It must not allocate.
using RowDecoder = std::function<void(const std::byte* row, std::span<float> values)>;

RowDecoder float_rows(DType dtype);
RowDecoder fp8_rows(float scale);

// The rows that follow one another in `file`, from `offset` on.
std::unique_ptr<const MappedRows> map_rows(const InputFile& file, int64_t offset, int64_t rows,
                                           int64_t row_bytes, RowDecoder decode);

}  // namespace strait
