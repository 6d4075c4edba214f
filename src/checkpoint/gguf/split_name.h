#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

namespace strait::gguf {

// The name of one file of a model that is split: STEM-00002-of-00005.gguf.
struct SplitName {
  std::string stem;
  int count = 0;

  static std::optional<SplitName> parse(const std::string& name) {
    constexpr std::string_view kForm = "-#####-of-#####.gguf";
    if (name.size() < kForm.size()) return std::nullopt;
    const size_t cut = name.size() - kForm.size();
    const bool fits = std::ranges::equal(kForm, name.substr(cut), [](char form, char letter) {
      return form == '#' ? letter >= '0' && letter <= '9' : letter == form;
    });
    const int count = fits ? std::stoi(name.substr(cut + kForm.rfind('-') + 1)) : 0;
    return count > 0 ? std::optional(SplitName{name.substr(0, cut), count}) : std::nullopt;
  }

  // `index` counts from 0.
  std::string part(int index) const {
    return fmt::format("{}-{:05}-of-{:05}.gguf", stem, index + 1, count);
  }
};

}  // namespace strait::gguf
