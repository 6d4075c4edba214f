#include "checkpoint/safetensors_header.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/json_object.h"

namespace strait {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr int64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

[[noreturn]] void damaged(const InputFile& file, const StoredTensor& tensor, std::string_view how) {
  fail("{} is damaged: tensor {} {}; download it again", file.name(), quote(tensor.name), how);
}

// 0 for a dtype that nothing reads.
int element_bytes(std::string_view dtype) {
  if (dtype == "U8" || dtype == "F8_E4M3") return 1;
  if (dtype == "BF16" || dtype == "F16") return 2;
  if (dtype == "F32" || dtype == "I32") return 4;
  return dtype == "I64" ? 8 : 0;
}

// Empty if a size is negative or the product overflows.
std::optional<int64_t> bytes_of(const std::vector<int64_t>& shape, int64_t bytes) {
  for (const int64_t size : shape) {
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

  tensor.dtype = *dtype;
  tensor.is_float = dtype == "BF16" || dtype == "F16" || dtype == "F32";
  tensor.info.dtype = dtype == "F32" ? DType::kF32 : dtype == "F16" ? DType::kF16 : DType::kBF16;
  const int element = element_bytes(*dtype);
  if (element > 0 && bytes_of(tensor.info.shape, element) != tensor.end - tensor.begin) {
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
    const auto cut = std::ranges::upper_bound(tensors, file.size(), {}, &StoredTensor::end);
    fail("{} is {}: it has {} bytes where its header describes {}{}; download it again",
         file.name(), end > file.size() ? "cut off" : "too long", file.size(), end,
         cut == tensors.end() ? "" : ", so tensor " + quote(cut->name) + " passes its end");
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
