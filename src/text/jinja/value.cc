#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "text/jinja/work.h"
#include "text/unicode.h"

namespace strait::jinja {
namespace {

constexpr size_t kMaxItems = size_t{1} << 20;
constexpr size_t kMaxWeight = size_t{128} << 20;
constexpr uint32_t kItemWeight = 32;
constexpr int kMaxValueDepth = 128;
// Nearly every dict is this small, and quicker to scan than to hash.
constexpr size_t kUnindexedEntries = 32;
constexpr size_t kFirstCapacity = 4;

}  // namespace

void check_text_size(size_t bytes) {
  if (bytes > kMaxTextBytes) fail("the text passes the limit of {} MiB", kMaxTextBytes >> 20);
}

void check_item_count(size_t count) {
  if (count > kMaxItems) fail("a list passes the limit of {} items", kMaxItems);
}

void check_weight(size_t weight) {
  if (weight > kMaxWeight) fail("a list or dict passes the limit of {} MiB", kMaxWeight >> 20);
}

Value::Value(Kind kind, std::shared_ptr<void> object) : kind_(kind), object_(std::move(object)) {}

Value Value::none() { return Value(Kind::kNone); }

Value Value::of_bool(bool value) {
  Value result(Kind::kBool);
  result.integer_ = value;
  return result;
}

Value Value::of_int(int64_t value) {
  Value result(Kind::kInt);
  result.integer_ = value;
  return result;
}

Value Value::of_float(double value) {
  Value result(Kind::kFloat);
  result.float_ = value;
  return result;
}

Value Value::of_text(MarkedText text) {
  check_text_size(text.size());
  Value result(Kind::kString, std::make_shared<MarkedText>(std::move(text)));
  result.weight_ = result.text().size();
  return result;
}

Value Value::of_string(std::string_view text, Origin origin) {
  return of_text(MarkedText(std::string(text), origin));
}

Value Value::of_list(List items, Kind kind) {
  check_item_count(items.size());
  Value result(kind, std::make_shared<List>(std::move(items)));
  for (const Value& item : result.list()) result.nest(item);
  return result;
}

Value Value::of_dict(Dict entries) {
  Value result(Kind::kDict, std::make_shared<Dict>(std::move(entries)));
  for (const auto& [key, value] : result.dict().entries()) {
    result.nest(key);
    result.nest(value);
  }
  return result;
}

Value Value::of_namespace(Dict entries) {
  Value result = of_dict(std::move(entries));
  result.kind_ = Kind::kNamespace;
  return result;
}

Value Value::of_builtin(std::string_view name) {
  Value result = of_string(name);
  result.kind_ = Kind::kBuiltin;
  return result;
}

Value Value::of_macro(const Node& definition) {
  Value result(Kind::kMacro);
  result.macro_ = &definition;
  return result;
}

void Value::nest(const Value& inner) {
  // Otherwise a value could come to hold itself.
  if (inner.kind_ == Kind::kNamespace) fail("a namespace cannot be put inside another value");
  if (inner.depth_ >= kMaxValueDepth) fail("values nest deeper than {} levels", kMaxValueDepth);
  depth_ = std::max<uint8_t>(depth_, inner.depth_ + 1);
  weight_ += inner.weight_ + kItemWeight;
  check_weight(weight_);
}

bool Value::truthy() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !str().empty();
  if (is_list()) return !list().empty();
  if (is_dict()) return !dict().entries().empty();
  return is_defined() && !is_none();
}

std::string_view Value::type_name() const {
  static constexpr std::array kNames{
      "an undefined value", "none",   "a boolean", "an integer", "a float",
      "a string",           "a list", "a tuple",   "a dict",     "a namespace",
      "a function",         "a macro"};
  return kNames[static_cast<size_t>(kind_)];
}

void Value::fail_for_kind(const char* expected) const {
  fail("expected {}, not {}", expected, type_name());
}

int64_t Value::integer() const {
  require(is_integral(), "an integer");
  return integer_;
}

double Value::number() const {
  require(is_number(), "a number");
  return is_integral() ? static_cast<double>(integer_) : float_;
}

const List& Value::list() const {
  require(is_list(), "a list");
  return *static_cast<const List*>(object_.get());
}

