#include "cli/speculative_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/quote.h"
#include "cli/console.h"

namespace strait {
namespace {

constexpr int kMostMatch = 64;

void print_notice(const std::string& what) { print_log("notice: --speculative-config: " + what); }

// Takes the key out. 0 if it is absent.
int take_count(nlohmann::json& config, const char* key, int most) {
  const nlohmann::json value = std::move(config[key]);
  config.erase(key);
  if (value.is_null()) return 0;
  if (!value.is_number_unsigned() || value == 0) {
    fail("{} in --speculative-config is not a positive whole number", key);
  }
  if (value > most) print_notice(fmt::format("{} is cut to {}", key, most));
  return value > most ? most : value.get<int>();
}

std::string take_method(nlohmann::json& config) {
  nlohmann::json method = std::move(config["method"]);
  config.erase("method");
  if (const auto model = config.find("model");
      model != config.end() && (*model == "ngram" || *model == "[ngram]")) {
    method = "ngram";
    config.erase(model);
  }
  if (!method.is_null() && !method.is_string())
    fail("method in --speculative-config is not a text");
  return method.is_null() ? "" : method.get<std::string>();
}

}  // namespace

Speculation read_speculative_config(const std::string& text) {
  nlohmann::json config = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!config.is_object()) {
    fail(R"(--speculative-config takes a JSON object, quoted as in '{{"method": "mtp"}}')");
  }
  Speculation speculation = kDefaultSpeculation;
  if (const int drafts = take_count(config, "num_speculative_tokens", kMaxDrafts); drafts > 0) {
    speculation.drafts = speculation.head_drafts = drafts;
  }
  // As in vLLM, the one stands in for the other. Here a match is never too long.
  const int longest = take_count(config, "prompt_lookup_max", kMostMatch);
  const int least = take_count(config, "prompt_lookup_min", kMostMatch);
  speculation.lookup_match = least > 0 ? least : longest;

  const std::string method = take_method(config);
  if (method == "mtp" || method.ends_with("_mtp")) {
    speculation.expects_head = true;
  } else if (method.starts_with("ngram") || method == "suffix") {
    speculation.head_drafts = 0;
  } else if (!method.empty()) {
    print_notice(
        fmt::format("Strait drafts by MTP and prompt lookup, in place of {}", quote(method)));
  }
  for (const auto& [key, value] : config.items()) print_notice(quote(key) + " has no effect");
  return speculation;
}

}  // namespace strait
