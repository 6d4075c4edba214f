#include "checkpoint/mapped_rows.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <utility>

namespace strait {
namespace {

constexpr int kCacheLine = 64;

class FileRows final : public MappedRows {
 public:
  FileRows(std::shared_ptr<const std::byte> bytes, int64_t row_bytes, RowDecoder decode)
      : bytes_(std::move(bytes)), row_bytes_(row_bytes), decode_(std::move(decode)) {}

  // The row may be on the disk or in memory, and asking which would cost as much as both hints.
  void prefetch(int64_t row) const override {
    const std::byte* start = bytes_.get() + row * row_bytes_;
    const size_t lead = reinterpret_cast<uintptr_t>(start) & (page_bytes_ - 1);
    madvise(const_cast<std::byte*>(start - lead), lead + row_bytes_, MADV_WILLNEED);
    for (int64_t at = 0; at < row_bytes_; at += kCacheLine) __builtin_prefetch(start + at);
    __builtin_prefetch(start + row_bytes_ - 1);
  }

  void read(int64_t row, std::span<float> values) const override {
    decode_(bytes_.get() + row * row_bytes_, values);
  }

 private:
  std::shared_ptr<const std::byte> bytes_;
  int64_t row_bytes_;
  RowDecoder decode_;
  size_t page_bytes_ = getpagesize();
};

}  // namespace

RowDecoder float_rows(DType dtype) {
  return [dtype](const std::byte* row, std::span<float> values) { to_floats(dtype, row, values); };
}

RowDecoder fp8_rows(float scale) {
  static constexpr auto kValues = [] {
    std::array<float, 256> values{};
    for (size_t code = 0; code < values.size(); ++code) values[code] = fp8_to_float(code);
    return values;
  }();
  return [scale](const std::byte* row, std::span<float> values) {
    for (float& value : values) value = scale * kValues[std::to_integer<uint8_t>(*row++)];
  };
}

std::unique_ptr<const MappedRows> map_rows(const InputFile& file, int64_t offset, int64_t rows,
                                           int64_t row_bytes, RowDecoder decode) {
  return std::make_unique<FileRows>(file.map(offset, rows * row_bytes), row_bytes,
                                    std::move(decode));
}

}  // namespace strait
