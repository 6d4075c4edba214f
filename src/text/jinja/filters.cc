#include "text/jinja/filters.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/work.h"

namespace strait::jinja {
namespace {

using Kind = Value::Kind;

Value or_else(const Value& value, const Value& fallback) {
  return value.is_defined() ? value : fallback;
}

// Follows a path such as "function.name". Without a path it is the item itself.
Value attribute_at(Value item, const Value& path) {
  if (!path.is_defined() || path.is_none()) return item;
  if (!path.is_string()) return get_item(item, path);
  const Value steps = call_string_method("split", path.text(), {{Value::of_string(".")}});
  for (const Value& step : steps.list()) item = get_item(item, step);
  return item;
}

// Jinja orders and compares strings without regard to case unless told otherwise.
std::function<Value(const Value&)> sort_key(const Value& case_sensitive, const Value& path) {
  return [=](const Value& item) {
    const Value key = attribute_at(item, path);
    return key.is_string() && !case_sensitive.truthy() ? call_string_method("lower", key.text(), {})
                                                       : key;
  };
}

// The arguments that map or select hands on to the filter or test that it names.
Arguments after(size_t count, Arguments arguments) {
  List& values = arguments.positional;
  values.erase(values.begin(), values.begin() + std::min(count, values.size()));
  return arguments;
}

// A width, or the text itself.
std::string indentation(const Value& indent) {
  return (indent.is_string() ? indent : apply_operator("*", Value::of_string(" "), indent)).str();
}

// transformers replaces Jinja's tojson with json.dumps, which leaves HTML and key order alone.
Value tojson(const Value& subject, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii").truthy(),
                  .sort_keys = arguments.get(3, "sort_keys").truthy()};
  if (const Value indent = arguments.get(1, "indent"); indent.is_defined() && !indent.is_none()) {
    style.indent = indentation(indent);
    style.item_separator = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); separators.truthy()) {
    style.item_separator = get_item(separators, Value::of_int(0)).str();
    style.key_separator = get_item(separators, Value::of_int(1)).str();
  }
  return to_json(subject, style);
}

Value indent(const Value& subject, const Arguments& arguments) {
  const std::string margin = indentation(or_else(arguments.get(0, "width"), Value::of_int(4)));
  const bool blank = arguments.get(2, "blank").truthy();
  const Value lines = call_string_method(
      "splitlines", apply_operator("+", subject, Value::of_string("\n")).text(), {});
  MarkedText text(arguments.get(1, "first").truthy() ? margin : "");
  for (const Value& line : lines.list()) {
    if (&line != &lines.list().front()) text.append(blank || line.truthy() ? "\n" + margin : "\n");
    print(line, text);
  }
  return Value::of_text(std::move(text));
}

std::optional<double> to_number(const Value& subject) {
  if (!subject.is_string())
    return subject.is_number() ? std::optional(subject.number()) : std::nullopt;
  const std::string_view text = strip(subject.str(), Ends::kBoth);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return end == text.end() && error == std::errc() ? std::optional(number) : std::nullopt;
}

Value to_int(const Value& subject, const Value& fallback) {
  if (subject.is_integral()) return Value::of_int(subject.integer());
  const std::optional<double> number = to_number(subject);
  return number && std::abs(*number) < 0x1p63 ? Value::of_int(static_cast<int64_t>(*number))
                                              : fallback;
}

List map(List items, const Arguments& arguments) {
  // map('map', 'map', ...) recurses once for each of them.
  constexpr size_t kMostArguments = 16;
  if (arguments.positional.size() > kMostArguments) {
    fail("map has more than {} arguments", kMostArguments);
  }
  const bool by_attribute = arguments.positional.empty();
  const Arguments rest = after(1, arguments);
  size_t weight = 0;
  for (Value& item : items) {
    item = by_attribute ? or_else(attribute_at(item, arguments.get(0, "attribute")),
                                  arguments.get(0, "default"))
                        : apply_filter(arguments.positional[0].str(), item, rest);
    weight += item.weight();
    check_weight(weight);
  }
  return items;
}

List select(List items, const Arguments& arguments, bool by_attribute, bool keep) {
  const Value path = by_attribute ? arguments.get(0, "attribute") : Value();
  const Value test = arguments.get(by_attribute ? 1 : 0, "test");
  const Arguments rest = after(by_attribute ? 2 : 1, arguments);
  std::erase_if(items, [&](const Value& item) {
    const Value subject = attribute_at(item, path);
    return keep != (test.is_defined() ? apply_test(test.str(), subject, rest) : subject.truthy());
  });
  return items;
}

List unique(List items, const Arguments& arguments) {
  const auto key = sort_key(arguments.get(0, "case_sensitive"), arguments.get(1, "attribute"));
  Dict seen;
  std::erase_if(items, [&](const Value& item) {
    const bool repeated = seen.contains(key(item));
    seen.set(key(item), {});
    return repeated;
  });
  return items;
}

size_t weight_of(const Arguments& arguments) {
  size_t weight = 0;
  for (const Value& value : arguments.positional) weight += value.weight();
  for (const auto& entry : arguments.named.entries()) weight += entry.second.weight();
  return weight;
}

