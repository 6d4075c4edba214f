#include <map>

#include "base/coded_row.h"
#include "base/error.h"
#include "checkpoint/gguf/config.h"
#include "checkpoint/gguf/tensors.h"
#include "checkpoint/gguf/tokenizer.h"
#include "checkpoint/quantised/checkpoint.h"
#include "checkpoint/quantised/recipe.h"
#include "engine/sizing.h"
#include "fuzz/targets.h"
#include "text/tokenizer.h"
#include "text/tools.h"

namespace strait::fuzz {
namespace {

constexpr size_t kMostDataBytes = 256 << 10;

// The first row and the last, as a back end would ask for them.
void read_rows_of(const TensorSource& source, const std::string& name) {
  const TensorInfo* info = source.find(name);
  if (info == nullptr || info->shape.empty() || info->dtype == DType::kFP8) return;
  int64_t elements = 1;
  for (const int64_t length : info->shape) elements *= length;
  if (elements == 0) return;

  const int64_t columns = info->shape.back();
  const bool coded = info->format != Format::kFloat;
  std::vector<std::byte> row(coded ? CodedRow::bytes(layout_of(info->format), columns)
                                   : columns * size_of(info->dtype));
  std::vector<float> values(columns);
  for (const int64_t index : {int64_t{0}, elements / columns - 1}) {
    source.read(name, index * std::ssize(row), row);
    if (coded) dequantise(info->format, row.data(), values);
  }
  if (info->column_order == 0) return;
  std::vector<int32_t> order(columns);
  source.read(name + kColumnOrderSuffix, 0, std::as_writable_bytes(std::span(order)));
  for (const int32_t column : order) {
    require(column >= 0 && column < columns, "a column's place is within its row");
  }
}

void read_each_tensor(const TensorSource& source) {
  for (const std::string& name : source.names()) read_rows_of(source, name);
}

// A mutation seldom changes a shape and the offsets after it in step, so they are set here.
std::string lay_out(Json header, std::string_view pattern) {
  const std::map<std::string, int> widths{{"U8", 1},  {"F8_E4M3", 1}, {"F16", 2}, {"BF16", 2},
                                          {"F32", 4}, {"I32", 4},     {"I64", 8}};
  size_t end = 0;
  for (Json& entry : header) {
    const auto width = widths.find(entry.at("dtype").get<std::string>());
    double bytes = width == widths.end() ? 1 : width->second;
    for (const Json& length : entry.at("shape")) bytes *= length.get<double>();
    if (!(bytes >= 0 && end + bytes <= kMostDataBytes)) fail("the tensors are too large to write");
    entry["data_offsets"] = {end, end + static_cast<size_t>(bytes)};
    end += static_cast<size_t>(bytes);
  }
  std::string data;
  while (data.size() < end && !pattern.empty()) data += pattern;
  data.resize(end);
  const std::string text = header.dump();
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text + data;
}

void open_gguf() {
  const auto file = std::make_shared<const gguf::Container>("input.gguf");
  gguf::read_generation_config(file->keys());
  if (file->keys().contains("tokenizer.ggml.tokens")) {
    gguf::read_chat_template(file->keys());
    gguf::read_named_tokens(file->keys());
    const Tokenizer tokenizer(gguf::read_tokenizer_spec(file->keys()));
    require(is_utf8(tokenizer.decode(tokenizer.encode("<s>abab é"))), "decoded text is UTF-8");
    return;
  }
  // A model with rows as long as the largest blocks would be too large for a seed.
  if (file->find("blocks.0") != nullptr) {
    for (const auto& entry : file->tensors()) entry.second.floats();
    return;
  }
  const ModelConfig config = gguf::read_config(*file);
  const std::unique_ptr<TensorSource> tensors = gguf::open_tensors(file, config);
  record_plan(config, tensors.get(), {});
  read_each_tensor(*tensors);
}

}  // namespace

void safetensors_file(std::string_view input) {
  write_file("input.safetensors", input);
  read_each_tensor(*open_checkpoint("input.safetensors", {}));
}

void quantised_modules(std::string_view input) {
  write_file("config.json", take_part(input));
  const ModelConfig config = read_config("config.json");
  if (config.recipe) {
    for (const char* name : {"lm_head.weight", "model.layers.1.mlp.down_proj.weight"}) {
      config.recipe->apply(name, {DType::kBF16, {8, 256}});
    }
  }
  try {
    const Json header = Json::parse(take_part(input));
    write_file("input.safetensors", lay_out(header, input));
  } catch (const Json::exception& error) {
    fail("the header cannot be laid out: {}", error.what());
  }
  read_each_tensor(*open_checkpoint("input.safetensors", config));
}

// Seeds are only headers, so that mutations fall where they matter. In every float type the filler
// is finite and negative, as ssm_a must be.
void gguf_file(std::string_view input) {
  write_file("input.gguf", input);
  try {
    open_gguf();
  } catch (const Error&) {
    write_file("input.gguf", std::string(input).append(kMostDataBytes, '\xB8'));
    open_gguf();
  }
}

}  // namespace strait::fuzz
