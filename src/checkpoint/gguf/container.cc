#include "checkpoint/gguf/container.h"

#include <bit>

#include "base/quote.h"
#include "checkpoint/gguf/split_name.h"

namespace strait::gguf {
namespace {

constexpr std::string_view kMagic = "GGUF";
constexpr uint64_t kMaxTensors = 1 << 16;
constexpr uint32_t kMaxRank = 4;
constexpr uint64_t kMaxTensorSize = uint64_t{1} << 48;

bool has_magic(const InputFile& file) {
  return file.size() >= std::ssize(kMagic) && file.read_text(0, kMagic.size()) == kMagic;
}

void check_version(const InputFile& file, uint32_t version) {
  if (version == 2 || version == 3) return;  // they differ only in that 3 may be big-endian
  if (version == 3 << 24) fail("{} is big-endian; use a little-endian GGUF file", file.name());
  fail("{} has GGUF version {}; use a file of version 2 or 3", file.name(), version);
}

// Its offset still counts from the start of the data.
Tensor read_record(const InputFile& file, Cursor& cursor) {
  Tensor tensor{.name = cursor.text(), .file = &file};
  cursor.set_subject("tensor " + quote(tensor.name));
  const auto rank = cursor.number<uint32_t>();
  if (rank > kMaxRank) cursor.reject(fmt::format("has {} axes, more than {}", rank, kMaxRank));
  tensor.shape.resize(rank);
  uint64_t size = 1;
  for (uint32_t axis = rank; axis-- > 0;) {
    const auto length = cursor.number<uint64_t>();
    if (length == 0) cursor.reject("has an axis of length 0");
    if (length > kMaxTensorSize / size) cursor.reject("has a shape whose size overflows");
    size *= length;
    tensor.shape[axis] = static_cast<int64_t>(length);
  }
  tensor.type_id = cursor.number<uint32_t>();
  const auto offset = cursor.number<uint64_t>();
  if (offset > static_cast<uint64_t>(file.size())) cursor.reject("starts past the end of the file");
  tensor.offset = static_cast<int64_t>(offset);
  return tensor;
}

// A type that Strait does not read counts as empty: it is an error only if the model needs it.
int64_t stored_bytes(const Tensor& tensor) {
  const BlockType* type = find_block_type(tensor.type_id);
  if (type == nullptr || !type->supported()) return 0;
  if (tensor.columns() % type->weights != 0) {
    tensor.reject(fmt::format("has rows of {}, which are not whole {} blocks of {}",
                              tensor.columns(), type->name, type->weights));
  }
  return type->row_bytes(tensor.size());
}

void check_places(const std::multimap<int64_t, const Tensor*>& by_offset) {
  const Tensor* previous = nullptr;
  int64_t end = 0;
  for (const auto& [offset, tensor] : by_offset) {
    if (offset < end) tensor->reject("overlaps tensor " + quote(previous->name));
    end = offset + stored_bytes(*tensor);
    if (end > tensor->file->size()) tensor->reject("passes the end of the file");
    previous = tensor;
  }
}

}  // namespace

int64_t Tensor::size() const {
  int64_t size = 1;
  for (const int64_t length : shape) size *= length;
  return size;
}

const BlockType& Tensor::type() const {
  const BlockType* type = find_block_type(type_id);
  if (type != nullptr && type->supported()) return *type;
  fail(
      "tensor {} in {} has the type {}, which Strait does not support; use a file with other "
      "types, "
      "such as Q4_K_M, IQ4_XS or Q8_0",
      quote(name), file->name(),
      type ? std::string(type->name) : fmt::format("number {}", type_id));
}

std::vector<float> Tensor::floats() const {
  const BlockType& stored = type();
  std::vector<std::byte> bytes(stored.row_bytes(size()));
  file->read(offset, bytes);
  std::vector<float> values(size());
  if (stored.format == Format::kFloat) {
    to_floats(stored.dtype, bytes.data(), values);
    return values;
  }
  const Layout layout = layout_of(stored.format);
  const auto count = static_cast<int>(size());
  std::vector<std::byte> memory(CodedRow::bytes(layout, count));
  const CodedRow row(layout, count, memory.data());
  if (layout.row_scale) *row.row_scale = 1;
  stored.decode(bytes.data(), count / stored.weights, row);
  dequantise(stored.format, memory.data(), values);
  return values;
}

void Tensor::reject(std::string_view cause) const {
  fail_damaged(*file, "tensor " + quote(name), cause);
}

Container::Container(const std::filesystem::path& path) {
  const std::optional<SplitName> split = SplitName::parse(path.string());
  keys_.emplace(add_file(split ? split->part(0) : path.string()));
  // A file that was merged from its parts counts 0.
  const int count = std::max(keys_->integer("split.count", 0, INT32_MAX).value_or(1), 1);
  if (count != (split ? split->count : 1)) {
    fail("{} is one of {} files, but its name does not end as in {}; restore the files' names",
         keys_->file_name(), count, SplitName{"NAME", count}.part(0));
  }
  if (count == 1) return;

  for (int index = 0; index < count; ++index) {
    const Metadata part = index == 0 ? *keys_ : add_file(split->part(index));
    if (part.integer("split.no", 0, INT32_MAX) != index) {
      part.reject("split.no", fmt::format("must be {}, as the file's name says", index));
    }
  }
  const auto promised = keys_->integer("split.tensors.count", 0, INT32_MAX);
  if (promised && *promised != std::ssize(tensors_)) {
    keys_->reject("split.tensors.count",
                  fmt::format("is {}, but the files hold {} tensors", *promised, tensors_.size()));
  }
}

Metadata Container::add_file(const std::string& path) {
  const InputFile& file = *files_.emplace_back(std::make_unique<InputFile>(path));
  if (!has_magic(file)) fail("{} is not a GGUF file; download it again", file.name());
  Cursor cursor(file, kMagic.size(), "the header");
  check_version(file, cursor.number<uint32_t>());
  const auto count = cursor.number<uint64_t>();
  if (count > kMaxTensors - tensors_.size()) {
    cursor.reject(fmt::format("counts {} tensors, over the limit of {}", count, kMaxTensors));
  }
  Metadata keys(file, cursor, cursor.number<uint64_t>());
  const int64_t alignment = keys.integer("general.alignment", 1, 1 << 30).value_or(32);
  if (!std::has_single_bit<uint64_t>(alignment)) {
    keys.reject("general.alignment", "is not a power of two");
  }

  std::vector<Tensor*> added;
  for (uint64_t index = 0; index < count; ++index) {
    cursor.set_subject(fmt::format("the name of tensor {} of {}", index + 1, count));
    const Tensor tensor = read_record(file, cursor);
    if (tensor.offset % alignment != 0) {
      tensor.reject(fmt::format("does not start at a multiple of {} bytes", alignment));
    }
    const auto [entry, is_new] = tensors_.emplace(tensor.name, tensor);
    if (!is_new) tensor.reject("is stored twice");
    added.push_back(&entry->second);
  }
  std::multimap<int64_t, const Tensor*> by_offset;
  for (Tensor* tensor : added) {
    tensor->offset += round_up(cursor.position(), alignment);
    by_offset.emplace(tensor->offset, tensor);
  }
  check_places(by_offset);
  return keys;
}

const Tensor* Container::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& Container::at(const std::string& name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) fail_damaged(*files_[0], "tensor " + quote(name), "is missing");
  return *tensor;
}

bool is_gguf(const std::filesystem::path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) return false;
  return path.extension() == ".gguf" ||
         (std::filesystem::is_regular_file(path, ignored) && has_magic(InputFile(path)));
}

}  // namespace strait::gguf
