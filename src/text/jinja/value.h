#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/marked_text.h"

namespace strait::jinja {

inline constexpr size_t kMaxTextBytes = size_t{32} << 20;

class Value;
class Dict;
struct Node;
using List = std::vector<Value>;

// A Python value. Copies are cheap, and only a namespace is ever seen to change.
class Value {
 public:
  enum class Kind : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInt,
    kFloat,
    kString,
    kList,
    kTuple,
    kDict,
    kNamespace,
    kBuiltin,
    kMacro
  };

  Value() = default;
  static Value none();
  static Value of_bool(bool value);
  static Value of_int(int64_t value);
  static Value of_float(double value);
  static Value of_text(MarkedText text);
  static Value of_string(std::string_view text, Origin origin = Origin::kTemplate);
  static Value of_list(List items, Kind kind = Kind::kList);
  static Value of_dict(Dict entries);
  static Value of_namespace(Dict entries);
  static Value of_builtin(std::string_view name);
  static Value of_macro(const Node& definition);

  Kind kind() const { return kind_; }
  bool is_defined() const { return kind_ != Kind::kUndefined; }
  bool is_none() const { return kind_ == Kind::kNone; }
  bool is_string() const { return kind_ == Kind::kString; }
  bool is_dict() const { return kind_ == Kind::kDict; }
  bool is_list() const { return kind_ == Kind::kList || kind_ == Kind::kTuple; }
  bool is_integral() const { return kind_ == Kind::kInt || kind_ == Kind::kBool; }
  bool is_number() const { return is_integral() || kind_ == Kind::kFloat; }
  bool is_iterable() const { return !is_defined() || is_string() || is_list() || is_dict(); }
  bool truthy() const;
  std::string_view type_name() const;
  // Bytes of text, and 32 for each item, at any depth. What is shared counts each time, as it does
  // when it is printed or compared.
  size_t weight() const { return weight_; }

  // Each fails on a value of another kind.
  int64_t integer() const;
  double number() const;
  // Of a builtin, its name.
  const MarkedText& text() const {
    require(is_string() || kind_ == Kind::kBuiltin, "a string");
    return *static_cast<const MarkedText*>(object_.get());
  }
  const std::string& str() const { return text().str(); }
  const List& list() const;
  const Dict& dict() const;  // of a namespace too
  const Node& macro() const;
  void set_attribute(std::string_view name, Value value) const;

  // Appends to a string that no other value shares. Otherwise false, and nothing changes.
  bool extend(const Value& more);

  // As a list: the characters of a string, the keys of a dict, nothing of an undefined value.
  Value iterate() const;

  bool operator==(const Value& other) const;

 private:
  explicit Value(Kind kind, std::shared_ptr<void> object = nullptr);
  void require(bool condition, const char* expected) const {
    if (!condition) fail_for_kind(expected);
  }
  [[noreturn]] void fail_for_kind(const char* expected) const;
  void nest(const Value& inner);

  Kind kind_ = Kind::kUndefined;
  uint8_t depth_ = 0;
  uint32_t weight_ = 0;
  union {
    int64_t integer_ = 0;
    double float_;
    const Node* macro_;
  };
  std::shared_ptr<void> object_;
};

// Keeps its keys in the order in which they came.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  Dict() = default;
  // The keys are few and distinct, and as many as the values, which are moved from.
  Dict(const List& keys, std::span<Value> values);

  const std::vector<Entry>& entries() const { return entries_; }
  // Null if the key is absent.
  const Value* find(const Value& key) const { return value_at(position(key)); }
  // Undefined if the key is absent.
  Value get(const Value& key) const;
  Value get(std::string_view key) const;
  bool contains(const Value& key) const { return find(key) != nullptr; }
  void set(Value key, Value value);
  void set(std::string_view key, Value value);
  // (key, value) tuples.
  List items() const;

 private:
  size_t position(const Value& key) const;
  size_t position(std::string_view key) const;
  const Value* value_at(size_t at) const {
    return at < entries_.size() ? &entries_[at].second : nullptr;
  }

  std::vector<Entry> entries_;
  std::unordered_map<std::string, size_t> index_;  // of the string keys after the first few
};

struct Arguments {
  List positional;
  Dict named;

  // A parameter given either way; undefined if it was not.
  Value get(size_t index, std::string_view name) const;
};

void check_text_size(size_t bytes);
void check_item_count(size_t count);
void check_weight(size_t weight);

}  // namespace strait::jinja
