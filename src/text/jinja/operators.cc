#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "base/error.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace strait::jinja {
namespace {

bool less(const Value& left, const Value& right) {
  if (left.is_integral() && right.is_integral()) return left.integer() < right.integer();
  if (left.is_number() && right.is_number()) return left.number() < right.number();
  if (left.is_string() && right.is_string()) return left.str() < right.str();
  if (!left.is_list() || !right.is_list())
    fail("cannot order {} and {}", left.type_name(), right.type_name());
  const auto [a, b] = std::ranges::mismatch(left.list(), right.list());
  return b != right.list().end() && (a == left.list().end() || less(*a, *b));
}

bool contains(const Value& container, const Value& item) {
  if (container.is_string()) {
    // Unlike find, it takes linear time.
    const std::string& text = container.str();
    return memmem(text.data(), text.size(), item.str().data(), item.str().size()) != nullptr;
  }
  if (container.is_dict()) return container.dict().contains(item);
  const Value items = container.iterate();
  return std::ranges::find(items.list(), item) != items.list().end();
}

Value concatenate(const Value& left, const Value& right) {
  if (left.is_list()) {
    List items = left.list();
    items.insert(items.end(), right.list().begin(), right.list().end());
    return Value::of_list(std::move(items), left.kind());
  }
  MarkedText text;
  text.reserve(left.weight() + right.weight());
  text.append(left.text());
  text.append(right.text());
  return Value::of_text(std::move(text));
}

Value repeat(const Value& sequence, int64_t count) {
  // By doubling, so that a huge count meets the size limit in a few steps.
  if (count <= 0)
    return sequence.is_list() ? Value::of_list({}, sequence.kind()) : Value::of_string("");
  const Value half = repeat(sequence, count / 2);
  const Value doubled = concatenate(half, half);
  return count % 2 == 0 ? doubled : concatenate(doubled, sequence);
}

int64_t integer_arithmetic(std::string_view symbol, int64_t a, int64_t b) {
  __int128 result = a;
  if (symbol == "+") result += b;
  if (symbol == "-") result -= b;
  if (symbol == "*") result *= b;
  if (symbol == "//" || symbol == "%") {
    const __int128 remainder = (result % b + b) % b;  // with the sign of b
    result = symbol == "%" ? remainder : (result - remainder) / b;
  }
  if (result != static_cast<int64_t>(result)) fail("an integer passes 64 bits");
  return static_cast<int64_t>(result);
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent == 0) return 1;
  const int64_t root = integer_power(base, exponent / 2);
  return integer_arithmetic("*", integer_arithmetic("*", root, root), exponent % 2 ? base : 1);
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (symbol == "/" || symbol == "//" || symbol == "%")) fail("division by zero");
  if (left.is_integral() && right.is_integral() && symbol != "/") {
    if (symbol != "**")
      return Value::of_int(integer_arithmetic(symbol, left.integer(), right.integer()));
    if (b >= 0) return Value::of_int(integer_power(left.integer(), right.integer()));
  }
  if (symbol == "+") return Value::of_float(a + b);
  if (symbol == "-") return Value::of_float(a - b);
  if (symbol == "*") return Value::of_float(a * b);
  if (symbol == "/") return Value::of_float(a / b);
  if (symbol == "**") return Value::of_float(std::pow(a, b));
  double remainder = std::fmod(a, b);
  if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
  return Value::of_float(symbol == "%" ? remainder : std::round((a - remainder) / b));
}

int64_t length_of(const Value& sequence) {
  return static_cast<int64_t>(sequence.is_string() ? character_count(sequence.str())
                                                   : sequence.list().size());
}

Value substring(const MarkedText& text, int64_t first, int64_t count) {
  const size_t begin = byte_offset(text.str(), first);
  return Value::of_text(
      text.substr(begin, byte_offset(std::string_view(text.str()).substr(begin), count)));
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==") return Value::of_bool(left == right);
  if (symbol == "!=") return Value::of_bool(left != right);
  if (symbol == "<") return Value::of_bool(less(left, right));
  if (symbol == ">") return Value::of_bool(less(right, left));
  if (symbol == "<=") return Value::of_bool(less(left, right) || left == right);
  if (symbol == ">=") return Value::of_bool(less(right, left) || left == right);
  if (symbol == "in") return Value::of_bool(contains(right, left));
  if (symbol == "~") return concatenate(to_string(left), to_string(right));
  if (left.is_number() && right.is_number()) return arithmetic(symbol, left, right);
  const bool is_sequence = left.is_string() || left.is_list();
  if (symbol == "+" && is_sequence && left.kind() == right.kind()) return concatenate(left, right);
  if (symbol == "*" && is_sequence) return repeat(left, right.integer());
  if (symbol == "*" && left.is_integral()) return repeat(right, left.integer());
  fail("cannot apply {} to {} and {}", symbol, left.type_name(), right.type_name());
}

Value get_item(const Value& object, const Value& key) {
  if (!object.is_defined()) fail("cannot read {:?} of an undefined value", to_string(key).str());
  if (object.is_dict() || object.kind() == Value::Kind::kNamespace) return object.dict().get(key);
  if (!key.is_integral() || !(object.is_string() || object.is_list())) return {};
  const int64_t length = length_of(object);
  const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return {};
  return object.is_string() ? substring(object.text(), index, 1) : object.list()[index];
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step) {
  const int64_t length = length_of(object);
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) fail("a slice's step cannot be zero");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto resolve = [&](const Value& bound, int64_t absent) {
    if (bound.is_none()) return absent;
    return std::clamp(bound.integer() + (bound.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  if (object.is_string() && stride == 1)
    return substring(object.text(), first, std::max<int64_t>(end - first, 0));

  const Value all = object.iterate();
  List items;
  for (int64_t at = first; stride > 0 ? at < end : at > end; at += stride)
    items.push_back(all.list()[at]);
  const Value part = Value::of_list(std::move(items), all.kind());
  return object.is_string() ? call_string_method("join", MarkedText(), {{part}}) : part;
}

void sort_by(List& items, const std::function<Value(const Value&)>& key, bool reverse) {
  const auto before = [&](const Value& a, const Value& b) {
    return reverse ? less(b, a) : less(a, b);
  };
  std::multimap<Value, Value, decltype(before)> sorted(before);
  for (const Value& item : items) sorted.emplace(key(item), item);
  items.clear();
  for (const auto& entry : sorted) items.push_back(entry.second);
}

}  // namespace strait::jinja
