#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace strait::jinja {

// subject | name(arguments)
Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments);
// subject is name(arguments)
bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments);

}  // namespace strait::jinja
