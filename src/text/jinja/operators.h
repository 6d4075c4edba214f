#pragma once

#include <functional>
#include <string_view>

#include "text/jinja/value.h"

namespace strait::jinja {

// Arithmetic, comparisons, ~ and `in`, with Python's meaning.
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);

// object[key]: undefined if there is no such item, and an error if the object itself is undefined.
Value get_item(const Value& object, const Value& key);
// A bound that is left out is none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

// Stable, as Python's sorted.
void sort_by(List& items, const std::function<Value(const Value&)>& key, bool reverse = false);

}  // namespace strait::jinja