// The filters that work on the items of their subject.
Value filter_items(std::string_view name, const Value& subject, const Arguments& arguments) {
  const auto items = [&] {
    List all = subject.iterate().list();
    charge_work(all.size() * weight_of(arguments));
    return all;
  };
  const auto items_if_any = [&] { return subject.truthy() ? items() : List(); };
  if (name == "list") return Value::of_list(items());
  if (name == "first" || name == "last")
    return get_item(subject.iterate(), Value::of_int(name == "first" ? 0 : -1));
  if (name == "map") return Value::of_list(map(items_if_any(), arguments));
  if (name == "select" || name == "reject" || name == "selectattr" || name == "rejectattr") {
    return Value::of_list(
        select(items_if_any(), arguments, name.ends_with("attr"), name.starts_with("select")));
  }
  if (name == "unique") return Value::of_list(unique(items(), arguments));
  if (name == "join") {
    List parts = items();
    for (Value& part : parts) part = to_string(attribute_at(part, arguments.get(1, "attribute")));
    return call_string_method("join", to_string(arguments.get(0, "d")).text(),
                              {{Value::of_list(parts)}});
  }
  if (name == "sum") {
    Value total = or_else(arguments.get(1, "start"), Value::of_int(0));
    for (const Value& item : items()) {
      charge_work(total.weight());
      total = apply_operator("+", total, attribute_at(item, arguments.get(0, "attribute")));
    }
    return total;
  }
  if (name == "sort") {
    List sorted = items();
    sort_by(sorted, sort_key(arguments.get(1, "case_sensitive"), arguments.get(2, "attribute")),
            arguments.get(0, "reverse").truthy());
    return Value::of_list(std::move(sorted));
  }
  if (name == "min" || name == "max") {
    List sorted = items();
    sort_by(sorted, sort_key(arguments.get(0, "case_sensitive"), arguments.get(1, "attribute")),
            name == "max");
    return sorted.empty() ? Value() : sorted.front();
  }
  if (name == "dictsort") {
    List pairs = subject.dict().items();
    const Value column = Value::of_int(arguments.get(1, "by") == Value::of_string("value"));
    sort_by(pairs, sort_key(arguments.get(0, "case_sensitive"), column),
            arguments.get(2, "reverse").truthy());
    return Value::of_list(std::move(pairs));
  }
  fail("the filter {:?} is not supported", name);
}

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (name == "trim") {
    Value trimmed = to_string(subject);
    const bool on_spaces = arguments.positional.empty() && arguments.named.entries().empty();
    // Most messages need none, and are then not copied.
    if (on_spaces && strip(trimmed.str(), Ends::kBoth).size() == trimmed.weight()) return trimmed;
    return call_string_method("strip", trimmed.text(), arguments);
  }
  if (name == "upper" || name == "lower" || name == "capitalize" || name == "title" ||
      name == "replace") {
    return call_string_method(name, to_string(subject).text(), arguments);
  }
  if (name == "string" || name == "safe") return to_string(subject);
  if (name == "tojson") return tojson(subject, arguments);
  if (name == "indent") return indent(subject, arguments);
  if (name == "items")
    return Value::of_list(subject.is_defined() ? subject.dict().items() : List());
  if (name == "length" || name == "count") {
    return Value::of_int(static_cast<int64_t>(
        subject.is_string() ? character_count(subject.str()) : subject.iterate().list().size()));
  }
  if (name == "default" || name == "d") {
    const bool keep =
        arguments.get(1, "boolean").truthy() ? subject.truthy() : subject.is_defined();
    return keep ? subject : or_else(arguments.get(0, "default_value"), Value::of_string(""));
  }
  if (name == "reverse") {
    return get_slice(subject.is_string() ? subject : subject.iterate(), Value::none(),
                     Value::none(), Value::of_int(-1));
  }
  if (name == "int") return to_int(subject, or_else(arguments.get(0, "default"), Value::of_int(0)));
  if (name == "float") {
    const std::optional<double> number = to_number(subject);
    return number ? Value::of_float(*number)
                  : or_else(arguments.get(0, "default"), Value::of_float(0));
  }
  if (name == "abs")
    return apply_operator(subject.number() < 0 ? "-" : "+", Value::of_int(0), subject);
  return filter_items(name, subject, arguments);
}

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  const Kind kind = subject.kind();
  if (name == "defined") return subject.is_defined();
  if (name == "undefined") return !subject.is_defined();
  if (name == "none") return subject.is_none();
  if (name == "string") return subject.is_string();
  if (name == "mapping") return subject.is_dict();
  if (name == "iterable" || name == "sequence") return subject.is_iterable();
  if (name == "number") return subject.is_number();
  if (name == "boolean") return kind == Kind::kBool;
  if (name == "integer") return kind == Kind::kInt;
  if (name == "float") return kind == Kind::kFloat;
  if (name == "true" || name == "false")
    return kind == Kind::kBool && subject.truthy() == (name == "true");
  if (name == "callable")
    return kind == Kind::kBuiltin || kind == Kind::kMacro || !subject.is_defined();
  if (name == "odd" || name == "even") {
    return apply_operator("%", subject, Value::of_int(2)) == Value::of_int(name == "odd");
  }
  const Value other = arguments.get(0, "other");
  if (name == "divisibleby") return !apply_operator("%", subject, other).truthy();
  if (name == "sameas") return kind == other.kind() && subject == other;
  static constexpr std::pair<std::string_view, std::string_view> kComparisons[] = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"},  {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}, {"in", "in"}};
  for (const auto& [word, symbol] : kComparisons) {
    if (name == word || name == symbol) return apply_operator(symbol, subject, other).truthy();
  }
  fail("the test {:?} is not supported", name);
}

}  // namespace strait::jinja