const Dict& Value::dict() const {
  require(is_dict() || kind_ == Kind::kNamespace, "a dict");
  return *static_cast<const Dict*>(object_.get());
}

const Node& Value::macro() const {
  require(kind_ == Kind::kMacro, "something to call");
  return *macro_;
}

void Value::set_attribute(std::string_view name, Value value) const {
  require(kind_ == Kind::kNamespace, "a namespace");
  Value().nest(value);
  static_cast<Dict*>(object_.get())->set(name, std::move(value));
}

bool Value::extend(const Value& more) {
  if (!is_string() || !more.is_string() || object_.use_count() != 1) return false;
  check_text_size(weight() + more.weight());
  static_cast<MarkedText*>(object_.get())->append(more.text());
  weight_ += more.weight_;
  return true;
}

Value Value::iterate() const {
  require(is_iterable(), "something to loop over");
  if (is_list()) return *this;
  List items;
  if (is_dict()) {
    for (const auto& entry : dict().entries()) items.push_back(entry.first);
  } else if (is_string()) {
    for (size_t at = 0; at < text().size(); at += items.back().text().size()) {
      items.push_back(of_text(text().substr(at, code_point_at(str(), at).length)));
      check_item_count(items.size());
    }
  }
  return of_list(std::move(items));
}

bool Value::operator==(const Value& other) const {
  if (is_integral() && other.is_integral()) return integer_ == other.integer_;
  if (is_number() && other.is_number()) return number() == other.number();
  if (kind_ != other.kind_) return false;
  if (kind_ == Kind::kMacro) return macro_ == other.macro_;
  if (object_ == other.object_) return true;
  if (is_string()) return str() == other.str();
  if (is_list()) return list() == other.list();
  return is_dict() && dict().entries().size() == other.dict().entries().size() &&
         std::ranges::all_of(dict().entries(), [&](const Dict::Entry& entry) {
           return other.dict().get(entry.first) == entry.second;
         });
}

Dict::Dict(const List& keys, std::span<Value> values) {
  entries_.reserve(keys.size());
  for (size_t at = 0; at < keys.size(); ++at)
    entries_.emplace_back(keys[at], std::move(values[at]));
}

size_t Dict::position(const Value& key) const {
  if (key.is_string()) return position(key.str());
  charge_work(entries_.size() * (kItemWeight + key.weight()));
  return std::ranges::find(entries_, key, &Entry::first) - entries_.begin();
}

size_t Dict::position(std::string_view key) const {
  const size_t size = entries_.size();
  const size_t scanned = std::min(size, kUnindexedEntries);
  for (size_t at = 0; at < scanned; ++at) {
    // A string's weight is its length, which rules out most keys without reading them.
    const Value& other = entries_[at].first;
    if (other.weight() == key.size() && other.is_string() && other.str() == key) return at;
  }
  if (scanned == size) return size;
  const auto found = index_.find(std::string(key));
  return found == index_.end() ? size : found->second;
}

Value Dict::get(const Value& key) const {
  const Value* value = find(key);
  return value ? *value : Value();
}

Value Dict::get(std::string_view key) const {
  const Value* value = value_at(position(key));
  return value ? *value : Value();
}

void Dict::set(Value key, Value value) {
  const size_t at = position(key);
  if (at == entries_.size()) {
    if (at == 0) entries_.reserve(kFirstCapacity);
    if (at >= kUnindexedEntries && key.is_string()) index_[key.str()] = at;
    entries_.emplace_back(std::move(key), Value());
  }
  entries_[at].second = std::move(value);
}

void Dict::set(std::string_view key, Value value) {
  if (const size_t at = position(key); at < entries_.size()) {
    entries_[at].second = std::move(value);
  } else {
    set(Value::of_string(key), std::move(value));
  }
}

List Dict::items() const {
  List pairs;
  pairs.reserve(entries_.size());
  for (const auto& [key, value] : entries_) {
    pairs.push_back(Value::of_list({key, value}, Value::Kind::kTuple));
  }
  return pairs;
}

Value Arguments::get(size_t index, std::string_view name) const {
  return index < positional.size() ? positional[index] : named.get(name);
}

}  // namespace strait::jinja
