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

// The n-gram table's module that a name lies in or is. Empty for any other name.
constexpr std::string_view ngram_table_of(std::string_view name) {
  constexpr std::string_view kTable = "ngram_embedding";
  const size_t start = name.find(kTable);
  return start == std::string_view::npos ? "" : name.substr(0, start + kTable.size());
}

}  // namespace strait
