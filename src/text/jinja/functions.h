#pragma once

#include <string_view>

#include "base/error.h"
#include "text/jinja/value.h"

namespace strait::jinja {

// What a template says, through raise_exception, about a conversation that it will not render.
class Refusal : public Error {
 public:
  using Error::Error;
};

// The functions that every template sees.
bool is_builtin(std::string_view name);
Value call_builtin(std::string_view name, const Arguments& arguments);

// A dict's methods hide its keys: in Jinja, schema.items is the method and not schema["items"].
bool is_dict_method(std::string_view name);
Value call_dict_method(std::string_view name, const Value& dict, const Arguments& arguments);

}  // namespace strait::jinja
