#include "checkpoint/safetensors_header.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "checkpoint/json_object.h"
#include "checkpoint/quote.h"

namespace strait {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

[[noreturn]] void damaged(const InputFile& file, const StoredTensor& tensor, std::string_view how) {
  fail("{} is damaged: tensor {} {}; download it again", file.name(), quote(tensor.name), how);
}

// Empty if a size is negative or the product overflows.
std::optional<int64_t> bytes_of(const TensorInfo& info) {
  int64_t bytes = size_of(info.dtype);
  for (const int64_t size : info.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  }
  return bytes;
}

StoredTensor read_entry(const InputFile& file, const std::string& name, const JsonObject& entry,
                        int64_t data_start) {
  StoredTensor tensor{.name = name};
  const auto dtype = entry.text("dtype");
  auto shape = entry.integers("shape");
  const auto offsets = entry.integers("data_offsets");
  if (!dtype || dtype->empty() || !shape || !offsets || offsets->size() != 2) {
    damaged(file, tensor, "lacks a dtype, a shape or two data_offsets");
  }
  tensor.info.shape = std::move(*shape);
  tensor.begin = data_start + offsets->front();
  tensor.end = data_start + offsets->back();
  if (tensor.begin < data_start || tensor.end < tensor.begin) {
    damaged(file, tensor, "has impossible data_offsets");
  }

  if (dtype == "BF16") {
    tensor.info.dtype = DType::kBF16;
  } else if (dtype == "F16") {
    tensor.info.dtype = DType::kF16;
  } else if (dtype == "F32") {
    tensor.info.dtype = DType::kF32;
  } else {
    tensor.foreign_dtype = *dtype;
    return tensor;
  }
  if (bytes_of(tensor.info) != tensor.end - tensor.begin) {
    damaged(file, tensor, "has a shape that does not fit its data_offsets");
  }
  return tensor;
}

void check_layout(const InputFile& file, std::vector<StoredTensor>& tensors, int64_t data_start) {
  std::ranges::sort(tensors, {}, [](const StoredTensor& t) { return std::pair(t.begin, t.end); });
  int64_t end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.begin < end) damaged(file, tensor, "overlaps another");
    if (tensor.begin > end) damaged(file, tensor, "follows a gap");
    end = tensor.end;
  }
  if (end != file.size()) {
    fail("{} is {}: it has {} bytes where its header describes {}; download it again", file.name(),
         end > file.size() ? "cut off" : "too long", file.size(), end);
  }
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const InputFile& file) {
  uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length == 0 || length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file; check the path, or download it again", file.name());
  }
  const int64_t data_start = kLengthBytes + static_cast<int64_t>(length);
  if (data_start > file.size()) fail("{} is cut off in its header; download it again", file.name());

  std::vector<StoredTensor> tensors;
  JsonObject::visit(file.read_text(kLengthBytes, data_start - kLengthBytes), file.name(),
                    [&](const std::string& name, const JsonObject& entry) {
                      if (name == "__metadata__") return;
                      tensors.push_back(read_entry(file, name, entry, data_start));
                    });
  check_layout(file, tensors, data_start);
  return tensors;
}

}  // namespace strait
