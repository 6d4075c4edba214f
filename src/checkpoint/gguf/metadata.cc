#include "checkpoint/gguf/metadata.h"

#include <array>
#include <type_traits>

#include "base/quote.h"

namespace strait::gguf {
namespace {

constexpr uint64_t kMaxKeys = 1 << 16;
constexpr uint64_t kMaxListLength = 1 << 21;

constexpr uint32_t kString = 8;
constexpr uint32_t kArray = 9;

struct NumberType {
  int bytes = 0;
  double (*read)(Cursor&) = nullptr;
  bool is_integer = false;
};

template <class Number>
constexpr NumberType kNumber{
    sizeof(Number), [](Cursor& cursor) { return static_cast<double>(cursor.number<Number>()); },
    std::is_integral_v<Number>};

// By type id, with gaps for strings and arrays. The eighth is bool.
constexpr std::array kNumberTypes = {
    kNumber<uint8_t>,  kNumber<int8_t>,  kNumber<uint16_t>, kNumber<int16_t>, kNumber<uint32_t>,
    kNumber<int32_t>,  kNumber<float>,   kNumber<uint8_t>,  NumberType{},     NumberType{},
    kNumber<uint64_t>, kNumber<int64_t>, kNumber<double>};

std::string subject(const std::string& key) { return "key " + quote(key); }

}  // namespace

Metadata::Metadata(const InputFile& file, Cursor& cursor, uint64_t count) : file_(file) {
  if (count > kMaxKeys) {
    cursor.reject(fmt::format("counts {} keys, over the limit of {}", count, kMaxKeys));
  }
  for (uint64_t index = 0; index < count; ++index) {
    cursor.set_subject(fmt::format("the name of key {} of {}", index + 1, count));
    std::string key = cursor.text();
    cursor.set_subject(subject(key));
    Value value{cursor.number<uint32_t>(), 1, 0};
    if (value.type == kArray) {
      value.type = cursor.number<uint32_t>();
      value.count = cursor.number<uint64_t>();
    }
    if (value.type == kArray) cursor.reject("is an array of arrays");
    if (value.type >= kNumberTypes.size()) {
      cursor.reject(fmt::format("has the unknown type {}", value.type));
    }
    value.offset = cursor.position();
    if (value.type == kString) {
      cursor.require(value.count, sizeof(uint64_t));
      for (uint64_t i = 0; i < value.count; ++i) cursor.skip(cursor.number<uint64_t>(), 1);
    } else {
      cursor.skip(value.count, kNumberTypes[value.type].bytes);
    }
    if (!values_.emplace(std::move(key), value).second) cursor.reject("is there twice");
  }
}

void Metadata::reject(const std::string& key, std::string_view cause) const {
  fail_damaged(file_, subject(key), cause);
}

template <class Item, class Read>
std::vector<Item> Metadata::list(const std::string& key, bool of_texts, Read read) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return {};
  const Value& value = found->second;
  if ((value.type == kString) != of_texts) reject(key, of_texts ? "is no text" : "is no number");
  if (value.count > kMaxListLength) {
    reject(key, fmt::format("has {} items, over the limit of {}", value.count, kMaxListLength));
  }
  Cursor cursor(file_, value.offset, subject(key));
  std::vector<Item> items(value.count);
  for (Item& item : items) item = read(cursor, kNumberTypes[value.type]);
  return items;
}

std::vector<std::string> Metadata::texts(const std::string& key) const {
  return list<std::string>(key, true, [](Cursor& cursor, NumberType) { return cursor.text(); });
}

std::vector<int> Metadata::integers(const std::string& key, int low, int high) const {
  return list<int>(key, false, [&](Cursor& cursor, NumberType type) {
    const double value = type.read(cursor);
    if (!(value >= low && value <= high) || value != static_cast<int>(value)) {
      reject(key, fmt::format("is {} but must be a whole number from {} to {}", value, low, high));
    }
    return static_cast<int>(value);
  });
}

std::vector<int64_t> Metadata::wide_integers(const std::string& key) const {
  return list<int64_t>(key, false, [&](Cursor& cursor, NumberType type) {
    if (!type.is_integer) reject(key, "holds floats, but must be exact integers");
    return type.bytes == sizeof(int64_t) ? cursor.number<int64_t>()
                                         : static_cast<int64_t>(type.read(cursor));
  });
}

bool Metadata::has_one(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return false;
  if (found->second.count != 1) reject(key, "is a list but must be a single value");
  return true;
}

std::optional<int> Metadata::integer(const std::string& key, int low, int high) const {
  return has_one(key) ? std::optional(integers(key, low, high)[0]) : std::nullopt;
}

std::optional<bool> Metadata::flag(const std::string& key) const {
  const std::optional<int> value = integer(key, 0, 1);
  return value ? std::optional(*value == 1) : std::nullopt;
}

std::optional<double> Metadata::number(const std::string& key, double low, double high) const {
  if (!has_one(key)) return std::nullopt;
  const double value = list<double>(
      key, false, [](Cursor& cursor, NumberType type) { return type.read(cursor); })[0];
  if (!(value >= low && value <= high)) {
    reject(key, fmt::format("is {:g} but must be from {} to {}", value, low, high));
  }
  return value;
}

std::optional<std::string> Metadata::text(const std::string& key) const {
  return has_one(key) ? std::optional(texts(key)[0]) : std::nullopt;
}

}  // namespace strait::gguf
