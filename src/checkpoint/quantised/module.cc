#include "checkpoint/quantised/module.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/quote.h"

namespace strait {
namespace {

constexpr int kRowsAtOnce = 128;       // keeps a decoder's buffers in the cache
constexpr int64_t kMaxSide = 1 << 26;  // so that a side still fits an int once it is unpacked

}  // namespace

void QuantisedMatrix::read(int64_t offset, std::span<std::byte> target) const {
  const Layout layout = layout_of(info.format);
  const auto columns = static_cast<int>(info.shape.back());
  const int64_t row_bytes = CodedRow::bytes(layout, columns);
  const int64_t all_rows = info.shape[0] * (info.shape.size() == 3 ? info.shape[1] : 1);
  const int64_t first = offset / row_bytes;
  const int64_t count = std::ssize(target) / row_bytes;
  if (offset < 0 || offset % row_bytes != 0 || count * row_bytes != std::ssize(target) ||
      first + count > all_rows) {
    throw std::out_of_range("a read is not whole rows of its quantised tensor");
  }
  for (int64_t done = 0; done < count; done += kRowsAtOnce) {
    const auto rows = static_cast<int>(std::min<int64_t>(kRowsAtOnce, count - done));
    decode({layout, columns, first + done, rows, &target[done * row_bytes]});
  }
}

void QuantisedMatrix::read_column_order(int64_t offset, std::span<std::byte> target) const {
  std::vector<int32_t> order =
      column_order ? column_order() : std::vector<int32_t>(info.shape.back());
  if (!column_order) std::iota(order.begin(), order.end(), 0);
  const std::span<const std::byte> bytes = std::as_bytes(std::span(order));
  if (offset < 0 || offset + target.size() > bytes.size()) {
    throw std::out_of_range("a read passes the end of a column order");
  }
  std::ranges::copy(bytes.subspan(offset, target.size()), target.begin());
}

bool StoredModule::has(std::string_view part) const {
  return files_.find_raw(fmt::format("{}.{}", name_, part)).has_value();
}

RawTensor StoredModule::take(std::string_view part,
                             std::initializer_list<std::string_view> dtypes) {
  const std::string name = fmt::format("{}.{}", name_, part);
  const std::optional<RawTensor> tensor = files_.find_raw(name);
  if (!tensor) {
    fail("tensor {} is missing, and its quantised module needs it; download the model again",
         quote(name));
  }
  if (std::ranges::find(dtypes, tensor->dtype()) == dtypes.end()) {
    reject(*tensor, fmt::format("has the dtype {} where {} belongs", quote(tensor->dtype()),
                                fmt::join(dtypes.begin(), dtypes.end(), " or ")));
  }
  taken_.push_back(tensor->stored);
  return *tensor;
}

RawTensor StoredModule::take_matrix(std::string_view part,
                                    std::initializer_list<std::string_view> dtypes) {
  const RawTensor tensor = take(part, dtypes);
  const std::vector<int64_t>& shape = tensor.shape();
  if (shape.size() != 2 || std::ranges::min(shape) < 1 || std::ranges::max(shape) > kMaxSide) {
    reject(tensor,
           fmt::format("has shape {:.80} where a matrix belongs", fmt::format("{}", shape)));
  }
  return tensor;
}

RawTensor StoredModule::take_scalar(std::string_view part) {
  const RawTensor tensor = take_floats(part);
  if (!is_scalar(tensor)) require_shape(tensor, {1});
  return tensor;
}

std::optional<RawTensor> StoredModule::take_input_scale() {
  std::optional<RawTensor> found;
  for (const char* part : {"input_scale", "input_global_scale", "activation_scale"}) {
    if (has(part)) found = take_scalar(part);
  }
  return found;
}

void reject(const RawTensor& tensor, std::string_view cause) {
  fail("tensor {} {}; download the model again, or use another release", quote(tensor.stored->name),
       cause);
}

void require_shape(const RawTensor& tensor, const std::vector<int64_t>& shape) {
  if (tensor.shape() == shape) return;
  reject(tensor, fmt::format("has shape {:.80} where its module implies {}",
                             fmt::format("{}", tensor.shape()), shape));
}

bool is_scalar(const RawTensor& tensor) {
  return std::ranges::count(tensor.shape(), 1) == std::ssize(tensor.shape());
}

std::vector<uint8_t> read_bytes(const RawTensor& tensor, int64_t offset, int64_t count) {
  std::vector<uint8_t> bytes(count);
  tensor.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<float> read_scales(const RawTensor& tensor, int64_t first, int64_t count) {
  const DType dtype = tensor.stored->info.dtype;
  const std::vector<uint8_t> bytes =
      read_bytes(tensor, first * size_of(dtype), count * size_of(dtype));
  std::vector<float> scales(count);
  to_floats(dtype, reinterpret_cast<const std::byte*>(bytes.data()), scales);
  for (const float scale : scales) {
    if (!std::isfinite(scale)) reject(tensor, "holds a scale that is not finite");
  }
  return scales;
}

void read_nibble_rows(const RawTensor& tensor, const CodedRows& rows) {
  const int64_t width = rows.columns / 2;
  const std::vector<uint8_t> bytes = read_bytes(tensor, rows.first * width, rows.count * width);
  for (int row = 0; row < rows.count; ++row) {
    const uint8_t* packed = &bytes[row * width];
    uint8_t* codes = rows[row].codes;
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) {
      codes[2 * i] = packed[i] & 15;
      codes[2 * i + 1] = packed[i] >> 4;
    }
  }
}

}  // namespace strait
