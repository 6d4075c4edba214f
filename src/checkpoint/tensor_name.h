#pragma once

#include <string_view>

namespace strait {

// A tensor's or module's name without those of the classes that wrap the text model. Their number
// and order depend on the program that saved it.
constexpr std::string_view without_wrappers(std::string_view name) {
  while (name.starts_with("model.") || name.starts_with("language_model.")) {
    name.remove_prefix(name.find('.') + 1);
  }
  return name;
}

}  // namespace strait
