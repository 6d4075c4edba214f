#include "checkpoint/quantised/recipe.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>

#include <array>
#include <memory>

#include "base/error.h"
#include "base/quote.h"
#include "checkpoint/tensor_name.h"

namespace strait {
namespace {

constexpr uint32_t kMaxRegexSteps = 100'000;

// A config names modules as its writer's classes did, which need not be as the file does.
using Spellings = std::array<std::string, 3>;
Spellings spellings_of(const std::string& module) {
  const std::string name(without_wrappers(module));
  if (name == "lm_head" || name.starts_with("mtp."))
    return {name, "model." + name, "language_model." + name};
  return {"model.language_model." + name, "model." + name, "language_model.model." + name};
}

bool matches(const Pattern& pattern, const Spellings& spellings) {
  return pattern(spellings[0]) || pattern(spellings[1]) || pattern(spellings[2]);
}

// Empty if the tensor is no matrix. Experts that share a tensor go as the first of them would.
std::string module_of(std::string tensor, size_t axes) {
  constexpr std::string_view kWeight = ".weight";
  if (axes == 2 && tensor.ends_with(kWeight)) return tensor.erase(tensor.size() - kWeight.size());
  if (axes != 3) return "";
  const std::string first = tensor.substr(0, tensor.rfind('.')) + ".0.";
  if (tensor.ends_with(".experts.gate_up_proj")) return first + "gate_proj";
  return tensor.ends_with(".experts.down_proj") ? first + "down_proj" : "";
}

}  // namespace

Pattern glob_pattern(std::string glob) {
  return [glob = std::move(glob)](const std::string& module) {
    return fnmatch(glob.c_str(), module.c_str(), 0) == 0;
  };
}

Pattern part_pattern(std::string_view part) {
  if (part.find('*') != std::string_view::npos) return glob_pattern(fmt::format("*{}*", part));
  if (part.starts_with('.')) part.remove_prefix(1);
  if (part.ends_with('.')) part.remove_suffix(1);
  return [dotted = fmt::format(".{}.", part)](const std::string& module) {
    return ("." + module + ".").find(dotted) != std::string::npos;
  };
}

Pattern regex_pattern(const std::string& regex) {
  const std::string limited = fmt::format("(*LIMIT_MATCH={}){}", kMaxRegexSteps, regex);
  int error = 0;
  PCRE2_SIZE offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(limited.data()), limited.size(), PCRE2_ANCHORED,
                    &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) fail("the quantization_config has the malformed pattern {}; correct it", quote(regex));
  return [code, regex](const std::string& module) {
    pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
    const int result = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(module.data()),
                                   module.size(), 0, 0, data, nullptr);
    pcre2_match_data_free(data);
    if (result < PCRE2_ERROR_NOMATCH) {
      fail("the quantization_config's pattern {} takes too long to match; simplify it",
           quote(regex));
    }
    return result >= 0;
  };
}

bool is_linear(const std::string& module) {
  return !module.ends_with("embed_tokens") && !module.ends_with(".mlp.gate");
}

void Recipe::add(const std::string& module, const Rule& rule) {
  named_.emplace(without_wrappers(module), rule);
}

const Rule* Recipe::rule_for(const std::string& module, std::optional<Codes> codes) const {
  const auto suits = [&](const Rule& rule) {
    return !codes || layout_of(rule.format).codes == codes;
  };
  for (std::string name(without_wrappers(module));; name.erase(name.rfind('.'))) {
    for (auto [entry, end] = named_.equal_range(name); entry != end; ++entry) {
      if (suits(entry->second)) return &entry->second;
    }
    if (name.find('.') == std::string::npos) break;
  }
  const Spellings spellings = spellings_of(module);
  for (const auto& [pattern, rule] : patterns_) {
    if (suits(rule) && matches(pattern, spellings)) return &rule;
  }
  return nullptr;
}

TensorInfo Recipe::apply(const std::string& tensor, TensorInfo info) const {
  const std::string module = module_of(tensor, info.shape.size());
  const Rule* rule = module.empty() ? nullptr : rule_for(module, std::nullopt);
  if (!rule || info.shape.back() % layout_of(rule->format).column_multiple() != 0) return info;
  const Spellings spellings = spellings_of(module);
  for (const Pattern& pattern : ignored_) {
    if (matches(pattern, spellings)) return info;
  }
  info.format = rule->format;
  info.fp8_input = rule->fp8_input;
  return info;
}

}  // namespace strait
