#include "checkpoint/gguf/view.h"

#include <array>
#include <cstring>
#include <stdexcept>

#include "base/quote.h"
#include "checkpoint/mapped_rows.h"

namespace strait::gguf {
namespace {

// Small enough to be still in the cache when it is decoded.
constexpr int64_t kChunkBytes = 256 << 10;

// Whether the weights of one can be held as the other by adding a constant to each code.
bool differ_only_in_bits(const Layout& a, const Layout& b) {
  return a.bits > 0 && b.bits > 0 && a.codes == Codes::kInteger && b.codes == Codes::kInteger &&
         a.block == b.block && a.group == b.group && a.group_scales == b.group_scales &&
         a.offsets == b.offsets;
}

// Goes through a row in pieces that fit on the stack.
RowDecoder block_rows(const BlockType& type, float row_scale) {
  return [&type, row_scale](const std::byte* blocks, std::span<float> values) {
    constexpr size_t kPiece = 256;  // a multiple of every block
    const Layout layout = layout_of(type.format);
    std::array<float, kPiece> room;
    auto* const memory = reinterpret_cast<std::byte*>(room.data());
    for (size_t first = 0; first < values.size(); first += kPiece) {
      const auto columns = static_cast<int>(std::min(kPiece, values.size() - first));
      const CodedRow row(layout, columns, memory);
      type.decode(blocks, columns / type.weights, row);
      if (layout.row_scale) *row.row_scale = row_scale;
      dequantise(type.format, memory, values.subspan(first, columns));
      blocks += type.row_bytes(columns);
    }
  };
}

}  // namespace

View View::matrix(std::vector<int64_t> shape, std::vector<Part> parts, RowMap rows) {
  const Tensor& first = *parts.front().tensor;
  const Tensor& last = *parts.back().tensor;
  const Layout a = layout_of(first.type().format);
  const Layout b = layout_of(last.type().format);
  if (first.type_id != last.type_id && !differ_only_in_bits(a, b)) {
    fail(
        "tensor {} in {} is {} and tensor {} is {}, but Strait runs them as one matrix; use a file "
        "that gives both one type",
        quote(first.name), first.file->name(), first.type().name, quote(last.name),
        last.type().name);
  }
  const BlockType& type = (a.bits >= b.bits ? first : last).type();
  View view;
  view.info_ = {.dtype = type.dtype, .shape = std::move(shape), .format = type.format};
  view.parts_ = std::move(parts);
  view.rows_ = std::move(rows);
  return view;
}

View View::small(std::vector<int64_t> shape, const Tensor& tensor, RowMap elements,
                 Transform transform) {
  View view = matrix({}, {Part{&tensor}}, std::move(elements));
  view.info_ = {.dtype = DType::kF32, .shape = std::move(shape)};
  view.is_small_ = true;
  view.transform_ = transform;
  return view;
}

int64_t View::row_bytes() const {
  const int columns = is_small_ ? 1 : static_cast<int>(info_.shape.back());
  return info_.format == Format::kFloat ? int64_t{columns} * size_of(info_.dtype)
                                        : CodedRow::bytes(layout_of(info_.format), columns);
}

void View::read(int64_t offset, std::span<std::byte> target) const {
  int64_t rows = 1;
  for (const int64_t length : info_.shape) rows *= length;
  if (!is_small_) rows /= info_.shape.back();
  const int64_t bytes = row_bytes();
  const int64_t end = offset + std::ssize(target);
  if (offset < 0 || offset % bytes != 0 || end % bytes != 0 || end / bytes > rows) {
    throw std::out_of_range("a read is not of whole rows of tensor " + parts_[0].tensor->name);
  }
  if (is_small_) return read_small(offset / bytes, target);

  // Rows that follow each other in the file are read together.
  const int64_t most = std::max<int64_t>(kChunkBytes / bytes, 1);
  for (int64_t row = offset / bytes; row < end / bytes;) {
    const Place first = rows_(row);
    int64_t count = 1;
    for (; count < most && row + count < end / bytes; ++count) {
      const Place next = rows_(row + count);
      if (next.part != first.part || next.row != first.row + count) break;
    }
    decode(first, count, target.data() + (row * bytes - offset));
    row += count;
  }
}

std::unique_ptr<const MappedRows> View::map() const {
  const auto& [tensor, scales] = parts_[0];
  const BlockType& type = tensor->type();
  return map_rows(*tensor->file, tensor->offset, info_.shape[0], type.row_bytes(info_.shape[1]),
                  type.decode ? block_rows(type, scales[0]) : float_rows(type.dtype));
}

void View::read_small(int64_t first, std::span<std::byte> target) const {
  const Tensor& tensor = *parts_[0].tensor;
  const std::vector<float> stored = tensor.floats();
  for (size_t at = 0; at < target.size(); at += sizeof(float), ++first) {
    float value = stored[rows_(first).row];
    if (transform_ != nullptr) value = transform_(tensor, value);
    std::memcpy(&target[at], &value, sizeof(value));
  }
}

void View::decode(Place first, int64_t count, std::byte* target) const {
  const auto& [tensor, scales] = parts_[first.part];
  const BlockType& type = tensor->type();
  const auto columns = static_cast<int>(info_.shape.back());
  const int64_t stored_bytes = type.row_bytes(columns);
  const int64_t offset = tensor->offset + first.row * stored_bytes;
  const auto size = static_cast<size_t>(count * stored_bytes);
  if (type.format == Format::kFloat) return tensor->file->read(offset, {target, size});

  const auto blocks = std::make_unique_for_overwrite<std::byte[]>(size);
  tensor->file->read(offset, {blocks.get(), size});
  const Layout layout = layout_of(info_.format);
  const int widening = layout.zero - layout_of(type.format).zero;
  const int64_t rows_a_scale = tensor->size() / columns / std::ssize(scales);
  const int64_t coded_bytes = row_bytes();
  for (int64_t i = 0; i < count; ++i) {
    const CodedRow row(layout, columns, target + i * coded_bytes);
    type.decode(&blocks[i * stored_bytes], columns / type.weights, row);
    if (layout.row_scale) *row.row_scale = scales[(first.row + i) / rows_a_scale];
    if (widening == 0) continue;
    for (uint8_t& code : std::span(row.codes, columns)) code += widening;
  }
}

}  // namespace strait::gguf
