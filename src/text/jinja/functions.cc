#include "text/jinja/functions.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

#include "text/jinja/printing.h"

namespace strait::jinja {
namespace {

// As in Jinja's sandbox.
constexpr size_t kMaxRange = 100'000;

Value range(const List& bounds) {
  if (bounds.empty() || bounds.size() > 3) fail("range takes one to three arguments");
  const int64_t start = bounds.size() > 1 ? bounds[0].integer() : 0;
  const int64_t stop = bounds[bounds.size() > 1 ? 1 : 0].integer();
  const int64_t step = bounds.size() > 2 ? bounds[2].integer() : 1;
  if (step == 0) fail("a range's step cannot be zero");
  List numbers;
  for (__int128 number = start; step > 0 ? number < stop : number > stop; number += step) {
    if (numbers.size() == kMaxRange) fail("a range passes the limit of {} numbers", kMaxRange);
    numbers.push_back(Value::of_int(static_cast<int64_t>(number)));
  }
  return Value::of_list(std::move(numbers));
}

Value strftime_now(const MarkedText& format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> text{};
  const size_t size = std::strftime(text.data(), text.size(), format.str().c_str(), &local);
  return Value::of_string({text.data(), size}, format.origin());
}

Dict collect(const Arguments& arguments) {
  Dict entries = arguments.positional.empty() ? Dict() : arguments.positional[0].dict();
  for (const auto& [key, value] : arguments.named.entries()) entries.set(key, value);
  return entries;
}

[[noreturn]] void raise_exception(const Value& reason) {
  std::string line = to_string(reason).str();
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' '; }, ' ');
  throw Refusal("the model's chat template refuses this conversation: " + line);
}

}  // namespace

bool is_builtin(std::string_view name) {
  return name == "range" || name == "namespace" || name == "dict" || name == "strftime_now" ||
         name == "raise_exception";
}

Value call_builtin(std::string_view name, const Arguments& arguments) {
  if (name == "range") return range(arguments.positional);
  if (name == "namespace") return Value::of_namespace(collect(arguments));
  if (name == "dict") return Value::of_dict(collect(arguments));
  if (name == "strftime_now") return strftime_now(arguments.get(0, "format").text());
  if (name == "raise_exception") raise_exception(arguments.get(0, "message"));
  fail("the method {:?} must be called on its dict", name);
}

bool is_dict_method(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

Value call_dict_method(std::string_view name, const Value& dict, const Arguments& arguments) {
  if (name == "items") return Value::of_list(dict.dict().items());
  if (name == "keys") return dict.iterate();
  if (name == "values") {
    List values;
    for (const auto& entry : dict.dict().entries()) values.push_back(entry.second);
    return Value::of_list(std::move(values));
  }
  const Value key = arguments.get(0, "key");
  if (dict.dict().contains(key)) return dict.dict().get(key);
  return arguments.positional.size() > 1 ? arguments.positional[1] : Value::none();
}

}  // namespace strait::jinja
